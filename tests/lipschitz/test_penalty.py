import math

import pytest
import torch
from torch import nn

import torchreg
from tests.lipschitz.test_bound import Function, conv
from tests.support import digits_mlp, fit_digits, matrices, mlp, sigma
from torchreg import Lipschitz


def test_value_is_the_log_of_the_composed_norms_over_the_target(device):
    inner = mlp(6, 20, 6, device=device)
    model = Function(lambda x, inner: x + inner(x), inner)
    composed = 1 + math.prod(map(sigma, matrices(inner)))
    assert Lipschitz(2, input_shape=(6,), target=0.5)(model).item() == pytest.approx(
        2 * math.log(composed / 0.5)
    )
    assert Lipschitz(input_shape=(6,), target=composed + 0.01)(model) == 0


def test_unselected_layers_count_but_are_not_pushed():
    model = mlp()
    value = Lipschitz(input_shape=(6,), target=0.01, exclude="0.*")(model)
    value.backward()
    assert value.item() == pytest.approx(Lipschitz(input_shape=(6,), target=0.01)(model).item())
    assert [weight.grad is None for weight in matrices(model)] == [True, False, False]


def test_a_changed_model_is_captured_again():
    model, penalty = mlp(), Lipschitz(input_shape=(6,), target=1e-3)
    before = penalty(model).item()
    model[1] = nn.Sigmoid()
    assert penalty(model).item() == pytest.approx(before - math.log(4))


def test_an_unbounded_operation_is_refused_when_attached():
    model = nn.Sequential(nn.Linear(2, 2), Function(torch.exp))
    with pytest.raises(ValueError, match="exp"):
        torchreg.attach(Lipschitz(input_shape=(2,)), model, torch.optim.SGD(model.parameters()))


def test_no_push_on_a_scale_that_batch_norm_would_undo():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))
    penalty = Lipschitz(input_shape=(3,), target=1e-3)

    def radial_gradients():
        weights = [layer.weight for layer in model]
        gradients = torch.autograd.grad(penalty(model), weights, materialize_grads=True)
        return [(weight * gradient).sum().item() for weight, gradient in zip(weights, gradients, strict=True)]

    assert radial_gradients() == pytest.approx([0, 0, 1], abs=1e-5)
    model[2].eval()
    assert radial_gradients() == pytest.approx([1, 1, 1], abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "outputs", "channels", "norms"),
    [((5,), 4, 4, 1), ((5,), 4, 4, 2), ((5,), 1, 1, 1), ((5,), 1, 1, 2), ((3, 5), 4, 3, 1)],
    ids=["folded", "folded twice", "scalar", "scalar twice", "other axis"],
)
def test_batch_norm_leaves_only_the_gradient_across_each_filter(shape, outputs, channels, norms):
    layer = nn.Linear(5, outputs)
    model = nn.Sequential(layer, *(nn.BatchNorm1d(channels) for _ in range(norms)), nn.Linear(outputs, 2))
    penalty = Lipschitz(input_shape=shape, target=1e-3)
    (found,) = torch.autograd.grad(penalty(model), layer.weight)
    (full,) = torch.autograd.grad(penalty(model.eval()), layer.weight)
    directions = nn.functional.normalize(layer.weight.detach())
    torch.testing.assert_close(found, full - directions * (full * directions).sum(1, keepdim=True))


def residual_cnn(width, norm):
    block = nn.Sequential(conv(width, width), norm(width), nn.ReLU(), conv(width, width), norm(width))
    skip = Function(lambda x, block: (x + block(x)).relu(), block)
    return nn.Sequential(
        conv(1, width), norm(width), nn.ReLU(), skip, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16 * width, 10)
    )


@pytest.mark.parametrize(
    ("make", "shape", "steps"),
    [
        (lambda: digits_mlp("cpu"), (64,), 300),
        (lambda: residual_cnn(20, nn.Identity), (1, 8, 8), 300),
        (lambda: residual_cnn(8, nn.BatchNorm2d), (1, 8, 8), 500),  # the running variance lags
    ],
    ids=["mlp", "residual", "batch-norm"],
)
@pytest.mark.slow
def test_training_ends_near_the_target(make, shape, steps, device):
    model = make().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    torchreg.attach(Lipschitz(1.0, input_shape=shape, target=4.0), model, optimizer)
    assert fit_digits(model, optimizer, steps, shape) > 0.85
    assert torchreg.lipschitz_bound(model, shape) == pytest.approx(4.0, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Lipschitz(input_shape=(2, 4, 4), target=1e-3),
        lambda: torchreg.SpectralNorm(input_shape=(2, 4, 4)),
        lambda: lambda model: torchreg.summary(model, (2, 4, 4)).records[0]["sigma"],
    ],
    ids=["Lipschitz", "SpectralNorm", "summary"],
)
def test_a_first_call_in_inference_mode_is_right_and_spoils_nothing(make, dtype, device):
    pick = Function(lambda x: x[:, torch.arange(3, device=x.device) // 2])
    model = nn.Sequential(
        conv(2, 3), nn.BatchNorm2d(3), nn.AvgPool2d(2), pick, nn.Flatten(), nn.Linear(12, 3)
    )
    model, measure = model.to(device, dtype), make()
    with torch.inference_mode():
        first = measure(model)
    expected = make()(model)
    assert expected > 0
    torch.testing.assert_close([first, measure(model)], [expected, expected], rtol=1e-4, atol=0)
