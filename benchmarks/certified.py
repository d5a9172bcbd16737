"""Clean and certified accuracy of unchanged networks under `CertifiedLoss`, and what the loss costs."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchreg
from torchreg_experiments.data.examples import Batch
from torchreg_experiments.studies.attack import certified_accuracy, survives
from torchreg_experiments.studies.certified import RADIUS, dense, digits

from .suite.data import fashion
from .timing import seconds

_STEPS, _BATCH = 1500, 128


def _cnn(side: int, stride: int) -> nn.Module:
    first, second = nn.Conv2d(1, 16, 3, stride, 1), nn.Conv2d(16, 32, 3, 2, 1)
    head = nn.Linear(32 * (side // stride // 2) ** 2, 10)
    return nn.Sequential(
        nn.Unflatten(1, (1, side, side)), first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), head
    )


def _fashion(seed: int) -> tuple[Batch, Batch]:
    """10,000 training images and 4,000 test images, scaled to [0, 1]."""
    train, _, test = fashion(seed, train=10_000)
    low, high = train[0].aminmax()
    first, second = (((x - low).flatten(1) / (high - low), y) for x, y in (train, test))
    return first, second


NETWORKS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], tuple[Batch, Batch]]]] = {
    "mlp": (partial(dense, (64, 128, 128, 10)), digits),
    "cnn": (partial(_cnn, 8, 1), digits),
    "eight-layers": (partial(dense, (64, *[128] * 7, 10)), digits),
    "fashion-cnn": (partial(_cnn, 28, 2), _fashion),
}


def _plain(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def _step(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[..., Tensor], *batch: Tensor
) -> None:
    optimizer.zero_grad()
    loss(model, *batch).backward()
    optimizer.step()


def cost_table(device: torch.device) -> None:
    print("\n| Network | A plain step, ms | With CertifiedLoss |\n|---|---|---|")
    for name in ("mlp", "cnn"):
        model, batch = NETWORKS[name][0]().to(device), [part[:_BATCH].to(device) for part in digits(0)[0]]
        step = partial(_step, model, torch.optim.Adam(model.parameters()))
        steps = [partial(step, loss, *batch) for loss in (_plain, torchreg.CertifiedLoss(RADIUS))]
        plain, ours = map(
            statistics.median,
            zip(*([seconds(each, device) for each in steps] for _ in range(200)), strict=True),
        )
        print(f"| {name} | {1e3 * plain:.1f} | {ours / plain:.1f}× |")


def _accuracies(name: str, seed: int, loss: Callable[..., Tensor]) -> list[float]:
    """Clean, certified and under attack. Raises if the attack breaks a certificate."""
    (x, y), test = NETWORKS[name][1](seed)
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam((model := NETWORKS[name][0]()).parameters(), 3e-3, fused=True)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for rows in torch.randint(len(x), (_STEPS, _BATCH)):
        _step(model, optimizer, loss, x[rows], y[rows])
        rates.step()
    if not survives(
        model, test[0], model(test[0]).argmax(1), torchreg.certified_radius(model, test[0])
    ).all():
        raise AssertionError(f"The search has broken a certificate of {name}.")
    return [
        *certified_accuracy(model, *test, (0, RADIUS)),
        survives(model, *test, RADIUS).double().mean().item(),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.certified", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--plain", action="store_true", help="train on the cross-entropy instead")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    print(f"| Network | Clean % | Certified at {RADIUS} | Survives an attack |\n" + "|---" * 4 + "|")
    for name in options.networks:
        runs = [
            _accuracies(name, seed, _plain if options.plain else torchreg.CertifiedLoss(RADIUS))
            for seed in (3, 4, 5)
        ]
        cells = [
            f"{100 * statistics.fmean(each):.1f} ± {100 * statistics.stdev(each):.1f}"
            for each in zip(*runs, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
