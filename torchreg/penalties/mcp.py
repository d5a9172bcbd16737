"""The minimax concave penalty."""

import torch
from torch import Tensor

from .._core.checks import check_number
from .._core.model.selection import Patterns
from .._core.tensors import Scalar, upcast
from .._core.terms.term import Term
from .base import Use, WeightPenalty
from .shrinkage import L1


class MCP(WeightPenalty):
    """λ·Σ(|w| − w²/2t) up to |w| = t and t/2 beyond: L1's zeros without its bias on large weights.

    Args:
        threshold: t, the size from which a weight is no longer shrunk.

    >>> MCP(1.0, threshold=2.0)(torch.tensor([1.0, 10.0]))
    tensor(1.7500)
    """

    _elementwise = True

    def __init__(
        self,
        strength: float = 1.0,
        *,
        threshold: float,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self.threshold = check_number("threshold", threshold, positive=True)

    def value(self, weight: Tensor) -> Tensor:
        magnitude = upcast(weight).abs().clamp_max(self.threshold)
        return (magnitude - magnitude.square() / (2 * self.threshold)).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        magnitude = weight.abs()
        step = step if isinstance(step, Tensor) else magnitude.new_full((), step)
        convex = step < self.threshold
        firm = (magnitude - step).clamp_min(0) / torch.where(convex, 1 - step / self.threshold, 1)
        # With a longer step the problem is concave up to the threshold: only 0 and w can be its minimum.
        hard = magnitude * (magnitude.square() > step * self.threshold)
        return weight.sgn() * torch.where(convex, firm.minimum(magnitude), hard)

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        if torch.compiler.is_compiling():  # a term of the loss needs no prox
            return plain
        # MCP's prox pushes large weights outwards at once, while momentum answers late: they oscillate.
        kink, rest = L1()._term(use), _Concave(self.threshold)._term(use)
        assert plain.prox and kink.prox and rest.add_gradient
        return plain._replace(prox=plain.prox._replace(split=(kink.prox.shrink, rest.add_gradient)))

    def _options(self) -> dict[str, object]:
        return {"threshold": self.threshold}


class _Concave(WeightPenalty):
    """MCP minus L1, which is smooth."""

    _elementwise = True

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def value(self, weight: Tensor) -> Tensor:
        inner = weight.abs().clamp_max(self.threshold)
        return (inner * (inner / 2 - weight.abs())).sum() / self.threshold
