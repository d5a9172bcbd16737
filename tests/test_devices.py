"""On each device, hooks, `Auto`, `compact` and the bounds give the CPU's result."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchreg
from tests.release.runs import HOOKS, in_a_loop
from tests.support import pose_as_accelerator

SHAPE = (2, 6, 6)
ACCELERATORS = ["cuda"] if torch.cuda.is_available() else []


@pytest.fixture(params=["posing", *ACCELERATORS])
def on_both(request, monkeypatch):
    """Calls a function of the device on the CPU and on an accelerator, and compares the results."""

    def compare(function, tolerance=1e-8):
        expected = function("cpu")
        if request.param == "posing":
            pose_as_accelerator(monkeypatch)
        found = function("cpu" if request.param == "posing" else request.param)
        assert_close(found, expected, atol=tolerance, rtol=tolerance, check_device=False)

    return compare


def cnn(device):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(2, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(96, 20),
        nn.Linear(20, 3),
    )
    return nn.Sequential(*layers).double().eval().to(device), torch.randn(4, *SHAPE).double().to(device)


@pytest.mark.parametrize("name", [name for name in HOOKS if name != "hold-after-landing"])
@pytest.mark.slow
def test_hooks(on_both, name):
    def end(device):
        record = in_a_loop(name, device=device)
        return record["weights"], record["strength"]

    on_both(end, 1e-4)


def test_compact(on_both):
    def compacted(device):
        model, _ = cnn(device)
        model[1].weight.data[::2] = model[4].weight.data[::3] = 0
        return torchreg.compact(model, SHAPE, verbose=False).state_dict()

    on_both(compacted)


def test_bounds(on_both):
    def bounds(device):
        model, inputs = cnn(device)
        lower = torchreg.lipschitz_lower_bound(model, inputs)
        return torchreg.lipschitz_bound(model, SHAPE), lower, torchreg.certified_radius(model, inputs)

    on_both(bounds)


def test_the_certified_loss(on_both):
    def loss(device):
        return torchreg.CertifiedLoss(0.1)(*cnn(device), torch.tensor([0, 1, 2, 0], device=device))

    on_both(loss, 1e-4)  # its norms are estimates
