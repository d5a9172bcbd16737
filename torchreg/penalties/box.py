"""An interval for every weight."""

import math
from numbers import Real

from torch import Tensor

from .._core.model.selection import Patterns
from .._core.model.sites import Site, Sites
from .._core.tensors import Scalar, local, upcast
from .._core.terms.balls import l1_together
from .._core.terms.term import Term
from .base import Use, WeightPenalty


class Box(WeightPenalty):
    """λ·Σ of each weight's distance outside [low, high]. `constrain(..., bound=0)` clamps the weights to it.

    Args:
        low: The least that a weight should be.
        high: The most.

    >>> import torch
    >>> Box(low=0.0)(torch.tensor([-1.0, 2.0]))
    tensor(1.)
    """

    _elementwise = True
    low: float
    high: float

    def __init__(
        self,
        strength: float = 1.0,
        *,
        low: float = -math.inf,
        high: float = math.inf,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        if not (isinstance(low, Real) and isinstance(high, Real)):
            raise TypeError(f"low and high must be plain numbers, not {low!r} and {high!r}.")
        self.low = float(low)
        self.high = float(high)
        if not (self.low <= self.high and self.low < math.inf and self.high > -math.inf):
            raise ValueError(
                f"No weight lies from low={low} to high={high}. Pass a low that is at most high."
            )

    def value(self, weight: Tensor) -> Tensor:
        weight = upcast(weight)
        return (weight - weight.detach().clamp(self.low, self.high)).abs().sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        return weight.clamp(self.low, self.high).clamp(weight - step, weight + step)

    def project(self, weight: Tensor, bound: float) -> Tensor:
        projected = weight.clone()
        self._project_together([Site("", None, projected)], bound)
        return projected

    def _project_together(self, sites: Sites, bound: float) -> None:
        """What lies outside the box is projected on an L1 ball."""
        outside = [
            site.holding(site.tensor - site.tensor.clamp(self.low, self.high)) for site in sites if bound
        ]
        for site in sites:
            local(site.tensor).clamp_(self.low, self.high)
        if bound:
            l1_together(outside, bound)
            for site, rest in zip(sites, outside, strict=True):
                local(site.tensor).add_(local(rest.tensor))

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        return plain._replace(projections={"model": self._project_together, **plain.projections})

    def _options(self) -> dict[str, object]:
        return {"low": self.low, "high": self.high}
