"""Each prox and projection against a numerical solution that knows only the formula."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, minimize

import torchreg
from tests.support import assert_values, parameter, sigma
from torchreg import L1, L2, L2SP, MCP, ElasticNet, GroupLasso, Nuclear

seeds = st.integers(0, 10**6)


def problem(seed, per_weight):
    random = np.random.default_rng(seed)
    weight = random.normal(size=(3, 4)) * (random.random((3, 1)) > 0.2)
    return weight, 10 ** random.uniform(-2, 1, size=weight.shape if per_weight else ())


def prox_of(penalty, weight, step, device):
    step = torch.tensor(step, device=device) if np.ndim(step) else float(step)
    return penalty.prox(torch.tensor(weight, device=device), step)


@pytest.mark.parametrize(
    ("penalty", "formula"),
    [
        (L1(), abs),
        (L2(), np.square),
        (L2SP(reference={}), np.square),
        (ElasticNet(l1_ratio=0.3), lambda x: 0.3 * abs(x) + 0.7 * x**2),
        (MCP(threshold=0.8), lambda x: np.where(abs(x) <= 0.8, abs(x) - x**2 / 1.6, 0.4)),
    ],
)
@given(seed=seeds, per_weight=st.booleans())
def test_elementwise_prox_against_a_grid_search(penalty, formula, device, seed, per_weight):
    weight, step = problem(seed, per_weight)
    grid = np.linspace(0, 1, 20001)[:, None, None] * weight
    best = np.take_along_axis(grid, (formula(grid) + (grid - weight) ** 2 / (2 * step)).argmin(0)[None], 0)[0]
    assert_values(prox_of(penalty, weight, step, device), best, 2e-4)


@pytest.mark.parametrize("by", ["output", "input"])
@given(seed=seeds, per_weight=st.booleans())
def test_group_prox_against_a_general_minimiser(by, device, seed, per_weight):
    weight, step = problem(seed, per_weight)
    found = prox_of(GroupLasso(by=by), weight, step, device)
    arrays = weight, np.broadcast_to(step, weight.shape), found
    for w, eta, x in zip(*(array if by == "output" else array.T for array in arrays), strict=True):

        def objective(x, w=w, eta=eta):
            return len(w) ** 0.5 * np.linalg.norm(x) + ((x - w) ** 2 / (2 * eta)).sum()

        best = min(minimize(objective, w, method="BFGS", tol=1e-10).x, 0 * w, key=objective)
        assert objective(x.cpu().numpy()) <= objective(best) + 1e-10
        assert_values(x, best, 1e-3)


@given(seed=seeds)
def test_group_prox_is_stationary_over_twelve_decades_of_step(device, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(8, 30, generator=generator, dtype=torch.float64).to(device)
    step = (10 ** (12 * torch.rand(8, 30, generator=generator, dtype=torch.float64) - 6)).to(device)
    x = GroupLasso().prox(weight, step)
    assert_values(x + step * 30**0.5 * x / x.norm(dim=1, keepdim=True) - weight, 0, 1e-8)


@given(seed=seeds)
def test_nuclear_prox_against_alternating_ridge_regressions(device, seed):
    """‖X‖_* is the least (‖A‖² + ‖B‖²)/2 over A·B = X."""
    weight, step = problem(seed, False)
    b = np.random.default_rng(0).normal(size=(3, 4))
    for _ in range(1500):
        a = np.linalg.solve(b @ b.T + step * np.eye(3), b @ weight.T).T
        b = np.linalg.solve(a.T @ a + step * np.eye(3), a.T @ weight)
    assert_values(prox_of(Nuclear(), weight, step, device), a @ b, 2e-3)


def nearest_in_ball(vectors, bound):
    """For Σ √size·‖v‖ ≤ bound. The directions stay, so only the lengths are unknown."""
    lengths, costs = np.array([[np.linalg.norm(v), len(v) ** 0.5] for v in vectors]).T
    solved = minimize(
        lambda t: (((t - lengths) ** 2).sum(), 2 * (t - lengths)),
        0 * lengths,
        jac=True,
        bounds=[(0, None)] * len(lengths),
        constraints={"type": "ineq", "fun": lambda t: bound - costs @ t},
        tol=1e-14,
    )
    return np.concatenate(
        [v * t / max(n, 1e-300) for v, t, n in zip(vectors, solved.x, lengths, strict=True)]
    )


def nearest_in_sphere(rows, bound):
    flat = np.concatenate(rows)
    excess = lambda multiplier: ((flat / (1 + multiplier)) ** 2).sum() - bound  # noqa: E731
    return flat / (1 + (brentq(excess, 0, 1e9) if excess(0) > 0 else 0))


REFERENCES = {
    L1: lambda rows, bound: nearest_in_ball(list(np.concatenate(rows)[:, None]), bound),
    L2: nearest_in_sphere,
    GroupLasso: nearest_in_ball,
}


@pytest.mark.parametrize("penalty", REFERENCES)
@pytest.mark.parametrize("per", ["model", "layer", "unit"])
@given(seed=seeds, bound=st.floats(0.01, 30))
def test_constraints_are_euclidean_projections(penalty, per, device, seed, bound):
    arrays = [problem(seed, False)[0], problem(seed + 1, False)[0][:2, :3]]
    weights = [parameter(array, device) for array in arrays]
    if per == "layer":
        assert_values(
            penalty().project(weights[0], bound).flatten(), REFERENCES[penalty](list(arrays[0]), bound)
        )
    torchreg.constrain(penalty(2), weights, torch.optim.SGD(weights), bound=2 * bound, per=per)
    rows = [row for array in arrays for row in array]
    scopes = {"model": [rows], "layer": [rows[:3], rows[3:]], "unit": [[row] for row in rows]}[per]
    expected = np.concatenate([REFERENCES[penalty](scope, bound) for scope in scopes])
    assert_values(torch.cat([weight.flatten() for weight in weights]), expected)


def test_spectral_projection_rescales(device):
    weight = torch.randn(30, 40, device=device)
    projected = torchreg.SpectralNorm().project(weight, 4.0)
    torch.testing.assert_close(projected, weight * 2 / sigma(weight))
