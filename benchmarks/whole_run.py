"""What `regularize` and `Curves` add to a run of 2,000 steps."""

import statistics
import warnings
from collections import Counter
from functools import partial

import torch
from torch import Tensor, nn

import torchreg

from .steps import SETUPS, loss_of
from .timing import ROUNDS, seconds

_STEPS, _TURN = 2000, 20
_LOGGED_EVERY = 200
_VALIDATION_BATCHES = 16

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


def _counts(device: torch.device) -> tuple[int, float]:
    """The probes and the checks of a model with over a million weights that overfits."""
    model = nn.Sequential(nn.Linear(64, 14_000), nn.ReLU(), nn.Linear(14_000, 10)).to(device)
    optimizer, calls = torch.optim.Adam(model.parameters(), 1e-3, fused=True), Counter[bool]()

    def counted(model: nn.Module, batch: Batch) -> Tensor:
        calls[torch.is_grad_enabled()] += 1
        return _loss(model, batch)

    validation = _noise(_VALIDATION_BATCHES, 32, device)
    handle = torchreg.regularize(model, optimizer, validation, counted, keep_best=True)
    calls.clear()
    _train(model, optimizer, _noise(20, 32, device), range(_STEPS))
    before = calls[False]
    handle.load_best()
    return calls[True], calls[False] / (calls[False] - before)


def _in_parts(name: str, device: torch.device, probes: int, checks: float) -> str:
    """Such a run takes hours on a CPU, so its parts are timed apart and added up."""
    model, inputs = SETUPS[name].model().to(device), torch.randn(SETUPS[name].batch, device=device)
    optimizer, batches = torch.optim.Adam(model.parameters(), 1e-4), [inputs] * _VALIDATION_BATCHES
    handles = []

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model, inputs).backward()
        optimizer.step()

    def updates(count: int) -> float:
        return sum(seconds(optimizer.step, device) for _ in range(count)) / count

    step()
    unit, plain = statistics.median(seconds(step, device) for _ in range(ROUNDS)), updates(8)
    attach = partial(torchreg.regularize, model, optimizer, batches, loss_of, keep_best=True)
    start = seconds(lambda: handles.append(attach()), device)
    step()
    state = (handle := handles[0]).state_dict()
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

    hook, probe = from_state(_STEPS, 8), statistics.median(from_state(0, 1) for _ in range(3))
    check = seconds(handle.load_best, device)
    curves = torchreg.Curves(model, loss_of, train=batches, validation=batches)
    point = seconds(partial(curves.log, 0), device)
    shares = [part / (_STEPS * unit) for part in (start, probes * probe, checks * check, _STEPS * hook)]
    cells = [f"{share:.1%}" for share in (*shares, sum(shares), point / (_LOGGED_EVERY * unit))]
    return f"| {name.removesuffix('_step')} | {' | '.join(cells)} |"


def mlp_run_table(device: torch.device) -> None:
    print(f"\n| MLP, {_STEPS:,} steps of Adam | Added | With keep_best |\n" + "|---" * 3 + "|")
    torch.set_flush_denormal(True)  # they would slow the plain run, once it has memorised its data
    warnings.filterwarnings("ignore", ".*has flattened")  # the labels are noise
    for distinct in (_STEPS, 5):  # fresh batches, and few that are memorised
        runs = [sorted(_mlp_runs(device, distinct, keeps) for _ in range(3))[1] for keeps in (False, True)]
        print(f"| penalty {runs[0][1]} | {runs[0][0]:.0%} | {runs[1][0]:.0%} |", flush=True)


def large_run_table(device: torch.device) -> None:
    warnings.filterwarnings("ignore", ".*has flattened")
    probes, checks = _counts(device)
    print(f"\n{_STEPS:,} steps of Adam have {probes} probes and {checks:.0f} checks.\n")
    headings = ["Model", "Start", "Probes", "Checks", "Penalty and average", "All", "Curves"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    for name in ("resnet18_step", "transformer_step"):
        print(_in_parts(name, device, probes, checks), flush=True)
