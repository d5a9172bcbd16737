"""Bounds on the Lipschitz constant during training, and the robustness that a small one buys."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import torchreg

from ..data.splits import Problem, Splits
from ..results.plots import band, panels
from ..training.arms import Arm
from ..training.models import build_model
from .attack import certified_accuracy, survives
from .lab import Lab, Recipe, noisy_digits

_ARMS = ("none", "l2", "spectral", "lipschitz")
_TARGET = 3.0  # lower than the comparison's, which is chosen for loss and not for robustness
_STEPS = 500
_MEASURED = (1, 30, 100, 200, 350)
_RADII = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_TEST_IMAGES = 500


def _one_run(lab: Lab, problem: Problem, arm: Arm, seed: int) -> dict[str, Any]:
    x, y = problem.test[torch.arange(_TEST_IMAGES)]

    def bounds(model: nn.Module) -> dict[str, float]:
        return {
            "lipschitz/upper": torchreg.lipschitz_bound(model, problem.input_shape),
            "lipschitz/lower": torchreg.lipschitz_lower_bound(model, x[:128]),
        }

    model, adam = build_model(problem, seed), partial(torch.optim.Adam, lr=problem.settings.lr)
    recipe = Recipe(Splits(problem, seed), F.cross_entropy, adam, _STEPS, bounds, _MEASURED)
    history = lab.fit(f"{arm.name}/seed-{seed}", model, recipe, arm.callback(model, prefix="model."))
    return {
        "arm": arm.name,
        "seed": seed,
        "history": history,
        "layer_norms": [layer["sigma"] for layer in torchreg.summary(model)],
        "accuracy": [survives(model, x, y, radius).double().mean().item() for radius in _RADII],
        "certified_accuracy": certified_accuracy(model, x, y, _RADII),
    }


def run(lab: Lab) -> tuple[Figure, dict[str, Any]]:
    problem = noisy_digits()
    arms = [Arm.parse(name, problem.settings.arms[name], problem.input_shape) for name in _ARMS]
    arms = [arm.tuned(_TARGET) if arm.knob == "target" else arm for arm in arms]
    runs = [_one_run(lab, problem, arm, seed) for arm in arms for seed in problem.settings.seeds]
    return _draw(runs), {"arms": {arm.name: arm.spec for arm in arms}, "radii": _RADII, "runs": runs}


def _draw(runs: list[dict[str, Any]]) -> Figure:
    figure, (bounds, attacked, certified) = panels(3, 3, (3.8, 3.2))
    figure.suptitle("The digits MLP with noisy labels, over three seeds")
    for index, arm in enumerate(_ARMS):
        own, colour = [run for run in runs if run["arm"] == arm], f"C{index}"
        for side, style in (("upper", "-"), ("lower", "--")):
            values = np.mean([run["history"][f"lipschitz/{side}"] for run in own], axis=0)
            bounds.plot(own[0]["history"]["step"], values, style, color=colour)
        for axis, key in ((attacked, "accuracy"), (certified, "certified_accuracy")):
            band(axis, _RADII, 100 * np.array([run[key] for run in own]), colour, arm)
            axis.set(xlabel="ℓ2 norm of the change to an image", ylabel="test accuracy %", ylim=(0, 100))
    bounds.set(xlabel="step", ylabel="Lipschitz constant", yscale="log")
    bounds.set_title("upper (solid) and lower bound")
    attacked.set_title("under the worst change found")
    certified.set_title("guaranteed by certified_radius")
    certified.legend(frameon=False)
    return figure
