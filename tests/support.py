"""Small models, data and reference computations that the tests share."""

import copy
import io
from functools import cache
from itertools import pairwise

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.testing import assert_close


def mlp(*widths, device="cpu", dtype=torch.float64, activation=nn.Tanh):
    widths = widths or (6, 20, 18, 3)
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).to(device, dtype)


def pair(model):
    return model, copy.deepcopy(model)


def parameter(values, device="cpu", dtype=torch.float64):
    return nn.Parameter(torch.tensor(values, device=device, dtype=dtype))


def matrices(model):
    return [p for p in model.parameters() if p.ndim > 1]


def by_hand(model, l1=0.0, l2=0.0):
    return sum(l1 * w.abs().sum() + l2 * w.square().sum() for w in matrices(model))


def batch(step, like, shape=(6,), outputs=3):
    generator = torch.Generator().manual_seed(step)
    return [
        torch.randn(8, *s, generator=generator, dtype=torch.float64).to(like) for s in (shape, (outputs,))
    ]


def data_loss(model, step, shape=(6,)):
    x, y = batch(step, next(model.parameters()), shape)
    return nn.functional.mse_loss(model(x), y)


def train(model, optimizer, steps=5, term=lambda model: 0, shape=(6,)):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        (data_loss(model, step, shape) + term(model)).backward()
        optimizer.step()


def assert_same_weights(first, second, tolerance=1e-10):
    for a, b in zip(first.parameters(), second.parameters(), strict=True):
        assert_close(a, b, atol=tolerance, rtol=0, check_device=False)


def assert_values(tensor, values, tolerance=1e-6):
    expected = torch.as_tensor(values, dtype=torch.float64).expand(tensor.shape)
    assert_close(tensor.detach().cpu().double(), expected, atol=tolerance, rtol=0)


def saved_and_loaded(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True, map_location="cpu")


def written_out(function, shape, like):
    """An affine function's matrix, one column for each input entry."""
    with torch.no_grad():
        basis = torch.eye(torch.Size(shape).numel()).to(like).reshape(-1, *shape)
        return (function(basis) - function(0 * basis[:1])).flatten(1).T


def sigma(matrix):
    return torch.linalg.matrix_norm(matrix.detach().double(), 2).item()


@cache
def diabetes():
    x, y = load_diabetes(return_X_y=True)
    return (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()


def until_settled(weight, steps):
    """Counts to `steps`, or until a hundred of them have not moved the weight."""
    for first in range(0, steps, 100):
        before = weight.detach().clone()
        yield from range(first, min(first + 100, steps))
        if (weight - before).abs().max() < 1e-10:
            return


def descend_on_diabetes(weight, optimizer, steps, targets=None):
    """Full-batch steps on ½·mean squared error, which is scikit-learn's loss for the lasso."""
    x, y = diabetes()
    x, y = (torch.tensor(array).to(weight) for array in (x, y if targets is None else targets))
    curvature, slope = x.T @ x / len(x), y.T @ x / len(x) if y.ndim > 1 else y @ x / len(x)
    for _ in until_settled(weight, steps):
        weight.grad = weight.detach() @ curvature - slope
        optimizer.step()


def fit_digits(model, optimizer, steps, shape=(64,), after_step=lambda: None):
    """Trains on 300 digits and returns the accuracy on the others."""
    like = next(model.parameters())
    x, y = load_digits(return_X_y=True)
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(x), generator=generator)
    x, y = (
        torch.tensor((x - x.mean(0)) / 16)[order].reshape(-1, *shape).to(like),
        torch.tensor(y)[order].to(like.device),
    )
    for _ in range(steps):
        rows = torch.randint(300, (64,), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        after_step()
    return (model.eval()(x[300:]).argmax(1) == y[300:]).float().mean().item()


def digits_mlp(device):
    return mlp(64, 128, 128, 10, device=device, dtype=torch.float32, activation=nn.ReLU)


def pose_as_accelerator(monkeypatch, host_counts=True):
    """Sends CPU tensors down the accelerator's paths, which CI would otherwise never run."""

    def is_cpu(t):  # flags stay on the host, because there is no stream to wait for
        return t.device.type == "cpu" and (t.dtype == torch.bool or (host_counts and t.ndim == 0))

    monkeypatch.setattr(torch.Tensor, "is_cpu", property(is_cpu), raising=False)
