"""One run of one task, in a plain loop."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .data import Examples
from .tasks import Task

_DIVERGED = 1e30  # JSON has no infinity

Run = dict[str, float]
# It attaches something, and may return what to call when training ends.
Hook = Callable[[nn.Module, torch.optim.Optimizer, list[Examples]], object]


def loss(model: nn.Module, batch: Examples) -> Tensor:
    inputs, targets = batch
    return (F.mse_loss if targets.is_floating_point() else F.cross_entropy)(model(inputs), targets)


def _batches(examples: Examples, size: int) -> list[Examples]:
    return list(zip(examples[0].split(size), examples[1].split(size), strict=True))


def _shuffled_forever(examples: Examples, task: Task, seed: int) -> Iterator[Examples]:
    generator, size = torch.Generator().manual_seed(seed), task.batch_size
    while True:
        order = torch.randperm(len(examples[0]), generator=generator)
        for rows in order[: len(order) // size * size].split(size):
            inputs = examples[0][rows]
            yield task.augment(inputs, generator) if task.augment else inputs, examples[1][rows]


@torch.no_grad()
def _scores(model: nn.Module, examples: Examples) -> tuple[float, float]:
    """The mean loss, and the accuracy, which is 0 in a regression."""
    inputs, targets = examples
    outputs = torch.cat([model.eval()(part) for part in inputs.split(512)])
    model.train()
    value = loss(nn.Identity(), (outputs, targets)).item()
    accuracy = 0.0 if targets.is_floating_point() else (outputs.argmax(1) == targets).float().mean().item()
    return value if math.isfinite(value) else _DIVERGED, accuracy


def _optimizer(task: Task, model: nn.Module, decay: float) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    if task.sgd:
        return torch.optim.SGD(groups, task.lr, momentum=0.9)
    return torch.optim.AdamW(groups, task.lr, fused=True)


def train(task: Task, seed: int, hook: Hook | None = None, decay: float = 0.0, device: str = "cpu") -> Run:
    """The scores of the model that the user ends with, and those of the last step.

    That model is what the hook's ending leaves, or else early stopping's. A seed fixes the batches.
    """
    training, val, test = [(x.to(device), y.to(device)) for x, y in task.data(seed)]
    torch.manual_seed(seed)
    outputs = 1 if test[1].is_floating_point() else int(test[1].max()) + 1
    model = task.model(test[0][0].numel(), outputs).to(device)
    optimizer = _optimizer(task, model, decay)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps)
    ending = hook and hook(model, optimizer, _batches(val, task.batch_size))
    best_val, best_state, waited = _DIVERGED, copy.deepcopy(model.state_dict()), 0
    for step, batch in enumerate(islice(_shuffled_forever(training, task, seed), task.steps), 1):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        if task.cosine:
            rates.step()
        if step % (task.steps // task.checks) or (callable(ending) and not task.patience):
            continue
        waited += 1
        if (now := _scores(model, val)[0]) < best_val:
            best_val, best_state, waited = now, copy.deepcopy(model.state_dict()), 0
        if waited == task.patience:
            break
        if 2 * waited == task.patience:
            for group in optimizer.param_groups:
                group["lr"] /= 2
    last = _scores(model, test)
    if callable(ending):
        ending()
    else:
        model.load_state_dict(best_state)
    figures = _scores(model, val)[0], *last, *_scores(model, test)
    return dict(zip(("val", "last", "last_accuracy", "loss", "accuracy"), figures, strict=True))
