"""The group lasso."""

import math
import warnings
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._checks import check_choice
from .._linalg.groups import group_norms, shrink_groups, shrink_groups_unevenly
from .._model.layouts import DENSE
from .._model.selection import Patterns
from .._model.sites import Site
from .._model.stock import check_layer
from .._model.wrappers import Resolved
from .._tensors import Scalar, widen
from .._terms.balls import groups_together, row_by_row, site_by_site
from .._terms.groups import grouped
from .._terms.term import Norm, Project, Term
from .base import Use, WeightPenalty


class GroupLasso(WeightPenalty):
    """λ·Σ √(group size)·‖group‖₂. In proximal mode, whole units go to exact zero.

    Args:
        by: "output" groups each neuron's or filter's weights; "input", each feature's or channel's.
        stacked: Patterns, as in `include`, for weights that are stacks of matrices over their last two axes.

    >>> GroupLasso(0.5**0.5)(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
    tensor(5.)
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        by: str = "output",
        stacked: Patterns = None,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self._stack(stacked)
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
        check_layer(site, type(self).__name__)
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
        projections: dict[str, Project] = {
            "model": together,
            "layer": site_by_site(together),
            "unit": row_by_row(_project_groups, self.by),
        }
        if self.by == "input":
            projections["input"] = projections["unit"]
        term = plain if use.compile else grouped(plain, self.by)
        prox = term.prox and term.prox._replace(by=self.by)
        return term._replace(prox=prox, projections=projections, norm=Norm(1, _omegas, self.by))

    def _check(self, model: Resolved) -> None:
        if self.by == "input" or not isinstance(model, nn.Module):
            return
        selected = {weight.module: weight.name for weight in self.select(model)}
        layers = [module for module in model.modules() if not list(module.children())]
        for layer, following in pairwise(layers):
            if layer in selected and isinstance(following, _BatchNorm) and not isinstance(layer, _BatchNorm):
                warnings.warn(
                    f"GroupLasso shrinks the filters of {selected[layer]!r}, but the BatchNorm after it "
                    "undoes that, and filters near zero ruin its running statistics. Use ChannelLasso.",
                    stacklevel=2,
                )
                return

    def _options(self) -> dict[str, object]:
        return {"by": self.by}


def _omegas(groups: Tensor) -> Tensor:
    return math.sqrt(groups.shape[1]) * group_norms(groups)


def _project_groups(groups: Tensor, bound: float) -> Tensor:
    omega = _omegas(groups)
    return groups * torch.where(omega > bound, bound / omega, 1)
