"""What `regularize` adds to a run of 2,000 steps."""

import statistics
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import torchreg

from .steps import SETUPS
from .timing import ROUNDS, extra_bytes, seconds

_STEPS, _TURN = 2000, 20
_VALIDATION, _BATCH = 1000, 32

Batch = tuple[Tensor, Tensor]


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def _noise(count: int, size: int, device: torch.device) -> list[Batch]:
    return [
        (torch.randn(size, 64, device=device), torch.randint(10, (size,), device=device))
        for _ in range(count)
    ]


def _train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[Batch], steps: range) -> None:
    for step in steps:
        optimizer.zero_grad()
        _loss(model, batches[step % len(batches)]).backward()
        optimizer.step()


def _mlp_runs(device: torch.device, distinct: int, keep_best: bool) -> tuple[float, str]:
    """The added share, and the penalty's state. A plain run takes turns with ours."""
    models = [SETUPS["mlp_step"].model().to(device) for _ in range(2)]
    runs = [(model, torch.optim.Adam(model.parameters(), 3e-3)) for model in models]
    handle = torchreg.regularize(*runs[1], _noise(4, 64, device), _loss, keep_best=keep_best)
    batches = _noise(distinct, 64, device)
    times = [
        [seconds(partial(_train, *run, batches, range(first, first + _TURN)), device) for run in runs]
        for first in range(0, _STEPS, _TURN)
    ]
    plain, ours = map(sum, zip(*times, strict=True))
    return ours / plain - 1, "on" if handle.strength else "off"


def _learnable(count: int, device: torch.device) -> list[Batch]:
    teacher = torch.randn(64, 10, generator=torch.Generator().manual_seed(0)).to(device)
    x = torch.randn(count, 64, device=device)
    y = torch.multinomial((x @ teacher / 2).softmax(1), 1)[:, 0]
    return list(zip(x.split(_BATCH), y.split(_BATCH), strict=True))


def _counts(device: torch.device, examples: int) -> tuple[int, float]:
    """A large classifier's probes, and its batches with no gradient, from attaching to the end."""
    model = SETUPS["mlp_step"].model().to(device)
    model.ballast = nn.Parameter(torch.zeros(1_000_000, device=device), requires_grad=False)
    optimizer, rows = torch.optim.Adam(model.parameters(), 1e-3), Counter[bool]()

    def counted(model: nn.Module, batch: Batch) -> Tensor:
        rows[torch.is_grad_enabled()] += len(batch[0])
        return _loss(model, batch)

    handle = torchreg.regularize(model, optimizer, _learnable(_VALIDATION, device), counted, keep_best=True)
    _train(model, optimizer, _learnable(examples, device), range(_STEPS))
    handle.load_best()
    return round(rows[True] / _BATCH), rows[False] / _BATCH


def _shares(name: str, device: torch.device) -> tuple[float, float, float]:
    """A probe, a checked batch and the hook, in steps. A whole run takes hours on a CPU."""
    model, inputs = SETUPS[name].model().to(device), torch.randn(SETUPS[name].batch, device=device)
    with torch.no_grad():
        outputs = model(inputs[:2])
    batch = inputs, torch.randint(outputs.shape[1], (len(inputs), *outputs.shape[2:]), device=device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    step = partial(_train, model, optimizer, [batch], range(1))

    def updates(count: int) -> float:
        return sum(seconds(optimizer.step, device) for _ in range(count)) / count

    step()
    plain = updates(8)

    def in_steps(timed: Callable[[], float]) -> float:
        """Each time is beside a step of its own, since a shared machine's speed drifts."""
        ratios = []
        for _ in range(ROUNDS):
            optimizer.zero_grad()
            unit = seconds(lambda: _loss(model, batch).backward(), device) + plain
            ratios.append(timed() / unit)
        return statistics.median(ratios)

    curves = torchreg.Curves(model, _loss, train=[batch], validation=[batch] * 4)
    validation = curves._splits["validation"]
    checked = in_steps(partial(seconds, validation.check, device)) / 4
    handle = torchreg.regularize(model, optimizer, [batch], _loss, keep_best=True)
    step()
    updates(4)  # the spectral term's first estimate converges, once in a run
    state = handle.state_dict()
    state["step"] = 1000  # no check is due soon
    state["controller"]["overfit_at"] = 0
    for term in state["controller"]["terms"].values():
        term.update(strength=1e-6, first=1e-6)

    def from_state(next_probe: int, count: int) -> float:
        state["controller"]["next_probe"] = next_probe
        handle.load_state_dict(state)
        if next_probe:
            updates(4)
        return updates(count) - plain

    return in_steps(partial(from_state, 0, 1)), checked, in_steps(partial(from_state, _STEPS, 8))


def mlp_run_table(device: torch.device) -> None:
    print(f"\n| MLP, {_STEPS:,} steps of Adam | Added | With keep_best |\n" + "|---" * 3 + "|")
    torch.set_flush_denormal(True)  # they would slow the plain run, once it has memorised its data
    warnings.filterwarnings("ignore", ".*has flattened")  # the labels are noise
    for distinct in (_STEPS, 5):  # fresh batches, and few that are memorised
        runs = [sorted(_mlp_runs(device, distinct, keeps) for _ in range(3))[1] for keeps in (False, True)]
        print(f"| penalty {runs[0][1]} | {runs[0][0]:.0%} | {runs[1][0]:.0%} |", flush=True)


def large_run_table(device: torch.device) -> None:
    counts = {"overfits": _counts(device, 640), "keeps improving": _counts(device, _STEPS * _BATCH)}
    headings = ["Model", "Run", "Probes", "Checks", "Penalty and average", "All"]
    print(f"\n| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    for name in ("resnet18_step", "transformer_step"):
        probe, checked, hook = _shares(name, device)
        for run, (probes, batches) in counts.items():
            shares = [probes * probe / _STEPS, batches * checked / _STEPS, hook]
            cells = [f"{probes}, {shares[0]:.1%}", f"{batches:.0f} batches, {shares[1]:.1%}", f"{hook:.1%}"]
            print(
                f"| {name.removesuffix('_step')} | {run} | {' | '.join(cells)} | {sum(shares):.1%} |",
                flush=True,
            )


class _Generated(torch.utils.data.Dataset[Batch]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Batch:
        return torch.randn(4096), torch.tensor(index % 10)


def memory_table(device: torch.device) -> None:
    def run(count: int) -> None:
        model = nn.Sequential(nn.Linear(4096, 256), nn.ReLU(), nn.Linear(256, 10)).to(device)
        loader = torch.utils.data.DataLoader(_Generated(count), _BATCH)

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            return _loss(model, (batch[0].to(device), batch[1].to(device)))

        torchreg.regularize(
            model, torch.optim.Adam(model.parameters()), loader, loss, keep_best=True
        ).load_best()

    print("\n| Validation examples | Their MB | Peak MB, from attaching to load_best |\n" + "|---" * 3 + "|")
    for count in (_VALIDATION, 10 * _VALIDATION):
        peak = extra_bytes(partial(run, count), device)
        print(f"| {count:,} | {count * 4096 * 4 / 1e6:.0f} | {peak / 1e6:.0f} |")
