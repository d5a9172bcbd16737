"""What `regularize` adds to a run of 2,000 steps."""

import statistics
import warnings
from functools import partial

import torch
from torch import Tensor, nn

import torchreg

from .steps import SETUPS, loss_of
from .timing import ROUNDS, seconds

_STEPS = 2000


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def _mlp_runs(device: torch.device, distinct: int) -> tuple[float, int, str]:
    """The added share, the probes, and the penalty's state. A plain run takes turns with ours."""
    batches = [
        (torch.randn(64, 64, device=device), torch.randint(10, (64,), device=device))
        for _ in range(distinct + 4)
    ]
    models = [SETUPS["mlp_step"].model().to(device) for _ in range(2)]
    optimizers = [torch.optim.Adam(model.parameters(), 3e-3) for model in models]
    probes: list[None] = []

    def counted(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        probes.append(None)
        return _loss(model, batch)

    def steps(run: int, first: int) -> None:
        for step in range(first, first + 20):
            optimizers[run].zero_grad()
            _loss(models[run], batches[step % distinct]).backward()
            optimizers[run].step()

    handle = torchreg.regularize(models[1], optimizers[1], batches[distinct:], counted)
    times = [
        [seconds(partial(steps, run, first), device) for run in range(2)] for first in range(0, _STEPS, 20)
    ]
    plain, ours = map(sum, zip(*times, strict=True))
    return ours / plain - 1, len(probes), "on" if handle.strength else "off"


def _in_parts(name: str, device: torch.device, probes: int) -> float:
    """Such a run takes hours on a CPU, so a step, a probe and the hook are timed and then added up."""
    model, inputs = SETUPS[name].model().to(device), torch.randn(SETUPS[name].batch, device=device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    handle = torchreg.regularize(model, optimizer, [inputs], loss_of)

    def backward() -> None:
        optimizer.zero_grad()
        loss_of(model, inputs).backward()

    def update(is_paused: bool) -> float:
        handle.paused = is_paused
        return seconds(optimizer.step, device)

    rounds = []
    for _ in range(ROUNDS):  # in the first steps, every fourth has a probe, and the penalty is on
        passes, plain, probed = seconds(backward, device), update(True), update(False)
        hooked = statistics.median(update(False) for _ in range(3))
        rounds.append(((hooked - plain) + (probed - hooked) * probes / _STEPS) / (passes + plain))
    return statistics.median(rounds)


def whole_run_table(device: torch.device) -> None:
    print(f"\n| Model | Penalty | Probes | Added to {_STEPS:,} steps of Adam |\n" + "|---" * 4 + "|")
    torch.set_flush_denormal(True)  # they would slow the plain run, once it has memorised its data
    warnings.filterwarnings("ignore", ".*has flattened")  # the labels are noise
    for distinct in (_STEPS, 5):  # fresh batches, and few that are memorised
        share, probes, state = sorted(_mlp_runs(device, distinct) for _ in range(3))[1]
        print(f"| MLP | {state} | {probes} | {share:.1%} |", flush=True)
    for name in ("resnet18_step", "transformer_step"):
        print(
            f"| {name.removesuffix('_step')} | on | {probes} | {_in_parts(name, device, probes):.1%} |",
            flush=True,
        )
