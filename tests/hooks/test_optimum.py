"""Training ends at the known minimiser, with its exact zeros."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import ElasticNet, Lasso, MultiTaskLasso
from torch import nn, optim

import torchreg
from tests.support import (
    assert_values,
    descend_on_diabetes,
    diabetes,
    digits_mlp,
    fit_digits,
    mlp,
    parameter,
    until_settled,
)
from torchreg import L1, L2, GroupLasso, attach

RULED = {
    "SGD": partial(optim.SGD, lr=0.1),
    "momentum": partial(optim.SGD, lr=0.05, momentum=0.9),
    "dampened": partial(optim.SGD, lr=0.05, momentum=0.9, dampening=0.5),
    "unused dampening": partial(optim.SGD, lr=0.1, dampening=0.5),
    "Nesterov": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    "Adam": partial(optim.Adam, lr=0.02),
    "fused Adam": partial(optim.Adam, lr=0.02, fused=True),
    "Adam, large eps": partial(optim.Adam, lr=0.05, eps=0.5),
    "AMSGrad": partial(optim.Adam, lr=0.05, amsgrad=True),
    "AdamW": partial(optim.AdamW, lr=0.02, weight_decay=0),
    "NAdam": partial(optim.NAdam, lr=0.02),
    "RAdam": partial(optim.RAdam, lr=0.05),
    "Adamax": partial(optim.Adamax, lr=0.05),
    "RMSprop": partial(optim.RMSprop, lr=0.02),
    "RMSprop, momentum": partial(optim.RMSprop, lr=0.002, momentum=0.95),
    "Adagrad": partial(optim.Adagrad, lr=1.0, lr_decay=1e-3),
    "a subclass": partial(type("Mine", (optim.Adam,), {}), lr=0.02),
}
main_optimizers = pytest.mark.parametrize("name", ["SGD", "momentum", "Adam"])


def approach(target, penalty, make, device, steps=1500, dtype=torch.float64):
    target = torch.tensor(target, dtype=dtype, device=device)
    weight = nn.Parameter(torch.ones_like(target))
    attach(penalty, weight, optimizer := make([weight]), mode="proximal")
    for _ in until_settled(weight, steps):
        weight.grad = weight.detach() - target
        optimizer.step()
    return weight


def assert_solution(weight, expected, tolerance=1e-6):
    assert_values(weight, expected, tolerance)
    assert np.array_equal(weight.detach().cpu() == 0, np.asarray(expected) == 0)


@pytest.mark.parametrize("make", RULED.values(), ids=RULED)
def test_every_optimizer_reaches_the_lasso_optimum(make, device):
    assert_solution(approach([3, 0.5, -2], L1(1), make, device), [2, 0, -1])


@main_optimizers
def test_bfloat16_reaches_it_too(name, device):
    assert_solution(approach([3, 0.5, -2], L1(1), RULED[name], device, 600, torch.bfloat16), [2, 0, -1], 0.15)


@main_optimizers
def test_other_proximal_terms_and_sums(name, device):
    solve = partial(approach, [5, 2, 0.5], make=RULED[name], device=device)
    assert_solution(solve(L1(1) + L2(0.5)), [2, 0.5, 0])
    assert_solution(solve(L2(0.5), steps=3000), [2.5, 1, 0.25], 1e-5)
    assert_solution(
        solve(torchreg.L2SP(0.5, reference={"0": torch.tensor([1.0, 0, -4.5])})), [3, 1, -2], 1e-5
    )
    assert_solution(solve(torchreg.MCP(1, threshold=3)), [5, 1.5, 0], 1e-5)


def test_nuclear_lowers_the_rank(device):
    found = approach([[2, 1.5], [1.5, 2]], torchreg.Nuclear(1), RULED["momentum"], device, 500)
    assert_values(found, 1.25)


@main_optimizers
@pytest.mark.parametrize("ratio", [1.0, 0.7])
def test_diabetes_matches_scikit_learn(name, ratio, device):
    expected = ElasticNet(0.05, l1_ratio=ratio, tol=1e-14, max_iter=10**5).fit(*diabetes()).coef_
    l1, l2 = 0.05 * ratio, 0.05 * (1 - ratio) / 2
    penalty = torchreg.ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2)) if l2 else L1(l1)
    weight = parameter(np.zeros(10), device)
    attach(penalty, weight, optimizer := RULED[name]([weight]), mode="proximal")
    descend_on_diabetes(weight, optimizer, 3000)
    assert_solution(weight, expected)
    assert (expected == 0).any()


def ridge(strength):
    x, y = diabetes()
    return np.linalg.solve(x.T @ x / len(x) + 2 * strength * np.eye(10), x.T @ y / len(x))


@main_optimizers
def test_l2_matches_the_closed_form(name, device):
    weight = parameter(np.zeros(10), device)
    attach(L2(0.1), weight, optimizer := RULED[name]([weight]))
    descend_on_diabetes(weight, optimizer, 700)
    assert_values(weight, ridge(0.1))


@pytest.mark.parametrize("penalty", [L1, L2])
def test_a_constraint_at_the_solutions_norm_gives_that_solution(penalty, device):
    expected = ridge(0.1) if penalty is L2 else Lasso(0.05, tol=1e-14).fit(*diabetes()).coef_
    weight = parameter(np.zeros(10), device)
    bound = penalty()(torch.tensor(expected)).item()
    torchreg.constrain(penalty(), weight, optimizer := optim.SGD([weight], 0.2), bound=bound)
    descend_on_diabetes(weight, optimizer, 1000)
    assert_solution(weight, expected)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_input_groups_match_multi_task_lasso(name, device):
    x, y = diabetes()
    targets = np.stack([y, x[:, 2] - y / 2, np.sin(3 * y)], axis=1)
    expected = MultiTaskLasso(0.1, tol=1e-14, max_iter=10**5).fit(x, targets).coef_
    layer = nn.Linear(10, 3, bias=False).to(device, torch.float64)
    attach(
        GroupLasso(0.1 / 3**0.5, by="input"),
        layer,
        optimizer := RULED[name](layer.parameters()),
        mode="proximal",
    )
    descend_on_diabetes(layer.weight, optimizer, 2500, targets)
    assert_solution(layer.weight, expected)


def test_input_groups_remove_noise_features(device):
    model, x = mlp(10, 16, 1, device=device), torch.randn(400, 10, dtype=torch.float64).to(device)
    y = x[:, :1].tanh() + x[:, 1:2] * x[:, 2:3] / 2
    penalty = GroupLasso(3e-3, by="input", include="0.*") + L2(1e-3, exclude="0.*")
    optimizer = optim.Adam(model.parameters(), 0.01)
    attach(penalty, model, optimizer, mode="proximal", schedule=torchreg.schedules.Linear(0, 1, steps=300))
    for _ in range(1000):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    assert model[0].weight.any(dim=0).tolist() == [True] * 3 + [False] * 7


def test_group_prox_at_zero(device):
    weight = parameter([[0, 0], [3, 4]], device)
    attach(GroupLasso(0.5**0.5), weight, optimizer := optim.SGD([weight], 1), mode="proximal")
    optimizer.step()
    assert_solution(weight, [[0, 0], [2.4, 3.2]])


@pytest.mark.parametrize("penalty", [L1(1e-4), L2(1e-4), GroupLasso(1e-4), torchreg.ElasticNet(1e-4)])
@pytest.mark.parametrize("eps", [1e-8, 1e-30])
def test_a_weight_with_no_gradient_yet_is_not_wiped(penalty, eps, device):
    weight = parameter([[1.0, -1.0]], device, torch.float32)
    attach(penalty, weight, optimizer := optim.Adam([weight], 1e-3, eps=eps), mode="proximal")
    optimizer.step()
    assert_values(weight, [[0.99, -0.99]])


def test_weights_that_joined_later_get_their_own_bias_correction(device):
    early, late = parameter([5.0], device), parameter([5.0], device).requires_grad_(False)
    attach(L1(0.5), [early, late], optimizer := optim.Adam([early, late], 0.1, fused=True), mode="proximal")
    for step in range(4):
        late.requires_grad_(step >= 2)
        for weight in (early, late):
            weight.grad = torch.ones_like(weight) if weight.requires_grad else None
        optimizer.step()
    assert_values(torch.cat([early, late]), [5 - 4 * 0.15, 5 - 2 * 0.15])


@pytest.mark.parametrize(
    ("penalty", "make", "message"),
    [
        (L1(), optim.LBFGS, "LBFGS.*precondition=False"),
        (L1(), optim.Adadelta, "Adadelta.*precondition=False"),
        (L1(), partial(optim.RMSprop, centered=True), "centered=True.*precondition=False"),
        (torchreg.Nuclear(), optim.Adam, "step size per weight.*Nuclear"),
        (torchreg.SpectralNorm(), optim.SGD, "SpectralNorm has none"),
        (L1() + GroupLasso(), optim.SGD, "both non-smooth on '0.weight'"),
    ],
)
def test_refusals(penalty, make, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        attach(penalty, model, make(model.parameters()), mode="proximal")


def test_two_proximal_steps_need_different_weights():
    model = mlp()
    optimizer = optim.SGD(model.parameters())
    attach(L1(include="0.*") + GroupLasso(include="2.*"), model, optimizer, mode="proximal")
    attach(L1(include="4.*"), model, optimizer, mode="proximal")
    with pytest.raises(ValueError, match="already takes a proximal step"):
        attach(GroupLasso(), model, optimizer, mode="proximal")


def test_a_collapse_warns_once_and_names_the_layer(device):
    model = digits_mlp(device)
    attach(L1(1.0), model, optimizer := optim.Adam(model.parameters(), 3e-3), mode="proximal")
    with pytest.warns(UserWarning, match=r"zeroed all of '\d.weight'.*warm it up") as caught:
        fit_digits(model, optimizer, 45)
    assert len(caught) == 1


def test_clipping_strengthens_a_proximal_penalty_into_a_warned_collapse(device):
    weight = parameter([2.0], device)
    attach(L1(1), weight, optimizer := optim.SGD([weight], 0.1), mode="proximal")
    with pytest.warns(UserWarning, match="clipping"):
        for _ in range(70):
            weight.grad = (weight.detach() - 3).clamp(-0.5, 0.5)
            optimizer.step()


def test_a_layer_that_starts_at_zero_is_no_collapse():
    weight = parameter([0.0])
    with (
        warnings.catch_warnings(action="error"),
        attach(L1(), weight, optimizer := optim.SGD([weight]), mode="proximal"),
    ):
        optimizer.step()
    assert weight == 0
