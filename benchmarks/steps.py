"""Each hook's share of a real training step."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn

import torchreg

from .cases import STRENGTH, Bench
from .models import MODELS
from .timing import ROUNDS, Action, extra_bytes, operations, seconds

_EVERY = 8


class Setup(NamedTuple):
    model: Callable[[], nn.Module]
    batch: tuple[int, ...]
    has_lipschitz_bound: bool = True


def _transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers)


SETUPS = {
    "mlp_step": Setup(MODELS["digits_mlp"], (64, 64)),
    "resnet18_step": Setup(torchvision.models.resnet18, (32, 3, 224, 224)),
    "transformer_step": Setup(_transformer, (32, 128, 256), has_lipschitz_bound=False),
}


def loss_of(model: nn.Module, inputs: Tensor) -> Tensor:
    return model(inputs).logsumexp(-1).mean()


def _hooks(bench: Bench, setup: Setup) -> dict[str, Action]:
    hooks = {
        "L2": bench.hook(torchreg.L2(STRENGTH)),
        "cautious L2": bench.hook(torchreg.L2(STRENGTH), mode="decoupled", cautious=True),
        "L1": bench.hook(torchreg.L1(STRENGTH)),
        "proximal L1, Adam": bench.hook(torchreg.L1(STRENGTH), mode="proximal", adam=True),
        "L2SP": bench.hook(torchreg.L2SP(STRENGTH, reference=bench.model.state_dict())),
        "GroupLasso": bench.hook(torchreg.GroupLasso(STRENGTH)),
        "SpectralNorm": bench.hook(torchreg.SpectralNorm(STRENGTH)),
        f"SpectralNorm(every={_EVERY})": bench.hook(torchreg.SpectralNorm(STRENGTH, every=_EVERY)),
    }
    if setup.has_lipschitz_bound:
        shape = setup.batch[1:]
        lipschitz = torchreg.Lipschitz(STRENGTH, input_shape=shape, target=1e-3, every=_EVERY)
        hooks[f"Lipschitz(every={_EVERY})"] = bench.hook(lipschitz)
        hooks["ChannelLasso, Adam"] = bench.hook(
            torchreg.ChannelLasso(STRENGTH, input_shape=shape), mode="proximal", adam=True
        )
    return hooks


def _cycle(hook: Action) -> Action:
    """As many steps as hold one refresh."""
    return lambda: [hook() for _ in range(_EVERY)]


def step_table(name: str, device: torch.device, budget: float) -> None:
    setup = SETUPS[name]
    model, inputs = setup.model().to(device), torch.randn(setup.batch, device=device)
    optimizer, bench = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), Bench(model)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model, inputs).backward()
        optimizer.step()

    hooks = _hooks(bench, setup)
    actions = {"step": step} | {label: _cycle(hook) for label, hook in hooks.items()}
    for action in actions.values():
        action()
    rounds: list[dict[str, float]] = []
    while len(rounds) < ROUNDS or sum(sum(each.values()) for each in rounds) < budget:
        bench.reset()
        rounds.append({label: seconds(action, device) for label, action in actions.items()})
    unit, own = statistics.median(each["step"] for each in rounds), extra_bytes(step, device) / 1e6
    print(f"\n{name}: a step on {tuple(inputs.shape)} takes {1e3 * unit:,.1f} ms and {own:,.1f} MB\n")
    print("| Hook | Share of a step | Operations per step | Extra MB |\n" + "|---" * 4 + "|")
    for label, hook in hooks.items():
        share = statistics.median(each[label] / _EVERY / each["step"] for each in rounds)
        memory = extra_bytes(actions[label], device) / 1e6
        print(f"| {label} | {share:.1%} | {operations(hook, _EVERY):.0f} | {memory:.1f} |", flush=True)
