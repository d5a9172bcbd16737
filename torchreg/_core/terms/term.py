"""What a hook knows of a penalty."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..model.sites import Site, Sites
from ..step_size import StepSize
from ..tensors import Scalar

Value = Callable[[Sites], Tensor]
"""Σ λ·Ω over the sites, differentiable in their tensors."""

AddGradient = Callable[[Sites, Sequence[Tensor], Scalar], None]
"""target += scale · λ∇Ω, for sites of one device and dtype. A target may be its site's tensor."""

Shrink = Callable[[Sites, StepSize], None]
"""Applies the prox of λ·Ω in place, for sites of one device and dtype."""

Project = Callable[[Sites, float], None]
"""Brings Ω under a bound in place. It gets one site at a time, unless the bound is on all of them."""

SCOPES = ("model", "layer", "unit", "input")  # what a constraint's bound can apply to


class Tally(NamedTuple):
    """How groups count towards a share of zeros: in weights, in channels or in multiply-adds."""

    of: Callable[[Tensor], float]  # the groups that are flagged
    total: float
    least: float  # one group
    most: float  # all that may go

    @classmethod
    def even(cls, groups: int, size: int) -> "Tally":
        return cls(lambda flags: size * int(flags.sum()), groups * size, size, groups * size)


class Groups(NamedTuple):
    """What a prox sets to zero together, as things stand."""

    magnitudes: Tensor  # one for each group, and 0 only if all of it is
    tally: Tally
    masks: Callable[[Tensor], list[tuple[Tensor, Tensor]]]  # from flags by group to each weight and its flags
    # Each group's Σ gradient·weight over the root of its cost: to first order, what the loss has to lose.
    slopes: Callable[[], Tensor] | None = None
    # From the groups' places in the order of going, to places where those that go together are equal, and
    # those that must stay are infinite.
    arranged: Callable[[Tensor], Tensor] = lambda places: places


StepOf = Callable[[Tensor, tuple[slice | Tensor, ...]], tuple[Scalar, Scalar | None]]
"""For a part of a weight: λ·η, and the furthest that they may move."""


class JointProx(NamedTuple):
    """The prox of an Ω whose groups span several tensors."""

    weights: Callable[[], list[Tensor]]
    shrink: Callable[[StepOf, bool], None]  # and whether each layer keeps its scale
    groups: Callable[[], Groups]


class Prox(NamedTuple):
    shrink: Shrink
    makes_zeros: bool = True
    takes_tensor_steps: bool = True
    groups: Callable[[Site], Groups] | None = None  # what it zeroes together, if not single weights
    # Where its own prox is unstable under momentum: a part for the prox, and the rest for the gradient.
    split: "tuple[Shrink, AddGradient] | None" = None


class Norm(NamedTuple):
    """Of an Ω that is 0 only at 0, and grows by c^degree when the weights are multiplied by c."""

    degree: int
    of_rows: Callable[[Tensor], Tensor] | None = None  # Ω of each row, as a column
    unit: str = "output"  # what a row is for per="unit"


class Term(NamedTuple):
    """A formula that is ready to run over sites. The loss term, the hooks and `summary` all run these."""

    value: Value
    add_gradient: AddGradient | None = None  # None for an Ω of the whole network, which autograd derives
    prox: Prox | None = None
    joint_prox: JointProx | None = None
    projections: Mapping[str, Project] = {}  # by the values of `per` for which it has one
    norm: Norm | None = None
    layer_norms: Callable[[Sites], list[Tensor]] | None = None  # of each site, for `metrics`
    precision: float = 0.0  # relative, of an Ω that is estimated
    every: int = 1  # a hook takes the gradient afresh every so many steps
    compiles: bool = False  # whether compile=True does anything
    smooth: bool = False  # in a proximal sum, it goes through the gradient
    key: str | None = None  # terms that share one can run as a single term

    @property
    def is_by_site(self) -> bool:
        return self.add_gradient is not None
