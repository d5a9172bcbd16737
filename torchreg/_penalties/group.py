"""The group lasso."""

import math
from functools import partial

import torch
from torch import Tensor

from .._checks import check_choice
from .._linalg.groups import group_norms, shrink_groups, shrink_groups_unevenly
from .._model.layouts import DENSE
from .._model.selection import Patterns
from .._model.sites import Site
from .._tensors import Scalar, widen
from .._terms.balls import groups_together, row_by_row, site_by_site
from .._terms.term import Term
from .base import Use, WeightPenalty


class GroupLasso(WeightPenalty):
    """λ·Σ √(group size)·‖group‖₂. In proximal mode, whole units go to exact zero.

    Args:
        by: "output" groups each neuron's or filter's weights; "input", each feature's or channel's.

    >>> GroupLasso(0.5**0.5)(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
    tensor(5.)
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        by: str = "output",
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self.by = check_choice("by", by, ("output", "input"))

    def value(self, weight: Tensor) -> Tensor:
        groups = DENSE.to_rows(widen(weight), self.by)
        return math.sqrt(groups.shape[1]) * group_norms(groups).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        groups = DENSE.to_rows(weight, self.by)
        size = math.sqrt(groups.shape[1])
        if isinstance(step, Tensor) and step.ndim > 0:
            groups = shrink_groups_unevenly(groups, size * DENSE.to_rows(step.expand_as(weight), self.by))
        else:
            groups = shrink_groups(groups, size * step)
        return DENSE.from_rows(groups, weight.shape, self.by)

    def project(self, weight: Tensor, bound: float) -> Tensor:
        projected = widen(weight).clone()
        groups_together(self.by, [Site("", None, projected)], bound)
        return projected.to(weight.dtype)

    def _as_dense(self, site: Site, tensor: Tensor) -> Tensor:
        """A matrix laid out like nn.Linear's, whose groups are this layer's."""
        groups = site.layout.to_rows(tensor, self.by)
        return groups if self.by == "output" else groups.T

    def _value_at(self, site: Site, tensor: Tensor) -> Tensor:
        return self.value(self._as_dense(site, tensor))

    def _prox_at(self, site: Site, tensor: Tensor, step: Scalar) -> Tensor:
        if isinstance(step, Tensor) and step.ndim > 0:
            step = self._as_dense(site, step)
        dense = self.prox(self._as_dense(site, tensor), step)
        return site.layout.from_rows(DENSE.to_rows(dense, self.by), tensor.shape, self.by)

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        together = partial(groups_together, self.by)
        by_unit = row_by_row(_project_groups, self.by)
        return plain._replace(
            projections={"model": together, "layer": site_by_site(together), "unit": by_unit}
        )

    def _options(self) -> dict[str, object]:
        return {"by": self.by}


def _project_groups(groups: Tensor, bound: float) -> Tensor:
    omega = math.sqrt(groups.shape[1]) * group_norms(groups)
    return groups * torch.where(omega > bound, bound / omega, 1)
