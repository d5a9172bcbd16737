import pytest
import torch
from torch import nn, optim

import torchreg
from tests.support import digits_mlp, fit_digits, matrices, mlp, sigma, train, written_out
from torchreg import L1, L2, GroupLasso, SpectralNorm, constrain


@pytest.mark.parametrize("penalty", [L1(0.5), L2(0.5), GroupLasso(0.5, by="input")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_holds_from_the_moment_it_is_attached(penalty, dtype, device):
    model = mlp(device=device, dtype=dtype)
    constrain(penalty, model, optimizer := optim.Adam(model.parameters(), 0.1), bound=1.5)
    for step in range(5):
        assert 1.48 < penalty(model) <= 1.5 * (1 + 1e-6)
        train(model, optimizer, [step])


def test_a_tiny_l1_ball_around_large_weights_is_still_met(device):
    weight = nn.Parameter(100 + torch.rand(200_000, device=device))
    constrain(L1(), weight, optim.SGD([weight]), bound=0.01)
    assert 0.009 < weight.double().abs().sum() <= 0.01 * (1 + 1e-6)


def test_max_norm_is_per_filter_of_a_transposed_convolution(device):
    layer = nn.ConvTranspose1d(3, 5, 2).to(device)
    layer.weight.data *= 100
    constrain(L2(), layer, optim.SGD(layer.parameters()), bound=4, per="unit")
    assert layer.weight.square().sum((0, 2)).tolist() == pytest.approx([4] * 5)


def test_spectral_norms_hold_after_every_step(device):
    model, worst = digits_mlp(device), []
    model[0], model[2], model[4] = (
        nn.Linear(*sizes).to(device) for sizes in [(64, 200), (200, 200), (200, 10)]
    )
    constrain(
        SpectralNorm(squared=False),
        model,
        optimizer := optim.Adam(model.parameters(), 0.01),
        bound=1.2,
        per="layer",
    )
    fit_digits(model, optimizer, 150, after_step=lambda: worst.append(max(map(sigma, matrices(model)))))
    assert 1.19 < min(worst[20:]) <= max(worst) <= 1.2 * 1.01


def test_a_convolutions_operator_norm_holds(device):
    model = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), nn.Flatten(), nn.Linear(150, 3)).to(device)
    optimizer = optim.Adam(model.parameters(), 0.05)
    constrain(SpectralNorm(input_shape=(6, 5, 5)), model, optimizer, bound=0.25, per="layer")
    for step in range(20):
        train(model, optimizer, [step], shape=(6, 5, 5))
        assert sigma(written_out(model[0], (6, 5, 5), model[0].weight)) <= 0.5 * 1.01


def test_a_users_projection_is_applied_per_layer():
    class Box(torchreg.WeightPenalty):
        def value(self, weight):
            return weight.abs().max()

        def project(self, weight, bound):
            return weight.clamp(-bound, bound)

    model = mlp()
    constrain(Box(), model, optim.SGD(model.parameters()), bound=0.125, per="layer")
    assert Box()(model) == 3 * 0.125


@pytest.mark.parametrize(
    ("penalty", "per"),
    [
        (SpectralNorm(), "model"),
        (SpectralNorm(), "unit"),
        (torchreg.ElasticNet(), "layer"),
        (L1() + L2(), "model"),
    ],
)
def test_no_projection_points_to_budget(penalty, per):
    model = mlp()
    with pytest.raises(ValueError, match=r"no projection.*Budget"):
        constrain(penalty, model, optim.SGD(model.parameters()), bound=1, per=per)


@pytest.mark.parametrize("penalty", [torchreg.SpectralNorm, torchreg.L1, torchreg.L2, torchreg.GroupLasso])
@pytest.mark.parametrize("equal", [False, True])
def test_constraining_again_changes_no_bit(penalty, equal):
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 24, 3), torch.nn.Linear(40, 40))
    options, optimizer = (
        {"bound": 0.3, "per": "layer", "equal": equal},
        torch.optim.SGD(model.parameters(), 0.01),
    )
    with torchreg.constrain(penalty(), model, optimizer, **options):
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    before = [weight.detach().clone() for weight in model.parameters()]
    torchreg.constrain(penalty(), model, optimizer, **options)
    assert all(map(torch.equal, model.parameters(), before))
