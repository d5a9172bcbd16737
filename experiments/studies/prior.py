"""What a prior does to the weights, and that penalty, constraint and prior share one solution."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Distribution, Laplace, Normal

import torchreg
from torchreg.lightning import Constrain, Regularize

from ..data.builtin import DIABETES_FEATURES, diabetes
from ..data.splits import Problem, Splits
from ..results.plots import panels
from ..training.models import build_model
from .lab import Lab, Recipe, linear_model, noisy_digits

_PRIORS = {
    "gaussian": (Normal, lambda width, size: torchreg.L2.from_prior(std=width, dataset_size=size)),
    "laplace": (Laplace, lambda width, size: torchreg.L1.from_prior(scale=width, dataset_size=size)),
}
_NETWORK_WIDTHS = {"gaussian": 0.5, "laplace": 2.0}
_LINEAR_WIDTHS = {"gaussian": 0.05, "laplace": 0.02}
_LINEAR_STEPS = 1500
_EDGES = torch.linspace(-1.5, 1.5, 76)


def _network(lab: Lab, name: str, problem: Problem, penalty: torchreg.Penalty) -> dict[str, Any]:
    model, adam = build_model(problem, 0), partial(torch.optim.Adam, lr=problem.settings.lr)
    recipe = Recipe(Splits(problem, 0), F.cross_entropy, adam, 500)
    warm_up = torchreg.schedules.Linear(0, 1, steps=100)
    lab.fit(f"{name}/network", model, recipe, Regularize(penalty, mode="proximal", schedule=warm_up))
    weights = torch.cat([weight.tensor.detach().flatten() for weight in penalty.select(model)])
    counts = torch.histogram(weights, _EDGES).hist
    return {"strength": penalty.strength, "sparsity": torchreg.sparsity(model), "counts": counts.tolist()}


def _three_views(lab: Lab, name: str, penalty: torchreg.Penalty, prior: Distribution) -> dict[str, Any]:
    x, y = diabetes()
    # With a noise variance of ½, the mean squared error is the mean negative log-likelihood.
    recipe = Recipe((x, y[:, None]), F.mse_loss, partial(torch.optim.SGD, lr=0.1), _LINEAR_STEPS)

    def solved(view: str, callback: Regularize | Constrain, recipe: Recipe = recipe) -> Tensor:
        model: nn.Linear = linear_model(x.shape[1], bias=False)
        lab.fit(f"{name}/{view}", model, recipe, callback)
        return model.weight.detach()[0]

    views = {"penalty": solved("penalty", Regularize(penalty, mode="proximal"))}
    bound = penalty.omega(views["penalty"]).item()
    views["constraint"] = solved("constraint", Constrain(type(penalty)(), bound=bound))
    # A gradient jumps across Laplace's kink for ever, unless the learning rate falls.
    as_prior = Regularize(torchreg.Prior(1 / len(x), distribution=prior))
    views["prior"] = solved("prior", as_prior, replace(recipe, cosine_decay=True))
    return {"strength": penalty.strength, "bound": bound, "views": {k: v.tolist() for k, v in views.items()}}


def run(lab: Lab) -> tuple[Figure, dict[str, Any]]:
    runs, digits = [], noisy_digits()
    for name, (kind, penalty_for) in _PRIORS.items():
        wide, narrow = _NETWORK_WIDTHS[name], _LINEAR_WIDTHS[name]
        network = _network(lab, name, digits, penalty_for(wide, digits.train_size))
        linear = _three_views(lab, name, penalty_for(narrow, len(diabetes()[0])), kind(0.0, narrow))
        runs.append({"arm": name, "network": network | {"width": wide}, "linear": linear | {"width": narrow}})
    return _draw(runs), {"bin_edges": _EDGES.tolist(), "runs": runs}


def _draw(runs: list[dict[str, Any]]) -> Figure:
    figure, axes = panels(6, 3, (3.8, 2.9), sharey="col")
    figure.suptitle("A Gaussian prior is L2, and a Laplace prior is L1")
    grid = torch.linspace(-4, 4, 401)
    rows = axes[:3], axes[3:]
    for (density, histogram, views), fit, colour in zip(rows, runs, ("C0", "C1"), strict=True):
        kind, network, linear = _PRIORS[fit["arm"]][0], fit["network"], fit["linear"]
        density.plot(grid, kind(0.0, 1.0).log_prob(grid).exp(), color=colour)
        density.set(title=f"{kind.__name__} prior", xlabel="weight / width", ylabel="density")
        histogram.stairs(network["counts"], _EDGES, fill=True, color=colour)
        title = f"digits MLP, width {network['width']:g}: {network['sparsity']:.0%} zeros"
        histogram.set(title=title, xlabel="weight", ylabel="count", yscale="log")
        for (view, values), marker in zip(linear["views"].items(), "ox+", strict=True):
            views.plot(DIABETES_FEATURES, values, marker, markersize=9, fillstyle="none", label=view)
        solutions = torch.tensor(list(linear["views"].values()), dtype=torch.float64)
        gap = (solutions.amax(0) - solutions.amin(0)).max().item()
        views.axhline(0, color="grey", linewidth=0.5)
        views.set(title=f"diabetes: they differ by {gap:.0e}", ylabel="coefficient", ylim=(-0.15, 0.42))
    axes[2].legend(frameon=False, fontsize=9, loc="upper center", ncols=3, columnspacing=0.5, handletextpad=0)
    return figure
