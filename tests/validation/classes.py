"""A classifier that overfits within a hundred steps."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.auto.ridge import batches


def data(count, seed, classes=4):
    truth = torch.randn(12, classes, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 12, generator=generator)
    return x, torch.multinomial((x @ truth).softmax(1), 1, generator=generator)[:, 0]


TRAIN, VAL = data(96, 0), data(200, 1)


def network(outputs=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, outputs))


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def fit(model, optimizer, steps, loss=loss, examples=TRAIN):
    parts = batches(examples, 32)
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss(model, parts[step % len(parts)]).backward()
        optimizer.step()


@torch.no_grad()
def whole(model, examples=VAL, loss=loss):
    return loss(copy.deepcopy(model).eval(), examples).item()


@torch.no_grad()
def accuracy(model, examples=VAL):
    return (model(examples[0]).argmax(1) == examples[1]).float().mean().item()


def kept(handle):
    return handle.state_dict()["best"]["kept"]


class Shadow:
    """A running average as people write one: outside of the model's buffers, and swapped in to validate."""

    def __init__(self, model):
        self.weights = [p.detach().clone() for p in model.parameters()]

    def update(self, model):
        torch._foreach_lerp_(self.weights, [p.detach() for p in model.parameters()], 0.3)

    @contextlib.contextmanager
    def swapped_into(self, model):
        trained = [p.detach().clone() for p in model.parameters()]
        torch._foreach_copy_([p.data for p in model.parameters()], self.weights)
        yield
        torch._foreach_copy_([p.data for p in model.parameters()], trained)
