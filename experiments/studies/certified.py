"""Certified accuracy of an unchanged network, beside one that is built for it."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torchreg
from torchreg.lightning import Regularize

from ..data.examples import Batch
from ..results.plots import band, panels
from .attack import certified_accuracy, survives
from .lab import Lab, Recipe

RADIUS = 0.5
_ARMS = ("none", "Lipschitz", "CertifiedLoss", "orthogonal MaxMin")
_SEEDS = (0, 1, 2)
_STEPS, _BATCH, _TRAIN = 700, 128, 1300
_RADII = (0.0, 0.125, 0.25, 0.375, RADIUS, 0.625, 0.75, 1.0)
_WIDTHS = (64, 128, 128, 10)
_TARGET = 4.0


def digits(seed: int) -> tuple[Batch, Batch]:
    """Scaled to [0, 1]."""
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16).float(), torch.tensor(labels)
    train, test = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed)).tensor_split([_TRAIN])
    return (x[train], y[train]), (x[test], y[test])


def dense(widths: tuple[int, ...], activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class _MaxMin(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return torch.cat([first.maximum(second), first.minimum(second)], 1)


def _orthogonal() -> nn.Sequential:
    """Its hidden layers cannot stretch anything, so only the last one's rows count."""
    model = dense(_WIDTHS, _MaxMin)
    for layer in model[:-1:2]:
        nn.utils.parametrizations.orthogonal(layer, orthogonal_map="cayley")
    return model


def _by_hand(model: nn.Sequential, x: Tensor, y: Tensor) -> Tensor:
    rows = model.get_parameter(f"{len(model) - 1}.weight")
    return F.cross_entropy(model(x) + RADIUS * torch.cdist(rows, rows)[y], y)


def _one_run(lab: Lab, arm: str, seed: int) -> dict[str, Any]:
    (x, y), test = digits(seed)
    torch.manual_seed(seed)
    batches = ((x[rows], y[rows]) for rows in torch.randint(len(x), (_STEPS, _BATCH)))
    model = _orthogonal() if arm == "orthogonal MaxMin" else dense(_WIDTHS)
    own: Any = {"CertifiedLoss": torchreg.CertifiedLoss(RADIUS), "orthogonal MaxMin": _by_hand}.get(arm)
    adam = partial(torch.optim.Adam, lr=1e-2, fused=True)
    recipe = Recipe(batches, own or F.cross_entropy, adam, _STEPS, cosine_decay=True, runs_model=bool(own))
    penalty = Regularize(torchreg.Lipschitz(input_shape=x.shape[1:], target=_TARGET))
    lab.fit(f"{arm}/seed-{seed}", model, recipe, penalty if arm == "Lipschitz" else None)
    for layer in model.eval():
        if nn.utils.parametrize.is_parametrized(layer):
            nn.utils.parametrize.remove_parametrizations(layer, "weight")
    return {
        "arm": arm,
        "seed": seed,
        "certified_accuracy": certified_accuracy(model, *test, _RADII),
        "accuracy": [survives(model, *test, radius).double().mean().item() for radius in _RADII],
    }


def run(lab: Lab) -> tuple[Figure, dict[str, Any]]:
    runs = [_one_run(lab, arm, seed) for arm in _ARMS for seed in _SEEDS]
    return _draw(runs), {"radii": _RADII, "runs": runs}


def _draw(runs: list[dict[str, Any]]) -> Figure:
    figure, axes = panels(len(_ARMS), len(_ARMS), (2.9, 3.0), sharey=True)
    figure.suptitle(f"Digits, {len(_SEEDS)} seeds. The true accuracy at a radius lies between the two lines.")
    for axis, arm in zip(axes, _ARMS, strict=True):
        own = [run for run in runs if run["arm"] == arm]
        band(axis, _RADII, 100 * np.array([run["accuracy"] for run in own]), "grey", "survives an attack")
        shares = 100 * np.array([run["certified_accuracy"] for run in own])
        band(axis, _RADII, shares, "C0", "certified")
        title = f"{arm}: {shares.mean(0)[_RADII.index(RADIUS)]:.0f}% at {RADIUS:g}"
        axis.set(title=title, xlabel="ℓ2 radius", ylim=(0, 100))
    axes[0].set_ylabel("test accuracy %")
    axes[0].legend(frameon=False)
    return figure
