"""The `compact` study's network, its magnitude pruning and its cost."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

WIDTHS = (16, 32, 64)
SHAPE = (1, 28, 28)

_TIMED_BATCH, _TIMED_ROUNDS = 256, 41


class Block(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(inputs, hidden, 3, stride), _convolution(hidden, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def network(share: float = 1.0) -> nn.Sequential:
    a, b, c = (max(1, round(share * width)) for width in WIDTHS)
    stem = _convolution(1, a, 3, 2), nn.Sequential(nn.ReLU(), nn.AvgPool2d(2))
    blocks = Block(a, a, a, 1), Block(a, b, b, 2), Block(b, c, c, 2)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(c, 10))


def zero_smallest_filters(model: Any, share: float) -> None:
    """Keeps that share of each layer, by the L1 norms of all the filters that a sum ties together."""
    stem, _, *blocks = model[:5]
    tied = [[block.first] for block in blocks] + [[stem, blocks[0].second]]
    tied += [[block.second, block.shortcut] for block in blocks[1:]]
    for layers in tied:
        scores = torch.stack([layer[0].weight.detach().abs().mean((1, 2, 3)) for layer in layers]).sum(0)
        smallest = scores.argsort(descending=True)[max(1, round(share * len(scores))) :]
        for _, norm in layers:
            norm.weight.data[smallest] = norm.bias.data[smallest] = 0


@torch.no_grad()
def macs(model: nn.Module) -> int:
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, *SHAPE, device=next(model.parameters()).device))
    return counter.get_total_flops() // 2


def share_for(budget: int) -> float:
    """The smallest share of the widths that costs at least so many MACs."""
    shares = (n / max(WIDTHS) for n in range(1, max(WIDTHS) + 1))
    return next(share for share in shares if macs(network(share)) >= budget)


def channels_last(model: Any) -> nn.Module:
    """The faster layout for convolutions on a CPU."""
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def latencies(models: Sequence[nn.Module]) -> list[float]:
    """Median milliseconds for 256 images on the CPU. The models take turns, so that drift hits all alike."""
    images = torch.randn(_TIMED_BATCH, *SHAPE)
    times: dict[nn.Module, list[float]] = {channels_last(model.cpu().eval()): [] for model in models}
    for _ in range(_TIMED_ROUNDS):
        for model, own in times.items():
            start = time.perf_counter()
            model(images)
            own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times.values()]
