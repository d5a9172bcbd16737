"""What a hook knows of a penalty."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._model.sites import Sites
from .._step_size import StepSize
from .._tensors import Scalar

Value = Callable[[Sites], Tensor]
"""Σ λ·Ω over the sites, differentiable in their tensors."""

AddGradient = Callable[[Sites, Sequence[Tensor], Scalar], None]
"""target += scale · λ∇Ω, for sites of one device and dtype. A target may be its site's tensor."""

Shrink = Callable[[Sites, StepSize], None]
"""Applies the prox of λ·Ω in place, for sites of one device and dtype."""

Project = Callable[[Sites, float], None]
"""Brings Ω under a bound in place."""


class Prox(NamedTuple):
    shrink: Shrink
    makes_zeros: bool = True
    takes_tensor_steps: bool = True
    # Where its own prox is unstable under momentum: a part for the prox, and the rest for the gradient.
    split: "tuple[Shrink, AddGradient] | None" = None


class Term(NamedTuple):
    """A formula that is ready to run over sites. The loss term, the hooks and `summary` all run these."""

    value: Value
    add_gradient: AddGradient | None = None  # None for an Ω of the whole network, which autograd derives
    prox: Prox | None = None
    projections: Mapping[str, Project] = {}  # by the values of `per` for which it has one
    smooth: bool = False  # in a proximal sum, it goes through the gradient
    key: str | None = None  # terms that share one can run as a single term

    @property
    def is_by_site(self) -> bool:
        return self.add_gradient is not None
