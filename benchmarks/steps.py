"""Each hook's share of a real training step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn

import torchreg

from .cases import STRENGTH, Bench
from .models import MODELS
from .timing import Action, extra_bytes, operations, ratios

_EVERY = 8


class Setup(NamedTuple):
    model: Callable[[], nn.Module]
    batch: tuple[int, ...]


def _transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers)


SETUPS = {
    "mlp_step": Setup(MODELS["digits_mlp"], (64, 64)),
    "resnet18_step": Setup(torchvision.models.resnet18, (32, 3, 224, 224)),
    "transformer_step": Setup(_transformer, (32, 128, 256)),
}


def _loss(model: nn.Module, inputs: Tensor) -> Tensor:
    return model(inputs).logsumexp(-1).mean()


def step_table(name: str, device: torch.device, budget: float) -> None:
    model, inputs = SETUPS[name].model().to(device), torch.randn(SETUPS[name].batch, device=device)
    optimizer, bench = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), Bench(model)

    def step() -> None:
        optimizer.zero_grad()
        _loss(model, inputs).backward()
        optimizer.step()

    hooks = {
        "L2": bench.hook(torchreg.L2(STRENGTH)),
        "proximal L1": bench.hook(torchreg.L1(STRENGTH), mode="proximal"),
        "SpectralNorm": bench.hook(torchreg.SpectralNorm(STRENGTH)),
        f"SpectralNorm(every={_EVERY})": bench.hook(torchreg.SpectralNorm(STRENGTH, every=_EVERY)),
        "L2 with Auto": bench.hook(
            torchreg.L2(), mode="decoupled", schedule=torchreg.schedules.Auto([inputs], _loss)
        ),
    }

    def cycle(hook: Action) -> Action:
        return lambda: [hook() for _ in range(_EVERY)]

    cycles = {label: cycle(hook) for label, hook in hooks.items()}
    costs, unit = ratios(cycles, step, bench.reset, device, budget, rounds=3, warms_the_cache=False)
    own = extra_bytes(step, device) / 1e6
    print(f"\n{name}: a step on {tuple(inputs.shape)} takes {1e3 * unit:.3g} ms and {own:.0f} MB\n")
    print("| Hook | Share of a step | Operations per step | Extra MB |\n" + "|---" * 4 + "|")
    for label, hook in hooks.items():
        memory = extra_bytes(cycles[label], device) / 1e6
        print(
            f"| {label} | {costs[label] / _EVERY:.1%} | {operations(hook, _EVERY):.0f} | {memory:.1f} |",
            flush=True,
        )
