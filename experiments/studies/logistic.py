"""Logistic regression on separable data, where the loss alone has no minimum."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import nn

import torchreg
from torchreg.lightning import Regularize

from ..results.plots import panels
from .lab import Lab, Recipe, linear_model

_STEPS = 5000
_SHOWN = (3, 50, 500, _STEPS)
_STRENGTH = 1e-3
_MARGIN = 0.1


def _parameters(model: nn.Linear) -> dict[str, float]:
    return {"weight": model.weight.item(), "bias": model.bias.item()}


def run(lab: Lab) -> tuple[Figure, dict[str, Any]]:
    side = torch.linspace(_MARGIN, 1, 6, dtype=torch.float64)
    x = torch.cat([-side.flip(0), side])[:, None]
    y = (x > 0).double()
    sgd = partial(torch.optim.SGD, lr=4.0, momentum=0.5)
    measured = {*_SHOWN, *np.geomspace(1, _STEPS, 60).round().astype(int).tolist()}
    recipe = Recipe((x, y), F.binary_cross_entropy_with_logits, sgd, _STEPS, _parameters, measured)
    runs = []
    for arm, strength in {"none": 0.0, "l2": _STRENGTH}.items():
        history = lab.fit(arm, linear_model(1, bias=True), recipe, Regularize(torchreg.L2(strength)))
        runs.append({"arm": arm, "strength": strength, "history": history})
    results = {"x": x.flatten().tolist(), "y": y.flatten().tolist(), "runs": runs}
    return _draw(results), results


def _draw(results: dict[str, Any]) -> Figure:
    figure, (*sigmoids, growth) = panels(3, 3, (3.6, 3.0))
    figure.suptitle("Logistic regression on separable points")
    grid = torch.linspace(-1, 1, 401)
    for axis, fit, shades in zip(sigmoids, results["runs"], ("Reds", "Greens"), strict=True):
        history, title = fit["history"], f"L2({fit['strength']:g})" if fit["strength"] else "no penalty"
        for step, colour in zip(_SHOWN, colormaps[shades](np.linspace(0.3, 0.9, len(_SHOWN))), strict=True):
            weight, bias = (history[key][history["step"].index(step)] for key in ("weight", "bias"))
            axis.plot(grid, torch.sigmoid(weight * grid + bias), color=colour, label=f"step {step:,}")
        axis.plot(results["x"], results["y"], "ko", markersize=4)
        axis.set(title=title, xlabel="x", ylabel="probability")
        axis.legend(frameon=False, fontsize=9, loc="center left")
        growth.plot(history["step"], history["weight"], color=colour, label=title)
    growth.set(xscale="log", xlabel="step", ylabel="weight", title="the weight during training")
    growth.legend(frameon=False)
    return figure
