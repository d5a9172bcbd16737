"""Each study's claim, against a closed form or scikit-learn. The longer studies run fewer seeds or λs."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression, Ridge

from tests.support import diabetes
from torchreg_experiments.cli import main
from torchreg_experiments.studies import (
    certified,
    compact,
    lab,
    lipschitz,
    logistic,
    path,
    polynomial,
    prior,
    residual_cnn,
)


def study(name):
    main(["study", name])
    folder = Path("runs", f"{name}-1")
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert any(folder.rglob("events.out.tfevents.*"))
    return json.loads((folder / "results.json").read_text())


def solution(arm, strength, x, y):
    """Of mean squared error + λΩ, by the conversions in docs/penalties.md."""
    exact = {"fit_intercept": False, "tol": 1e-12, "max_iter": 100_000}
    estimators = {
        "l1": Lasso(strength / 2, **exact),
        "l2": Ridge(len(x) * strength, **exact),
        "elastic-net": ElasticNet(strength * 1.5 / 2, l1_ratio=0.5 / 1.5, **exact),
    }
    return estimators[arm].fit(x, y).coef_


@pytest.mark.slow
def test_polynomial(monkeypatch):
    monkeypatch.setattr(polynomial, "_STRENGTHS", (1e-3, 1e-2))
    results = study("polynomial")
    x, grid = np.array(results["x"]), np.linspace(-1, 1, 201)
    for run in results["runs"]:
        ridge = Ridge(10 * run["strength"], solver="svd")
        ridge.fit(np.vander(x, run["degree"] + 1, increasing=True)[:, 1:], results["y"])
        exact = np.polynomial.Polynomial([ridge.intercept_, *ridge.coef_])
        assert_allclose(np.polynomial.Polynomial(run["coefficients"])(grid), exact(grid), atol=1e-4)
        assert run["largest_slope"] == pytest.approx(abs(exact.deriv()(grid)).max(), rel=1e-4)
    plain, regularized = (run for run in results["runs"] if run["degree"] == 9)
    assert plain["train_loss"] < 1e-10
    assert regularized["test_loss"] < plain["test_loss"] / 2


@pytest.mark.slow
def test_logistic(monkeypatch):
    monkeypatch.setattr(logistic, "_STEPS", 3500)
    monkeypatch.setattr(logistic, "_SHOWN", (3, 3500))
    results = study("logistic")
    plain, regularized = results["runs"]
    x = np.array(results["x"])[:, None]
    exact = LogisticRegression(C=1 / (2 * len(x) * regularized["strength"]), tol=1e-12).fit(x, results["y"])
    assert regularized["history"]["weight"][-1] == pytest.approx(exact.coef_.item(), rel=1e-5)
    # Late on, only the two nearest points pull, and the weight grows as ln(step) / margin.
    steps, weights = plain["history"]["step"], plain["history"]["weight"]
    growth = (weights[-1] - weights[-2]) / math.log(steps[-1] / steps[-2])
    assert growth == pytest.approx(1 / abs(x).min(), rel=0.05)


@pytest.mark.slow
def test_path(monkeypatch):
    monkeypatch.setattr(path, "_POINTS", 4)
    results, (x, y) = study("path"), diabetes()
    for run in results["runs"]:
        exact = np.array([solution(run["arm"], strength, x, y) for strength in run["strengths"]])
        assert_allclose(run["coefficients"], exact, atol=1e-4)
        assert np.array_equal(np.array(run["coefficients"]) == 0, exact == 0)
        pair = run["pair"]
        columns = [results["features"].index(name) for name in pair["features"]]
        assert_allclose(
            pair["coefficients"], solution(run["arm"], pair["strength"], x[:, columns], y), atol=1e-4
        )


@pytest.mark.slow
def test_prior(monkeypatch):
    monkeypatch.setattr(prior, "_LINEAR_STEPS", 600)
    gaussian, laplace = study("prior")["runs"]
    x, y = diabetes()
    # The posterior mode under a noise variance of ½.
    mode = np.linalg.solve(2 * x.T @ x + np.eye(10) / gaussian["linear"]["width"] ** 2, 2 * x.T @ y)
    lasso = solution("l1", 1 / (len(x) * laplace["linear"]["width"]), x, y)
    for view in ("penalty", "constraint", "prior"):
        assert_allclose(gaussian["linear"]["views"][view], mode, atol=1e-6)
        assert_allclose(laplace["linear"]["views"][view], lasso, atol=1e-3 if view == "prior" else 1e-6)
    assert gaussian["network"]["sparsity"] < 0.1 < 0.7 < laplace["network"]["sparsity"]


@pytest.mark.slow
def test_lipschitz(monkeypatch):
    monkeypatch.setattr(
        lab.config, "parse", lambda flags, parse=lab.config.parse: parse([*flags, "--seeds=[0]"])
    )
    monkeypatch.setattr(lipschitz, "_ARMS", ("none", "lipschitz"))
    monkeypatch.setattr(lipschitz, "_STEPS", 250)
    monkeypatch.setattr(lipschitz, "_MEASURED", (1, 100))
    monkeypatch.setattr(lipschitz, "_RADII", lipschitz._RADII[:3])
    runs = study("lipschitz")["runs"]
    for run in runs:
        lower, upper = (np.array(run["history"][f"lipschitz/{side}"]) for side in ("lower", "upper"))
        assert (lower <= upper).all()
        assert upper[-1] <= math.prod(run["layer_norms"]) * (1 + 1e-4)
        assert (np.array(run["certified_accuracy"]) <= run["accuracy"]).all()
    plain, bounded = (
        [run["accuracy"][2] for run in runs if run["arm"] == arm] for arm in ("none", "lipschitz")
    )
    assert min(bounded) > max(plain) + 0.3


def test_results_are_never_overwritten(capsys):
    with pytest.raises(SystemExit):
        main(["study", "path", "--out", "."])
    assert "never overwritten" in capsys.readouterr().err


def test_the_compact_studys_rivals_get_the_same_size():
    torch.manual_seed(0)
    data = torch.randn(140, 1, 28, 28), torch.randint(10, (140,))
    trial = compact.Trial(data, data, steps=2, seed=0)
    pruned, narrow = trial.pruned(0.5), residual_cnn.network(0.5)
    dense = residual_cnn.macs(residual_cnn.network())
    assert residual_cnn.macs(pruned) == residual_cnn.macs(narrow) == pytest.approx(dense / 4, rel=0.06)
    assert residual_cnn.share_for(residual_cnn.macs(narrow)) == 0.5
    ((model, row),) = trial.results(fractions=())
    (latency,) = residual_cnn.latencies([model])
    assert row["macs"] == dense and latency > 0
    runs = [row | {"method": method, "latency_ms": latency} for method in compact.METHODS]
    assert [len(axis.collections) for axis in compact.draw(runs).axes] == [4, 4]


@pytest.mark.slow
def test_certified(monkeypatch):
    for name, value in {"_SEEDS": (0,), "_STEPS": 60, "_RADII": (0.0, 0.5)}.items():
        monkeypatch.setattr(certified, name, value)
    runs = {run["arm"]: run for run in study("certified")["runs"]}
    assert all((np.array(run["certified_accuracy"]) <= run["accuracy"]).all() for run in runs.values())
    assert runs["CertifiedLoss"]["certified_accuracy"][1] > runs["none"]["certified_accuracy"][1] + 0.2
