"""A regression with more noise than data, whose best λ has a closed form."""

import torch
from torch import nn

import torchreg
from torchreg.schedules import Auto


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def data(count, seed=0, features=40):
    truth = torch.randn(features, 1, generator=torch.Generator().manual_seed(99)) / features**0.5
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, features, generator=generator)
    return x, x @ truth + torch.randn(count, 1, generator=generator)


def batches(examples, size):
    return list(zip(examples[0].split(size), examples[1].split(size), strict=True))


TRAIN, VAL, TEST = data(48), data(256, 1), data(4000, 2)


def ridge_test_loss(strength):
    x, y = TRAIN
    weight = torch.linalg.solve(x.T @ x / len(x) + strength * torch.eye(40), x.T @ y / len(x))
    return (TEST[0] @ weight - TEST[1]).square().mean().item()


BEST = min(ridge_test_loss(10 ** (k / 8)) for k in range(-24, 16))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 24), nn.BatchNorm1d(24), nn.Dropout(0.2), nn.Tanh(), nn.Linear(24, 1))


def attached(model, optimizer, penalty=None, mode="gradient", validation=None, **options):
    auto = Auto(batches(VAL, 32) if validation is None else validation, options.pop("loss", loss), **options)
    return torchreg.attach(penalty or torchreg.L2(), model, optimizer, mode=mode, schedule=auto)


def regularized(model, optimizer):
    return torchreg.regularize(model, optimizer, batches(VAL, 32), loss)


def fit(model, optimizer, steps):
    device = next(model.parameters()).device
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss(model, [part.to(device) for part in batches(TRAIN, 24)[step % 2]]).backward()
        optimizer.step()
