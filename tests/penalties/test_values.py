"""Values and gradients against numbers worked by hand."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import distributions, nn
from torch.testing import assert_close

import torchreg
from tests.support import assert_values, descend_on_diabetes, diabetes, mlp, parameter
from torchreg import L1, L2, L2SP, MCP, ElasticNet, GroupLasso, Nuclear, Orthogonal, Prior, Sum


@pytest.mark.parametrize(
    ("penalty", "weight", "value", "gradient"),
    [
        (L2(0.1), [3, 4], 2.5, [0.6, 0.8]),
        (L1(0.1), [3, 4], 0.7, [0.1, 0.1]),
        (L1(0.5), [1, -2], 1.5, [0.5, -0.5]),
        (ElasticNet(2, l1_ratio=0.25), [0, -2], 7, [0, -6.5]),
        (GroupLasso(0.5**0.5), [[0, 0], [3, 4]], 5, [[0, 0], [0.6, 0.8]]),
        (MCP(1, threshold=2), [0, -1, 5], 1.75, [0, -0.5, 0]),
        (Nuclear(), [[3, 0], [0, -1]], 4, [[1, 0], [0, -1]]),
        (Orthogonal(), [[2], [0]], 9, [[24], [0]]),
    ],
)
def test_value_and_gradient(penalty, weight, value, gradient, device):
    weight = parameter(weight, device)
    found = penalty(weight)
    found.backward()
    assert_values(found, value)
    assert_values(weight.grad, gradient)


def test_complex_weights(device):
    weight = parameter([3 + 4j, 0], device, torch.complex128)
    assert (L1() + L2())(weight) == 30
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with torchreg.attach(L1(10), weight, optimizer, mode="proximal"):
        optimizer.step()
    with torchreg.attach(ElasticNet(2), weight, optimizer):
        optimizer.step()
    assert_values(torch.view_as_real(weight), [[3.1 * 0.6, 3.1 * 0.8], [0, 0]])
    with pytest.raises(ValueError, match="complex"):
        torchreg.attach(L1(), weight, torch.optim.Adam([weight]), mode="proximal")


def test_only_sums_and_multiples_are_operators():
    first, second = L1(), L2()
    assert list((first + second + first).penalties) == [first, second, first]
    for operation in (lambda: first * second, lambda: first - second, lambda: first + 1, lambda: Sum([L1])):
        with pytest.raises(TypeError):
            operation()
    with pytest.raises(ValueError, match="non-negative"):
        _ = -1 * first


@pytest.mark.parametrize(
    ("layer", "outputs", "inputs"),
    [
        (nn.Conv2d(4, 6, 2, groups=2, bias=False), 6, 4),
        (nn.ConvTranspose2d(4, 6, 2, bias=False), 6, 4),
        (nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), 6, 4),
    ],
)
def test_groups_are_the_layers_own_channels(layer, outputs, inputs):
    """Autograd says which weights an output channel depends on, and which ones an input channel meets."""

    def members(x, channel):
        return torch.autograd.grad(layer(x)[:, channel].sum(), layer.weight)[0] != 0

    channels = torch.eye(inputs)[:, None, :, None, None].expand(-1, 1, -1, 3, 3)
    masks = {
        "output": [members(torch.ones(1, inputs, 3, 3), channel) for channel in range(outputs)],
        "input": [members(x, slice(None)) for x in channels],
    }
    for by, groups in masks.items():
        weight = layer.weight.detach().clone()
        assert_close(
            GroupLasso(by=by)(layer), sum(mask.sum().sqrt() * weight[mask].norm() for mask in groups)
        )
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        with torchreg.attach(GroupLasso(by=by), layer, optimizer, mode="proximal"):
            optimizer.step()
        for mask in groups:
            assert_close(
                layer.weight[mask], weight[mask] * (1 - 0.01 * mask.sum().sqrt() / weight[mask].norm())
            )


def test_l2sp_copies_its_reference_and_names_a_replaced_head(device):
    model = mlp()
    penalty = L2SP(reference=nn.DataParallel(model).state_dict())
    model.to(device)[0].weight.data += 1
    assert penalty(model).item() == pytest.approx(120)
    model[4] = nn.Linear(18, 7)
    with pytest.raises(ValueError, match=r"'4.weight' has shape \(7, 18\).*exclude='4.weight'"):
        torchreg.attach(penalty, model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="not in L2SP's reference"):
        L2SP(reference={})(model)


def test_priors_give_the_gradients_of_from_prior(device):
    model = mlp(device=device)
    for distribution, penalty in [
        (distributions.Normal(0.0, 0.5), L2.from_prior(std=0.5, dataset_size=100)),
        (distributions.Laplace(0.0, 0.25), L1.from_prior(scale=0.25, dataset_size=100)),
    ]:
        values = Prior(1 / 100, distribution=distribution)(model), penalty(model)
        assert_close(*(torch.autograd.grad(value, model[0].weight) for value in values))


def test_a_gaussian_prior_reaches_the_posterior_mode(device):
    x, y = diabetes()
    weight = parameter(np.zeros(10), device)
    prior = Prior(1 / len(x), distribution=distributions.Normal(0.0, 0.125))
    torchreg.attach(prior, weight, optimizer := torch.optim.SGD([weight], 0.3))
    descend_on_diabetes(weight, optimizer, 600)
    assert_values(weight, Ridge(1 / 0.125**2).fit(x, y).coef_)


def test_nested_priors_follow_the_weights(device):
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(torch.tensor([0.5, 0.5])),
        distributions.Normal(torch.zeros(2), torch.tensor([0.1, 1])),
    )
    weight = torch.rand(3, 3)
    for distribution in (mixture, distributions.LogNormal(0.0, 1.0)):
        found = Prior(distribution=distribution)(weight.to(device, torch.float64))
        assert found.item() == pytest.approx(-distribution.log_prob(weight).sum().item())


def test_a_prior_names_a_weight_that_it_does_not_fit():
    with pytest.raises(ValueError, match=r"'0.weight' has values outside the support of Exponential"):
        Prior(distribution=distributions.Exponential(1.0))(mlp())
    with pytest.raises(ValueError, match="does not fit"):
        Prior(distribution=distributions.Normal(torch.zeros(5, 1, 1), 1.0))(mlp())


@pytest.mark.parametrize(
    "penalty", [Nuclear(), torchreg.SpectralNorm(), torchreg.Lipschitz(input_shape=(6,))]
)
def test_a_diverged_model_gives_nan_and_no_lapack_error(penalty, device):
    model = mlp(device=device)
    model[2].weight.data[0, 0] = model[4].weight.data[0, 0] = float("nan")
    assert penalty(model).isnan()
