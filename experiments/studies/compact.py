"""Four ways to a CNN of a given cost, all with the same number of training steps."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import torchreg

from ..data.builtin import from_torchvision
from ..data.examples import Batch
from ..events import logger_in
from ..plots import panels
from .lab import Lab

WIDTHS = (16, 32, 64)
METHODS = ("dense", "ChannelLasso", "magnitude pruning", "narrow from scratch")

_SHAPE = (1, 28, 28)
_BATCH, _LR = 64, 5e-3


class Block(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(inputs, hidden, 3, stride), _convolution(hidden, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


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
        scores = torch.stack(
            [convolution.weight.detach().abs().mean((1, 2, 3)) for convolution, _ in layers]
        ).sum(0)
        smallest = scores.argsort(descending=True)[max(1, round(share * len(scores))) :]
        for _, norm in layers:
            norm.weight.data[smallest] = norm.bias.data[smallest] = 0


@torch.no_grad()
def macs(model: nn.Module) -> int:
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, *_SHAPE, device=next(model.parameters()).device))
    return counter.get_total_flops() // 2


@torch.no_grad()
def latency(model: nn.Module) -> float:
    """Milliseconds for 32 images on one CPU thread."""
    model, images, times = model.cpu().eval(), torch.zeros(32, *_SHAPE), []
    for _ in range(25):
        start = time.perf_counter()
        model(images)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


@dataclass
class Trial:
    """One seed. Every method sees the same batches."""

    train: Batch
    test: Batch
    steps: int
    seed: int

    def fresh(self, share: float = 1.0) -> nn.Module:
        torch.manual_seed(self.seed)
        return network(share).to(self.train[0].device)

    def _batches(self) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        while True:
            order = torch.randperm(len(self.train[0]), generator=generator).to(self.train[0].device)
            yield from order.split(_BATCH)[:-1]

    def fit(self, model: nn.Module, steps: range, hook: Callable[..., object] = lambda *_: None) -> nn.Module:
        optimizer = torch.optim.Adam(model.train().parameters(), _LR)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
        hook(model, optimizer)
        for step, rows in zip(range(steps.stop), self._batches(), strict=False):
            if step in steps:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(self.train[0][rows]), self.train[1][rows]).backward()
                optimizer.step()
                decay.step()
        return model

    def lasso(self, fraction: float) -> nn.Module:
        schedule = torchreg.schedules.TargetSparsity(fraction, hold=True)
        hook = partial(
            torchreg.attach, torchreg.ChannelLasso(input_shape=_SHAPE), mode="proximal", schedule=schedule
        )
        return torchreg.compact(self.fit(self.fresh(), range(self.steps), hook), _SHAPE, verbose=False)

    def pruned(self, share: float) -> nn.Module:
        model = self.fit(self.fresh(), range(self.steps // 2))
        zero_smallest_filters(model, share)
        return self.fit(torchreg.compact(model, _SHAPE, verbose=False), range(self.steps // 2, self.steps))

    @torch.no_grad()
    def measured(self, model: nn.Module) -> dict[str, float]:
        predictions = torch.cat([model.eval()(images).argmax(1) for images in self.test[0].split(1000)])
        accuracy = (predictions == self.test[1]).float().mean().item()
        return {"seed": self.seed, "accuracy": accuracy, "macs": macs(model), "latency_ms": latency(model)}

    def rows(self, fractions: tuple[float, ...]) -> Iterator[dict[str, Any]]:
        yield {"method": "dense", "fraction": 0.0} | self.measured(self.fit(self.fresh(), range(self.steps)))
        for fraction in fractions:
            ours = self.lasso(fraction)
            # The rivals get at least as many MACs as ours ended with.
            share = next(n / 128 for n in range(1, 129) if macs(network(n / 128)) >= macs(ours))
            models = ours, self.pruned(share), self.fit(self.fresh(share), range(self.steps))
            for method, model in zip(METHODS[1:], models, strict=True):
                yield {"method": method, "fraction": fraction} | self.measured(model)


def draw(runs: list[dict[str, Any]]) -> Figure:
    figure, axes = panels(2, 2, (4.6, 3.6), sharey=True)
    figure.suptitle(
        "A residual CNN on Fashion-MNIST: each dot is a seed, and lines join the means", fontsize=11
    )
    labels = {"macs": "million MACs per image", "latency_ms": "ms for 32 images on one CPU thread"}
    for axis, (key, label) in zip(axes, labels.items(), strict=True):
        unit = 1e6 if key == "macs" else 1
        for colour, method in zip(("k", "C0", "C1", "C2"), METHODS, strict=True):
            own = [run for run in runs if run["method"] == method]
            axis.scatter(
                [r[key] / unit for r in own], [100 * r["accuracy"] for r in own], 14, colour, label=method
            )
            sizes = [[r for r in own if r["fraction"] == f] for f in sorted({r["fraction"] for r in own})]
            means = [
                [statistics.fmean(r[name] for r in size) for size in sizes] for name in (key, "accuracy")
            ]
            axis.plot([x / unit for x in means[0]], [100 * y for y in means[1]], color=colour)
        axis.set(xlabel=label, xlim=(0, None))
    axes[0].set_ylabel("test accuracy %")
    axes[0].legend(frameon=False)
    return figure


def run(
    lab: Lab, steps: int = 1200, fractions: tuple[float, ...] = (0.55, 0.7)
) -> tuple[Figure, dict[str, Any]]:
    source = from_torchvision("fashion-mnist", lab.data_dir)
    assert source.test is not None
    parts = [part[torch.arange(len(part))] for part in (source.train, source.test)]
    train, test = ((images.to(lab.device), labels.to(lab.device)) for images, labels in parts)
    runs = []
    for seed in range(3):
        for row in Trial(train, test, steps, seed).rows(fractions):
            runs.append(row)
            logger = logger_in(lab.folder / f"{row['method']}-{row['fraction']}" / f"seed-{seed}")
            logger.log_metrics({key: row[key] for key in ("accuracy", "macs", "latency_ms")}, steps)
            logger.finalize("success")
            print(f"seed {seed}, {row['method']}: {row['accuracy']:.1%} at {row['macs']:,} MACs", flush=True)
    return draw(runs), {"runs": runs}
