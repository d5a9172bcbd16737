"""Coefficients against λ on the diabetes data, and why only a ball with corners gives zeros."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchreg
from torchreg.lightning import Regularize

from ..data.builtin import DIABETES_FEATURES, diabetes
from ..results.plots import panels
from .lab import Lab, Recipe, linear_model

# Each penalty with the largest λ of its path, and the λ of its two-dimensional picture.
_ARMS = {
    "l1": (torchreg.L1, 2.0, 0.7),
    "l2": (torchreg.L2, 50.0, 1.2),
    "elastic-net": (torchreg.ElasticNet, 4.0, 1.3),
}
_SMALLEST = 1e-3
_POINTS = 24
_STEPS_PER_POINT = 200
_PAIR = ["bmi", "s6"]


def _coefficients(model: nn.Linear) -> dict[str, float]:
    return {f"coefficient/{index}": value for index, value in enumerate(model.weight[0].tolist())}


def _solve(
    lab: Lab, label: str, penalty: torchreg.Penalty, x: Tensor, y: Tensor, strengths: list[float]
) -> list[list[float]]:
    """One run whose schedule walks down the strengths, so that each solution starts from the last."""
    steps = _STEPS_PER_POINT * len(strengths)
    sgd = partial(torch.optim.SGD, lr=0.3, momentum=0.87)
    recipe = Recipe((x, y[:, None]), F.mse_loss, sgd, steps, _coefficients, range(0, steps, _STEPS_PER_POINT))
    by_step = np.repeat(strengths, _STEPS_PER_POINT).tolist()
    callback = Regularize(penalty, mode="proximal", schedule=lambda step: by_step[min(step, steps - 1)])
    history = lab.fit(label, linear_model(x.shape[1], bias=False), recipe, callback)
    return np.transpose([values for key, values in history.items() if key != "step"]).tolist()


def run(lab: Lab) -> tuple[Figure, dict[str, Any]]:
    x, y = diabetes()
    pair = x[:, [DIABETES_FEATURES.index(name) for name in _PAIR]]
    figure, axes = panels(6, 3, (3.7, 3.1), sharey="row")
    figure.suptitle("Diabetes data: mean squared error + λΩ(w)")
    runs = []
    for (arm, (kind, largest, strength)), top, bottom in zip(_ARMS.items(), axes[:3], axes[3:], strict=True):
        strengths = np.geomspace(largest, _SMALLEST, _POINTS).tolist()
        path = _solve(lab, f"{arm}/path", kind(), x, y, strengths)
        (point,) = _solve(lab, f"{arm}/pair", kind(), pair, y, [strength])
        two = {"features": _PAIR, "strength": strength, "coefficients": point}
        runs.append({"arm": arm, "strengths": strengths, "coefficients": path, "pair": two})
        top.plot(strengths, path, label=DIABETES_FEATURES)
        top.set(xscale="log", xlabel="λ", title=kind.__name__)
        _draw_touch(bottom, kind(strength), pair, y, x.new_tensor(point))
    axes[0].set_ylabel("coefficient")
    axes[1].legend(frameon=False, ncols=2, fontsize=8, loc="lower right")
    axes[3].set_ylabel(_PAIR[1])
    return figure, {"features": DIABETES_FEATURES, "runs": runs}


def _draw_touch(axis: Any, penalty: torchreg.Penalty, x: Tensor, y: Tensor, solution: Tensor) -> None:
    """The loss contour and the ball that both pass through the solution."""

    def loss(weight: Tensor) -> Tensor:
        return (x @ weight - y).square().mean()

    grid = torch.meshgrid(torch.linspace(-0.5, 1, 151), torch.linspace(-0.5, 0.7, 151), indexing="ij")
    points = torch.stack(grid, dim=-1).to(x)
    losses, omegas = (torch.vmap(torch.vmap(function))(points) for function in (loss, penalty.omega))
    axis.contourf(*grid, omegas, [0, penalty.omega(solution)], colors="tab:blue", alpha=0.35)
    levels = losses.min() + (loss(solution) - losses.min()) * torch.tensor([0.1, 0.45, 1, 1.8])
    axis.contour(*grid, losses, levels, colors=["silver", "silver", "tab:red", "silver"], linewidths=1)
    for line in (axis.axhline, axis.axvline):
        line(0, color="grey", linewidth=0.5)
    axis.plot(*solution, "ko", markersize=5)
    axis.set(xlabel=_PAIR[0], title=f"λ = {penalty.strength:g}: w = ({solution[0]:.2f}, {solution[1]:.2f})")
    axis.set_aspect("equal")
