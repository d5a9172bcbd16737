import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.support import matrices, mlp, sigma, written_out
from torchreg import lipschitz_bound, lipschitz_lower_bound, register_lipschitz_rule


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def batch_norm(channels, kind=nn.BatchNorm2d):
    layer = kind(channels)
    layer.weight.data.normal_()
    layer.running_var.uniform_(0.1, 2)
    return layer


def conv(inputs=2, outputs=2):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def dense():
    return nn.Linear(4, 4)


BLOCKS = [
    conv,
    dense,
    lambda: batch_norm(2),
    lambda: nn.ConvTranspose2d(2, 2, 3, padding=1, groups=2),
    lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
    nn.GELU,
    nn.SiLU,
    nn.Sigmoid,
    nn.Dropout,
    lambda: nn.LeakyReLU(-1.5),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    lambda: nn.Sequential(dense(), nn.Tanh(), dense(), nn.ReLU(inplace=True), dense()),
    lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(32, 32), batch_norm(32, nn.BatchNorm1d), nn.Unflatten(1, (2, 4, 4))
    ),
    lambda: Function(lambda x: F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear")),
    lambda: Function(lambda x: x - 2 * x.mean((2, 3), keepdim=True)),
    lambda: Function(lambda x, layer: layer(x.transpose(2, 3)).mul_(-3), dense()),
]
JOINS = [
    nn.Sequential,
    lambda a, b: Function(lambda x, a, b: a(x) + b(x), a, b),
    lambda a, b: Function(lambda x, a, b: torch.maximum(a(x), x).sub(b(x), alpha=2), a, b),
    lambda a, b: Function(lambda x, a, b, mix: mix(torch.cat([a(x), b(x)], 1)), a, b, conv(4)),
]
blueprints = st.recursive(
    st.sampled_from(BLOCKS), lambda part: st.tuples(st.sampled_from(JOINS), part, part), max_leaves=6
)


def build(blueprint):
    return blueprint[0](*map(build, blueprint[1:])) if isinstance(blueprint, tuple) else blueprint()


def steepest_pair(model, shape, like):
    points = torch.randn(2, 16, *shape).to(like).requires_grad_()
    optimizer, best = torch.optim.Adam([points], 0.1, maximize=True), 0
    for _ in range(60):
        a, b = points
        slopes = (model(a.clone()) - model(b.clone())).flatten(1).norm(dim=1) / (a - b).flatten(1).norm(dim=1)
        best = max(best, slopes.max().item())
        (points.grad,) = torch.autograd.grad(slopes.sum(), points)
        optimizer.step()
    return best, points.detach().flatten(0, 1)


@given(parts=st.lists(blueprints, min_size=1, max_size=3), seed=st.integers(0, 999))
def test_no_pair_or_jacobian_exceeds_the_bound(device, parts, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(conv(), *map(build, parts)).to(device, torch.float64)
    bound = lipschitz_bound(model, (2, 4, 4))
    slope, points = steepest_pair(model.eval(), (2, 4, 4), model[0].weight)
    assert slope <= bound
    assert lipschitz_lower_bound(model, points) <= bound


ACTIVATIONS = [nn.ReLU(), nn.ReLU6(), nn.Tanh(), nn.Sigmoid(), nn.Hardsigmoid(), nn.Hardtanh(), nn.GELU()]
ACTIVATIONS += [
    nn.GELU("tanh"),
    nn.SiLU(),
    nn.Mish(),
    nn.Hardswish(),
    nn.ELU(2),
    nn.SELU(),
    nn.CELU(2),
    nn.Softplus(),
]
ACTIVATIONS += [
    nn.LeakyReLU(3),
    nn.PReLU(init=-2),
    nn.LogSigmoid(),
    nn.Softshrink(),
    nn.RReLU(),
    nn.Threshold(1, 1),
]
ACTIVATIONS += [
    Function(f) for f in (F.gelu, torch.sin, torch.abs, lambda x: x.clamp(0, 1), lambda x: 1 - x / 4)
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activations_bound_is_its_steepest_slope(activation):
    x = torch.linspace(-12, 12, 480_001, dtype=torch.float64)[:, None]
    steepest = (activation.double().eval()(x).diff(dim=0) / x.diff(dim=0)).abs().max().item()
    assert steepest - 1e-7 <= lipschitz_bound(activation, (1,)) <= steepest * 1.001


@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=1),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d(4),
        nn.Upsample(scale_factor=2),
        nn.ConstantPad2d(1, 7.0),
        nn.PixelUnshuffle(2),
        Function(lambda x: x.sum(-1)),
        Function(lambda x: x[:, [0, 0, 1]]),
        Function(lambda x: x + torch.zeros(3, 1, 1, 1).to(x)[0] + torch.zeros_like(x)),
        Function(lambda x: x[:, :1] * torch.tensor([1.0, -1, 1])[:, None, None]),
        Function(lambda x: torch.stack([x, 2 * x], 1)),
        Function(lambda x, layer: x @ layer.weight, nn.Linear(3, 6)),
        Function(lambda x, layer: layer.weight @ x, nn.Linear(6, 3)),
    ],
    ids=str,
)
def test_linear_operations_against_their_matrices(layer):
    truth = sigma(written_out(layer, (2, 6, 6), torch.ones(())))
    assert truth <= lipschitz_bound(layer, (2, 6, 6)) <= 1.05 * truth


@pytest.mark.parametrize(
    ("pool", "windows"),
    [
        (nn.MaxPool2d(2), 1),
        (nn.MaxPool2d(3, 2, 1), 4),
        (nn.MaxPool2d(2, 2, dilation=2), 4),
        (nn.AdaptiveMaxPool2d(3), 4),
    ],
)
def test_overlapping_max_pooling(pool, windows):
    spikes = torch.eye(64).reshape(64, 1, 8, 8)
    assert pool(spikes).flatten(1).sum(1).max() == windows
    assert lipschitz_bound(pool, (1, 8, 8)) == pytest.approx(windows**0.5)


@pytest.mark.parametrize(
    "layer", [conv(4, 4), nn.ConvTranspose2d(4, 4, 2, groups=2), nn.Conv2d(4, 4, 2, groups=2)]
)
@pytest.mark.parametrize("norm_first", [True, False])
def test_batch_norm_folds_into_its_neighbour(layer, norm_first):
    model = nn.Sequential(*[layer, batch_norm(4)][:: -1 if norm_first else 1]).double().train()
    bound = lipschitz_bound(model, (4, 4, 4))
    assert all(module.training for module in model.modules())
    assert bound == pytest.approx(sigma(written_out(model.eval(), (4, 4, 4), layer.weight)))


def test_dense_chains_get_the_tighter_closed_form(device):
    model = mlp(*[32] * 7, activation=nn.ReLU, device=device)
    m = torch.eye(32).to(model[0].weight)
    for weight in matrices(model):
        k = weight @ m.inverse() @ weight.T
        c = 2 / sigma(k)
        m = c * torch.eye(32).to(k) - c**2 * k / 4
    bound = lipschitz_bound(model, (32,))
    assert bound == pytest.approx(math.sqrt(sigma(k)))
    assert bound < 0.5 * math.prod(map(sigma, matrices(model)))


def test_no_overflow_and_an_exact_zero():
    model = mlp(*[1] * 41, activation=nn.ReLU, dtype=torch.float32)
    for index, weight in enumerate(matrices(model)):
        nn.init.constant_(weight, 2.0**100 if index < 20 else 2.0**-100)
    assert lipschitz_bound(model, (1,)) == pytest.approx(1)
    nn.init.zeros_(model[2].weight)
    assert lipschitz_bound(model, (1,)) == 0


@pytest.mark.parametrize(
    "rewrite",
    [
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        lambda m: prune.l1_unstructured(m, "weight", 0.5),
    ],
)
def test_computed_weights_and_forward_hooks_are_followed(rewrite):
    model = nn.Sequential(torch.compile(rewrite(dense()), backend="eager"))
    model[0]._orig_mod.register_forward_hook(lambda layer, inputs, output: 3 * output)
    bound = lipschitz_bound(model, (4,))
    assert bound == pytest.approx(
        sigma(written_out(model[0]._orig_mod.eval(), (4,), torch.ones(()))), rel=1e-5
    )


def overwrite_through_a_view(x):
    y = x + 1
    y[:, :2].mul_(5)
    return y


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Function(lambda x: x * x.sigmoid()), "mul.*product of two input-dependent"),
        (Function(lambda x: x / x.sum()), "div.*input-dependent"),
        (nn.Sequential(Function(torch.exp)), r"exp in '0' \(Function\)"),
        (Function(lambda x: F.dropout(x)), "stays random"),
        (Function(lambda x: x + torch.randn(4)), "stays random"),
        (Function(lambda x: x.long().float()), "continuously"),
        (Function(lambda x: x if x.sum() > 0 else -x), "branches on its input"),
        (Function(overwrite_through_a_view), "in place"),
        (Function(lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(4, 2)), "(?i)attention"),
        (nn.Linear(5, 1), "input_shape"),
    ],
)
def test_refusals_name_the_operation(model, message):
    with pytest.raises(ValueError, match=message):
        lipschitz_bound(model, (4,))


def test_a_users_rule_stands_in_for_code_that_cannot_be_traced():
    class Clipped(nn.Module):
        def forward(self, x):
            return (x if x.norm() <= 1 else x / x.norm()).repeat(1, 2)

    class Inherits(Clipped):
        pass

    class Changed(Clipped):
        def forward(self, x):
            return x.exp()

    register_lipschitz_rule(Clipped, lambda module, input_shape: math.sqrt(2))
    last = nn.Linear(16, 2)
    assert lipschitz_bound(nn.Sequential(Clipped(), Inherits(), last), (4,)) == pytest.approx(
        2 * sigma(last.weight)
    )
    assert lipschitz_bound(Clipped(), (4,)) == pytest.approx(math.sqrt(2))
    with pytest.raises(ValueError, match="exp"):
        lipschitz_bound(Changed(), (4,))


@pytest.mark.parametrize("outputs", [3, 200])
def test_the_lower_bound_of_a_linear_map_is_its_norm(outputs, device):
    layer = nn.Linear(5, outputs).to(device)
    with torch.no_grad():
        found = lipschitz_lower_bound(layer, torch.randn(40, 5, device=device))
    assert found == pytest.approx(sigma(layer.weight), rel=1e-3)
    assert layer.weight.grad is None


@pytest.mark.slow
def test_torchvision_models():
    model = torchvision.models.mobilenet_v2(width_mult=0.25)
    assert (
        0
        < lipschitz_lower_bound(model, torch.randn(1, 3, 48, 48))
        <= lipschitz_bound(model, (3, 48, 48))
        < math.inf
    )
    with pytest.raises(ValueError, match=r"(?i)attention"):
        lipschitz_bound(torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8), (3, 32, 32))


@pytest.mark.parametrize("rank", [0, 1, 300])
def test_a_large_dense_layer_is_proved_to_the_digit(rank, device, monkeypatch):
    monkeypatch.setattr("torchreg._core.linalg.bounds._LARGE", 256)
    layer = nn.Linear(700, 300).to(device)
    layer.weight.data = (torch.randn(300, rank) @ torch.randn(rank, 700)).to(device)
    truth = torch.linalg.matrix_norm(layer.weight.double(), 2).item()
    assert truth <= lipschitz_bound(layer, (700,)) <= truth * (1 + 1e-6)


def test_a_view_as_itself_and_two_threads_at_once():
    assert lipschitz_bound(Function(lambda x: x.view_as(x)), (3,)) == pytest.approx(1)
    models = [nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda model: lipschitz_bound(model, (4,)), models))
    assert together == [lipschitz_bound(model, (4,)) for model in models]
