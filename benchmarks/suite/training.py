"""One run of one task, in a plain loop."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchreg

from .data import Examples
from .tasks import Task

Run = dict[str, float]
Hook = Callable[[nn.Module, torch.optim.Optimizer, list[Examples]], torchreg.Handle]


def loss(model: nn.Module, batch: Examples) -> Tensor:
    inputs, targets = batch
    return (F.mse_loss if targets.is_floating_point() else F.cross_entropy)(model(inputs), targets)


def penalty_of(task: Task, model: nn.Module, strength: float) -> torchreg.Penalty:
    if task.penalty is torchreg.L2SP:
        return torchreg.L2SP(strength, reference=model.state_dict())
    return task.penalty(strength)


def _batches(examples: Examples, size: int) -> list[Examples]:
    return list(zip(examples[0].split(size), examples[1].split(size), strict=True))


def _shuffled_forever(examples: Examples, size: int, seed: int) -> Iterator[Examples]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(examples[0]), generator=generator)
        for rows in order[: len(order) // size * size].split(size):
            yield examples[0][rows], examples[1][rows]


@torch.no_grad()
def _mean_loss(model: nn.Module, examples: Examples) -> float:
    model.eval()
    total = sum(loss(model, batch).item() * len(batch[0]) for batch in _batches(examples, 512))
    model.train()
    return total / len(examples[0]) if math.isfinite(total) else math.inf


def train(task: Task, seed: int, hook: Hook | None = None, device: str = "cpu") -> Run:
    """The losses at the last step and at the best validation check. Runs of one seed see the same batches."""
    training, val, test = [(x.to(device), y.to(device)) for x, y in task.data(seed)]
    torch.manual_seed(seed)
    model = task.model().to(device)
    optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), task.lr)
    if task.sgd:
        optimizer = torch.optim.SGD(model.parameters(), task.lr, momentum=0.9)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps, 0 if task.cosine else task.lr)
    handle = hook(model, optimizer, _batches(val, task.batch_size)) if hook else None
    best_val, best_state = math.inf, copy.deepcopy(model.state_dict())
    for step, batch in enumerate(islice(_shuffled_forever(training, task.batch_size, seed), task.steps), 1):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        decay.step()
        if step % (task.steps // task.checks) == 0 and (now := _mean_loss(model, val)) < best_val:
            best_val, best_state = now, copy.deepcopy(model.state_dict())
    last = {"val": _mean_loss(model, val), "test": _mean_loss(model, test)}
    model.load_state_dict(best_state)
    stopped = {"stopped_val": best_val, "stopped_test": _mean_loss(model, test)}
    return last | stopped | {"strength": handle.strength if handle else 0.0}
