"""A probe runs the real model, and leaves no trace."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import torchreg
from tests.auto.ridge import VAL, attached, batches, fit, loss, network

GLOBALS = {}


def through_a_global(name, batch):
    return loss(GLOBALS[name], batch)


@pytest.mark.parametrize("reached", ["given", "the same model", "another model"])
def test_models_gradients_and_generators_stay(reached):
    def noisy_loss(given, batch):
        value = loss(given, batch) if reached != "the same model" else 0
        value = value + (through_a_global(reached, batch) if reached in GLOBALS else 0)
        return value * (1 + 0 * random.random() * np.random.rand())

    ends = []
    for probes in (False, True):
        GLOBALS.update({"the same model": (model := network()), "another model": (other := network())})
        model[2].eval()
        optimizer = optim.SGD(model.parameters(), 0.0)
        random.seed(0), np.random.seed(0)
        if probes:  # a decoupled penalty at a learning rate of 0 does nothing itself
            loader = DataLoader(TensorDataset(*VAL), 32, shuffle=True)
            attached(model, optimizer, mode="decoupled", validation=loader, loss=noisy_loss, every=1)
        fit(model, optimizer, 12)
        draws, modes = (
            (torch.rand(()), random.random(), np.random.rand()),
            [m.training for m in (*model, *other)],
        )
        ends.append(
            [model.state_dict(), other.state_dict(), [p.grad for p in model.parameters()], modes, draws]
        )
    torch.testing.assert_close(*ends, atol=0, rtol=0)


class Busy(nn.Module):
    """Its forward pass writes to everything that it has."""

    def __init__(self):
        super().__init__()
        self.net = network()[::4]
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.calls, self.log, self.generator = 0, {"means": []}, torch.Generator().manual_seed(0)
        self.queue = nn.Buffer(torch.zeros(50))

    def forward(self, x):
        self.queue[self.calls % 50] = torch.rand((), generator=self.generator)
        self.calls += 1
        self.log["means"].append(x.mean())
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.data.lerp_(fast.data + 1, 0.1)
        return self.net(x)


def test_counters_queues_generators_and_teachers_stay():
    ends = []
    for probes in (False, True):
        optimizer = optim.SGD((model := Busy()).net.parameters(), 0.0)
        if probes:
            attached(model, optimizer, mode="decoupled")
        fit(model, optimizer, 40)
        ends.append([model.calls, model.log, model.state_dict()])
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_a_compiled_model_is_probed_eagerly():
    def backend(graph, inputs):
        return lambda *args: (
            sizes.append(len(next(a for a in args if a.shape[1:] == (40,) and len(a) != 1))) or graph(*args)
        )

    torch.compiler.reset()
    sizes, model = [], torch.compile(nn.Sequential(nn.Linear(40, 1)), backend=backend, dynamic=False)
    attached(model, optimizer := optim.SGD(model.parameters()), validation=batches(VAL, 32), every=2)
    fit(model, optimizer, 4)
    assert sizes == [24] * 4


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[2](checkpoint(self[1], self[0](x), use_reentrant=True))


def test_a_reentrant_checkpoint_gives_the_same_probes():
    states = []
    for kind in (nn.Sequential, Checkpointed):
        torch.manual_seed(0)
        model = kind(nn.Linear(40, 8), nn.Linear(8, 8), nn.Linear(8, 1))
        handle = attached(model, optimizer := optim.SGD(model.parameters(), 0.01))
        fit(model, optimizer, 20)
        states.append([handle.state_dict()["controller"]["history"], model.state_dict()])
    torch.testing.assert_close(*states)


def test_probes_get_rarer():
    calls, model = [], nn.Linear(40, 1)
    optimizer = optim.SGD(model.parameters(), 0.0)
    attached(
        model,
        optimizer,
        loss=lambda *args: calls.extend([len(args[1][0]) / 32] * torch.is_grad_enabled()) or loss(*args),
        every=4,
    )
    fit(model, optimizer, 2000)
    assert 60 < sum(calls) < 110


def test_a_weight_of_several_pieces_is_measured_whole():
    model = nn.Linear(1100, 1000, bias=False)
    train, validation = ((torch.randn(8, 1100), torch.randn(8, 1000)) for _ in range(2))
    optimizer = optim.SGD(model.parameters(), 0.0)
    auto = torchreg.schedules.Auto([validation], loss, every=1)
    torchreg.attach(torchreg.L2(), model, optimizer, schedule=auto)
    loss(model, train).backward()
    optimizer.step()
    (held_out,) = torch.autograd.grad(loss(model, validation), model.weight)
    gap = (held_out.double().square().sum() / model.weight.grad.double().square().sum()).log()
    assert auto._progress.history[0].gap == pytest.approx(gap.item(), abs=1e-4)
