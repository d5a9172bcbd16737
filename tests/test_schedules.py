import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso, Ridge

import torchreg
from tests.support import descend_on_diabetes, diabetes, digits_mlp, fit_digits, parameter
from torchreg import L1, L2, attach
from torchreg.schedules import Budget, Cosine, Linear, TargetSparsity


def test_ramps():
    assert [Linear(2, 4, steps=4)(step) for step in (0, 1, 4, 99)] == [2, 2.5, 4, 4]
    assert [Cosine(0, 1, steps=6)(step) for step in (0, 2, 3, 99)] == pytest.approx([0, 0.25, 0.5, 1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: Linear(0, 1, steps=0),
        lambda: Cosine(-1, 1, steps=5),
        lambda: Budget(float("nan")),
        lambda: Budget(0),
        lambda: TargetSparsity(90),
        lambda: TargetSparsity(1),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(ValueError, match="Pass a"):
        build()


@pytest.mark.parametrize("start", [0.01, 10])
@pytest.mark.parametrize("make", [lambda w: torch.optim.SGD(w, 0.1), lambda w: torch.optim.Adam(w, 0.01)])
@pytest.mark.parametrize(("penalty", "mode"), [(L2, "gradient"), (L1, "proximal")])
def test_budget_finds_the_lagrange_multiplier(penalty, mode, make, start):
    x, y = diabetes()
    solver = Ridge(2 * 0.05 * len(x)) if penalty is L2 else Lasso(0.05, tol=1e-12)
    omega = penalty()(torch.tensor(solver.fit(x, y).coef_)).item()
    weight = parameter(np.zeros(10))
    handle = attach(
        penalty(0.05 * start), weight, optimizer := make([weight]), mode=mode, schedule=Budget(omega)
    )
    descend_on_diabetes(weight, optimizer, 2500)
    assert handle.strength == pytest.approx(0.05, rel=0.05)


def test_a_slack_budget_switches_the_penalty_off(device):
    weight = parameter(np.zeros(10), device)
    handle = attach(L2(0.1), weight, optimizer := torch.optim.SGD([weight], 0.1), schedule=Budget(100))
    descend_on_diabetes(weight, optimizer, 1000)
    assert handle.strength < 1e-5


def test_budget_works_for_a_penalty_with_no_projection(device):
    model, penalty = digits_mlp(device), torchreg.SpectralNorm(1e-3)
    attach(penalty, model, optimizer := torch.optim.Adam(model.parameters(), 3e-3), schedule=Budget(10))
    fit_digits(model, optimizer, 500)
    assert penalty.omega(model).item() == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("strength", [1e-5, 1.0])
def test_target_sparsity_arrives_without_collapse(device, strength):
    model = digits_mlp(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    attach(L1(strength), model, optimizer, mode="proximal", schedule=TargetSparsity(0.9))
    assert fit_digits(model, optimizer, 500) > 0.9
    assert torchreg.sparsity(model) == pytest.approx(0.9, abs=0.02)


def test_controllers_refuse_what_they_cannot_steer():
    weight = parameter([1.0])
    optimizer = torch.optim.SGD([weight])
    with pytest.raises(ValueError, match='mode="proximal"'):
        attach(L1(), weight, optimizer, schedule=TargetSparsity(0.5))
    with pytest.raises(ValueError, match="exact zeros"):
        attach(L2(), weight, optimizer, mode="proximal", schedule=TargetSparsity(0.5))
    with pytest.raises(ValueError, match="positive guess"):
        attach(L1(0), weight, optimizer, schedule=Budget(1))
    with (
        attach(L1(), weight, optimizer, schedule=(budget := Budget(1))),
        pytest.raises(ValueError, match="its own"),
    ):
        attach(L2(), weight, optimizer, schedule=budget)
