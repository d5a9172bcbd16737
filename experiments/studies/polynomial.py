"""Polynomials through ten noisy points of a parabola, with and without L2."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchreg
from torchreg.lightning import Regularize

from ..data.examples import Batch
from ..results.plots import panels
from .lab import Lab, Recipe, linear_model

_DEGREES = (2, 4, 9)
_STRENGTHS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_NOISE = 0.25
_GRID = torch.linspace(-1, 1, 201, dtype=torch.float64)[:, None]
# Adam barely moves along the flat directions in which the overfit lies, so it would hide it.
_LBFGS = partial(
    torch.optim.LBFGS, max_iter=100, tolerance_grad=1e-12, tolerance_change=0, line_search_fn="strong_wolfe"
)


class _Polynomial(nn.Module):
    def __init__(self, degree: int) -> None:
        super().__init__()
        self.degree, self.linear = degree, linear_model(degree, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x ** torch.arange(1, self.degree + 1))


def _parabola(x: Tensor) -> Tensor:
    return 2 * x**2 - 1


def _samples() -> dict[str, Batch]:
    generator, samples = torch.Generator().manual_seed(0), {}
    for split, count in {"train": 10, "val": 50, "test": 1000}.items():
        x = torch.linspace(-1, 1, count, dtype=torch.float64)[:, None]
        samples[split] = x, _parabola(x) + _NOISE * torch.randn(x.shape, generator=generator, dtype=x.dtype)
    return samples


def run(lab: Lab) -> tuple[Figure, dict[str, Any]]:
    samples = _samples()

    def errors(model: nn.Module) -> dict[str, float]:
        return {f"loss/{split}": F.mse_loss(model(x), y).item() for split, (x, y) in samples.items()}

    def fitted(degree: int, strength: float) -> dict[str, Any]:
        model = _Polynomial(degree)
        recipe = Recipe(samples["train"], F.mse_loss, _LBFGS, 6, errors, range(6))
        label = f"degree-{degree}/l2-{strength:g}"
        history = lab.fit(label, model, recipe, Regularize(torchreg.L2(strength)))
        return {
            "degree": degree,
            "strength": strength,
            "coefficients": model.linear.bias.tolist() + model.linear.weight[0].tolist(),
            **{f"{split}_loss": history[f"loss/{split}"][-1] for split in samples},
            "largest_slope": torchreg.lipschitz_lower_bound(model, _GRID),
        }

    plain = [fitted(degree, 0.0) for degree in _DEGREES]
    candidates = [[fitted(degree, strength) for strength in _STRENGTHS] for degree in _DEGREES]
    runs = plain + [min(fits, key=lambda fit: fit["val_loss"]) for fits in candidates]
    x, y = (part.flatten().tolist() for part in samples["train"])
    return _draw(runs, x, y), {"x": x, "y": y, "runs": runs}


def _draw(runs: list[dict[str, Any]], x: list[float], y: list[float]) -> Figure:
    figure, axes = panels(len(runs), len(_DEGREES), sharex=True, sharey=True)
    figure.suptitle("Ten noisy points of a parabola: mean squared error, with λ chosen on validation points")
    for axis, fit in zip(axes, runs, strict=True):
        curve = _GRID ** torch.arange(fit["degree"] + 1) @ _GRID.new_tensor(fit["coefficients"])
        axis.plot(_GRID, _parabola(_GRID), ":", color="grey", label="parabola")
        axis.plot(_GRID, curve, color="tab:green" if fit["strength"] else "tab:red", label="fit")
        axis.plot(x, y, "ko", markersize=4)
        penalty = f"L2({fit['strength']:g})" if fit["strength"] else "no penalty"
        scores = f"train {fit['train_loss']:.3f}, test {fit['test_loss']:.3f}"
        scores += f", steepest slope {fit['largest_slope']:.1f}"
        axis.set_title(f"degree {fit['degree']}, {penalty}\n{scores}", fontsize=10)
    axes[0].legend(frameon=False)
    return figure
