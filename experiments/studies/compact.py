"""Four ways to a CNN of a given cost, all with the same number of training steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

import torchreg

from ..data.builtin import from_torchvision
from ..data.examples import Batch
from ..results.plots import panels
from ..training.events import Logger
from .lab import Lab
from .residual_cnn import SHAPE, channels_last, latencies, macs, network, share_for, zero_smallest_filters

METHODS = ("dense", "ChannelLasso", "magnitude pruning", "narrow from scratch")

_BATCH, _LR = 64, 5e-3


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

    def fit(self, model: nn.Module, steps: range, hook: Callable[..., object] = lambda *_: None) -> nn.Module:
        (x, y), generator = self.train, torch.Generator().manual_seed(self.seed)
        epochs = (torch.randperm(len(x), generator=generator).to(x.device) for _ in count())
        batches = (rows for order in epochs for rows in order.split(_BATCH)[:-1])
        optimizer = torch.optim.Adam(channels_last(model).train().parameters(), _LR)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
        hook(model, optimizer)
        for rows in islice(batches, steps.start, steps.stop):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            decay.step()
        return model

    def lasso(self, fraction: float) -> nn.Module:
        schedule = torchreg.schedules.TargetSparsity(fraction, hold=True)
        penalty = torchreg.ChannelLasso(input_shape=SHAPE, count="macs")
        hook = partial(torchreg.attach, penalty, mode="proximal", schedule=schedule)
        return torchreg.compact(self.fit(self.fresh(), range(self.steps), hook), SHAPE, verbose=False)

    def pruned(self, share: float) -> nn.Module:
        model = self.fit(self.fresh(), range(self.steps // 2))
        zero_smallest_filters(model, share)
        return self.fit(torchreg.compact(model, SHAPE, verbose=False), range(self.steps // 2, self.steps))

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        predictions = torch.cat([model.eval()(images).argmax(1) for images in self.test[0].split(1000)])
        return (predictions == self.test[1]).float().mean().item()

    def _models(self, fractions: tuple[float, ...]) -> Iterator[tuple[str, float, nn.Module]]:
        dense, lasso, pruned, narrow = METHODS
        yield dense, 0.0, self.fit(self.fresh(), range(self.steps))
        for fraction in fractions:
            yield lasso, fraction, (ours := self.lasso(fraction))
            share = share_for(macs(ours))  # the rivals get at least as many
            yield pruned, fraction, self.pruned(share)
            yield narrow, fraction, self.fit(self.fresh(share), range(self.steps))

    def results(self, fractions: tuple[float, ...]) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
        for method, fraction, model in self._models(fractions):
            accuracy, cost = self.accuracy(model), macs(model)
            print(f"seed {self.seed}, {method}: {accuracy:.1%} at {cost:,} MACs", flush=True)
            arm = {"method": method, "fraction": fraction, "seed": self.seed}
            yield model, arm | {"accuracy": accuracy, "macs": cost}


def draw(runs: list[dict[str, Any]]) -> Figure:
    figure, axes = panels(2, 2, (4.6, 3.6), sharey=True)
    figure.suptitle("A residual CNN on Fashion-MNIST: each dot is a seed, and lines join the means")
    labels = {"macs": "million MACs per image", "latency_ms": "ms for 256 images on one CPU thread"}
    for axis, (key, label) in zip(axes, labels.items(), strict=True):
        for colour, method in zip(("k", "C0", "C1", "C2"), METHODS, strict=True):
            own = pd.DataFrame([run for run in runs if run["method"] == method])
            own = own.assign(macs=own["macs"] / 1e6, accuracy=100 * own["accuracy"])
            axis.scatter(own[key], own["accuracy"], 14, colour, label=method)
            means = own.groupby("fraction").mean(numeric_only=True)
            axis.plot(means[key], means["accuracy"], color=colour)
        axis.set(xlabel=label, xlim=(0, None))
    axes[0].set_ylabel("test accuracy %")
    axes[0].legend(loc="lower right")
    return figure


def run(
    lab: Lab, steps: int = 2000, fractions: tuple[float, ...] = (0.5, 0.75)
) -> tuple[Figure, dict[str, Any]]:
    source = from_torchvision("fashion-mnist", lab.data_dir)
    assert source.test is not None
    parts = [part[torch.arange(len(part))] for part in (source.train, source.test)]
    train, test = ((images.to(lab.device), labels.to(lab.device)) for images, labels in parts)
    trained = dict(pair for seed in range(3) for pair in Trial(train, test, steps, seed).results(fractions))
    # All seeds are timed together, because a machine's speed drifts over minutes.
    timed = zip(trained.values(), latencies(list(trained)), strict=True)
    runs = [row | {"latency_ms": ms} for row, ms in timed]
    for row in runs:
        logger = Logger(lab.folder / f"{row['method']}-{row['fraction']}" / f"seed-{row['seed']}")
        logger.log_metrics({key: row[key] for key in ("accuracy", "macs", "latency_ms")}, steps)
        logger.finalize("success")
    return draw(runs), {"runs": runs}
