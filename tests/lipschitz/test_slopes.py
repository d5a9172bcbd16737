"""Bounds against slopes that forward passes measure."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchreg
from tests.support import sigma, written_out
from torchreg import lipschitz_bound, lipschitz_lower_bound


class Applying(nn.Module):
    def __init__(self, function, dtype=torch.float32):
        super().__init__()
        self.function = function
        self.register_buffer("like", torch.zeros((), dtype=dtype))

    def forward(self, x):
        return self.function(x)


dtypes = st.sampled_from([torch.float32, torch.float64])
small = st.integers(1, 3)
LINEAR = st.one_of(
    st.builds(
        nn.Upsample,
        scale_factor=st.sampled_from([0.6, 1.25, 1.3, 2.0, 2.2]),
        mode=st.sampled_from(["nearest", "bilinear"]),
    ),
    st.builds(nn.Upsample, size=st.integers(1, 9), mode=st.just("bilinear"), align_corners=st.booleans()),
    st.builds(nn.AvgPool2d, st.integers(2, 3), small, st.integers(0, 1), st.booleans(), st.booleans()),
    st.builds(nn.AdaptiveAvgPool2d, st.integers(1, 7)),
    st.builds(
        lambda kind, n: kind(n),
        st.sampled_from([nn.ReflectionPad2d, nn.ReplicationPad2d, nn.CircularPad2d]),
        st.integers(0, 2),
    ),
    st.builds(nn.Unfold, st.integers(1, 2), padding=st.integers(0, 1), stride=small),
    st.builds(lambda dim: lambda x: x.cumsum(dim), st.integers(1, 3)),
    st.builds(lambda n: lambda x: x.repeat_interleave(n, 2), small),
    st.builds(
        lambda dtype: lambda x: x * torch.ones(x.shape[-1], dtype=dtype),
        st.sampled_from([torch.bool, torch.int64]),
    ),
)
slopes = st.floats(-3, 3)
OTHERS = st.one_of(
    st.builds(nn.LeakyReLU, slopes),
    st.builds(nn.ELU, slopes),
    st.builds(nn.CELU, st.floats(0.1, 3)),
    st.builds(nn.Softplus, st.floats(0.1, 5)),
    st.builds(nn.GELU, st.sampled_from(["none", "tanh"])),
    st.sampled_from(
        [nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.SELU(), nn.LogSigmoid(), nn.Softmax(1), nn.LogSoftmax(3)]
    ),
    st.builds(nn.MaxPool2d, st.integers(2, 3), small, st.integers(0, 1), ceil_mode=st.booleans()),
    st.builds(nn.AdaptiveMaxPool2d, st.integers(1, 7)),
    st.builds(lambda alpha: lambda x: torch.sub(x.tanh(), x, alpha=alpha), slopes),
    st.builds(lambda eps: lambda x: F.rms_norm(x, x.shape[-1:], eps=eps), st.sampled_from([None, 1e-2])),
)


@settings(max_examples=60)
@given(function=LINEAR, rows=st.integers(3, 5), columns=st.integers(3, 5), dtype=dtypes)
def test_linear_rules_against_the_written_out_matrix(function, rows, columns, dtype):
    model, shape = Applying(function, dtype), (2, rows, columns)
    truth = sigma(written_out(model, shape, model.like))
    assert truth * (1 - 1e-6) <= lipschitz_bound(model, shape) <= 1.25 * truth


@settings(max_examples=60)
@given(function=OTHERS, dtype=dtypes)
def test_other_rules_against_secants(function, dtype):
    model, shape = Applying(function, dtype), (2, 4, 5)
    x = torch.randn(300, *shape, dtype=dtype) * torch.logspace(-3, 1, 300, dtype=dtype).view(-1, 1, 1, 1)
    step = 0.02 * x.abs().amax((1, 2, 3), keepdim=True) * (x == x.amax((1, 2, 3), keepdim=True))
    slope = (model(x + step).double() - model(x)).flatten(1).norm(dim=1) / step.flatten(1).norm(dim=1)
    assert slope.max() <= 1.01 * lipschitz_bound(model, shape)


def test_upsampling_whose_backward_is_not_its_transpose():
    model = nn.Upsample(scale_factor=1.25)
    assert lipschitz_bound(model, (1, 2)) == pytest.approx(math.sqrt(2), rel=1e-5)


def test_the_default_eps_of_half_precision():
    layer, x = nn.RMSNorm(4).half(), torch.full((1, 4), 1e-5).half()
    assert 2800 < (layer(x).float().norm() / x.float().norm()).item() <= lipschitz_bound(layer, (4,))


def into_out(x):
    torch.mul(x[:, :2], 10, out=(y := torch.zeros(len(x), 4))[:, :2])
    return y


def through_an_alias(x):
    (y := x.clone()).type_as(x).mul_(10)
    return y


def through_data(x):
    (y := x.clone()).data.mul_(10)
    return y


class InPlace(nn.Module):
    def forward(self, x):
        return x.mul_(10)


@pytest.mark.parametrize(
    "function", [into_out, through_an_alias, through_data, lambda x: (RULED(y := x.clone()), y)[1]]
)
def test_writes_that_the_graph_hides_are_refused_or_counted(function):
    torchreg.register_lipschitz_rule(InPlace, lambda *_: 10.0)
    (model := Applying(function)).ruled = RULED
    try:
        assert lipschitz_bound(model, (4,)) >= 10
    except ValueError as error:
        assert "register_lipschitz_rule" in str(error) or "does not show" in str(error)


RULED = InPlace()


def test_the_lower_bound_is_never_rounded_or_differentiated_upwards(device):
    nn.init.constant_((layer := nn.Linear(1, 1, device=device)).weight, 1.005)
    with torch.autocast(device.type, torch.bfloat16):
        assert lipschitz_lower_bound(layer, torch.ones(2, 1, device=device)) == pytest.approx(1.005, rel=1e-6)
    steep_backward = Applying(lambda x: 5 * x - (4 * x).detach())
    assert 0.99 <= lipschitz_lower_bound(steep_backward, torch.randn(3, 4)) <= 1.001


@pytest.mark.parametrize(("before", "after"), [(2, 5), (False, True), ("low", "high"), ((1,), (1, 2))])
def test_a_changed_attribute_is_seen(before, after):
    class Reading(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * (10 if self._setting == after else 1)

    model, penalty, values = Reading(2, 2), torchreg.Lipschitz(input_shape=(2,), target=1e-3), []
    for model._setting in (before, after):
        values.append(penalty(model).item())
    assert values[1] - values[0] == pytest.approx(math.log(10), rel=1e-4)


def test_no_attack_flips_a_class_within_the_certified_radius():
    model, x = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)), torch.randn(200, 4)
    radius, labels = torchreg.certified_radius(model, x)[:, None], model(x).argmax(1)

    def flipped(reach):
        shift = torch.zeros_like(x, requires_grad=True)
        for _ in range(30):
            (slope,) = torch.autograd.grad(F.cross_entropy(model(x + shift), labels), shift)
            shift.data += reach / 5 * F.normalize(slope)
            shift.data *= (reach / shift.data.norm(dim=1, keepdim=True)).clamp_max(1)
        return (model(x + shift).argmax(1) != labels).float().mean()

    assert flipped(radius) == 0 and flipped(8 * radius) > 0.5
