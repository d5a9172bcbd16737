"""The penalty that `regularize` puts on a dense first layer."""

import math
from collections.abc import Sequence

from torch import Tensor

from .._core.linalg.groups import group_norms
from .._core.model.sites import Sites
from .._core.tensors import Scalar, add_scaled_, gather, shard_like, squared, upcast
from .._core.terms.term import Term
from .base import Use, WeightPenalty

_TINY = 1e-12


class FeatureLasso(WeightPenalty):
    """λ·√outputs·Σ r·ln(1 + ‖column‖/r), where r, the columns' root mean square norm, counts as a constant.

    Like a group lasso over the input features, it removes the weak ones. The strong ones it shrinks less.
    """

    def value(self, weight: Tensor) -> Tensor:
        norms = group_norms(upcast(weight).T)
        typical = norms.detach().square().mean().sqrt() + _TINY
        return math.sqrt(len(weight)) * typical * (norms / typical).log1p().sum()

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        return plain._replace(add_gradient=_add_gradient)


def _add_gradient(sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
    for site, target in zip(sites, targets, strict=True):
        weight = upcast(gather(site.tensor))
        squares = squared(weight).sum(0).add_(_TINY**2)  # far faster than a norm over this axis
        spread = squares.sqrt().addcdiv_(squares, squares.mean().sqrt_())
        factor = site.strength * math.sqrt(len(weight)) * scale
        add_scaled_(target, shard_like(weight / spread, target), factor)
