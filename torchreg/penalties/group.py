"""The group lasso."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._core.checks import check_choice, check_count
from .._core.linalg.groups import group_norms, shrink_groups, shrink_groups_unevenly
from .._core.model.layouts import DENSE
from .._core.model.selection import Patterns
from .._core.model.sites import Site, Sites
from .._core.model.stock import refuse_stack
from .._core.model.wrappers import Resolved
from .._core.step_size import StepSize
from .._core.tensors import Scalar, add_up, is_sharded, local, upcast
from .._core.terms.balls import groups_together, rescale
from .._core.terms.term import Groups, Norm, Project, Term
from .._core.terms.zeroed import labelled
from .base import Use, WeightPenalty


class GroupLasso(WeightPenalty):
    """λ·Σ √(group size)·‖group‖₂. In proximal mode, whole units go to exact zero.

    Args:
        by: "output" groups each neuron's or filter's weights; "input", each feature's or channel's.
        groups: With by="input", lists of input columns that stay or go together, such as a category's one-hot
            columns. Any other column is a group of one. Choose the layer with `include`.
        stacked: Patterns, as in `include`, for weights that are stacks of matrices over their last two axes.

    >>> GroupLasso(0.5**0.5)(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
    tensor(5.)
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        by: str = "output",
        groups: Sequence[Sequence[int]] | None = None,
        stacked: Patterns = None,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self._stack(stacked)
        self.by = check_choice("by", by, ("output", "input"))
        self.groups = None if groups is None else _checked_groups(groups, by)

    def _listed(self, count: int) -> set[int]:
        listed = set(chain(*self.groups or ()))
        if listed and max(listed) >= count:
            raise ValueError(
                f"groups lists column {max(listed)}, but a selected weight has only {count} inputs. "
                "Choose the first layer with include."
            )
        return listed

    def _bundles(self, count: int) -> list[Tensor]:
        """For each size of group, the rows of each such group."""
        listed = self._listed(count)
        every = [*(self.groups or ()), *([column] for column in range(count) if column not in listed)]
        return [torch.tensor(list(alike)) for _, alike in groupby(sorted(every, key=len), len)]

    def value(self, weight: Tensor) -> Tensor:
        rows = DENSE.to_rows(upcast(weight), self.by)
        if self.groups is None:
            return _omegas(rows).sum()
        return add_up([_omegas(rows[bundle].flatten(1)).sum() for bundle in self._bundles(len(rows))])

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        rows = DENSE.to_rows(weight, self.by)
        is_uneven = isinstance(step, Tensor) and step.ndim
        steps = DENSE.to_rows(torch.as_tensor(step).expand_as(weight), self.by) if is_uneven else None
        if self.groups is None:
            return DENSE.from_rows(_shrunk(rows, step if steps is None else steps), weight.shape, self.by)
        rows = rows.clone()
        for bundle in self._bundles(len(rows)):
            own = step if steps is None else steps[bundle].flatten(1)
            rows[bundle] = _shrunk(rows[bundle].flatten(1), own).view(*bundle.shape, -1)
        return DENSE.from_rows(rows, weight.shape, self.by)

    def _zeroed(self, site: Site) -> Groups:
        labels = torch.arange(len(site.to_rows(torch.empty(site.tensor.shape, device="meta"), self.by)))
        for group in self.groups or ():
            labels[group] = group[0]
        to_rows, back = partial(site.to_rows, by=self.by), partial(site.from_rows, by=self.by)
        return labelled(site, to_rows, back, labels.unique(return_inverse=True)[1])

    def project(self, weight: Tensor, bound: float) -> Tensor:
        if self.groups is not None:
            raise NotImplementedError("GroupLasso has no projection with groups.")
        projected = upcast(weight).clone()
        groups_together(self.by, [Site("", None, projected)], bound)
        return projected.to(weight.dtype)

    def _as_argument(self, site: Site, tensor: Tensor) -> Tensor:
        """A matrix laid out like nn.Linear's, whose groups are this layer's."""
        refuse_stack(site, type(self).__name__)
        rows = site.to_rows(tensor, self.by)
        self._listed(len(rows))
        return rows if self.by == "output" else rows.T

    def _as_weight(self, site: Site, argument: Tensor) -> Tensor:
        return site.from_rows(DENSE.to_rows(argument, self.by), self.by)

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        assert plain.prox is not None
        plain = plain._replace(prox=plain.prox._replace(groups=self._zeroed))
        if self.groups is not None:
            return plain._replace(projections={})
        norm = Norm(1, _omegas, self.by)
        together, each = partial(groups_together, self.by), partial(rescale, norm, plain.value, "unit")
        projections: dict[str, Project] = {"model": together, "layer": together, "unit": each}
        projections |= {"input": each} if self.by == "input" else {}
        term = plain if use.compile else _grouped(plain, self.by)
        return term._replace(projections=projections, norm=norm)

    def _check(self, model: Resolved) -> None:
        super()._check(model)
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
        return {"by": self.by} | ({"groups": self.groups} if self.groups else {})


def _checked_groups(groups: Sequence[Sequence[int]], by: str) -> list[list[int]]:
    if by != "input":
        raise ValueError('groups lists input columns. Pass by="input" with it.')
    if not all(isinstance(group, Iterable) for group in groups):
        raise TypeError("groups must be lists of columns, such as [[0, 1, 2], [5, 6]].")
    lists = [group.tolist() if isinstance(group, Tensor) else group for group in groups]
    checked = [[check_count("A column in groups", column, minimum=0) for column in group] for group in lists]
    if twice := [column for column, count in Counter(chain(*checked)).items() if count > 1]:
        raise ValueError(f"groups lists column {twice[0]} twice. Groups must not overlap.")
    return [group for group in checked if group]


def _shrunk(groups: Tensor, step: Scalar) -> Tensor:
    threshold = math.sqrt(groups.shape[1]) * step
    if isinstance(threshold, Tensor) and threshold.ndim:
        return shrink_groups_unevenly(groups, threshold)
    return shrink_groups(groups, threshold)


def _omegas(groups: Tensor) -> Tensor:
    return math.sqrt(groups.shape[1]) * group_norms(groups)


def _grouped(plain: Term, by: str) -> Term:
    """The plain term serves what has no single axis of groups, and step sizes per weight."""
    plain_gradient, plain_prox = plain.add_gradient, plain.prox
    assert plain_gradient is not None and plain_prox is not None

    def add_gradient(sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        for site, target, along in zip(sites, targets, _units(sites, by), strict=True):
            if along is None:
                plain_gradient([site], [target], scale)
                continue
            slopes = along.norms(site.tensor).reciprocal_().nan_to_num_(math.nan, 0.0)  # 0 at a zero group
            if isinstance(scale, Tensor):
                target.addcmul_(site.tensor, slopes.mul_(scale), value=along.cost)
            else:
                target.addcmul_(site.tensor, slopes, value=along.cost * scale)

    def shrink(sites: Sites, size: StepSize) -> None:
        one = local(sites[0].tensor).new_ones(())
        for index, (site, along) in enumerate(zip(sites, _units(sites, by), strict=True)):
            if size.accumulators or along is None:
                plain_prox.shrink([site], size.of(slice(index, index + 1)))
            else:
                site.tensor.mul_(_shares_left(along.norms(site.tensor), along.cost * size.rate, one))

    return plain._replace(add_gradient=add_gradient, prox=plain_prox._replace(shrink=shrink))


class _Units(NamedTuple):
    """A weight's groups, where they lie along one axis."""

    within: list[int]  # the other axes
    cost: float  # λ·√(group size)

    def norms(self, tensor: Tensor) -> Tensor:
        """Shaped to broadcast over the weight."""
        return torch.linalg.vector_norm(tensor, dim=self.within, keepdim=True)


def _units(sites: Sites, by: str) -> list[_Units | None]:
    """For all sites at once, since each kernel drives Python out of the cache."""
    return [_units_of(site, by) for site in sites]


def _units_of(site: Site, by: str) -> _Units | None:
    tensor, layout = site.tensor, site.layout
    axis = 0 if layout.along_first_axis(by) else 1
    is_plain = tensor.dtype in (torch.float32, torch.float64) and tensor.ndim > 1 and not is_sharded(tensor)
    if not is_plain or tensor.numel() == 0 or (axis == 1 and layout.groups > 1):
        return None
    refuse_stack(site, "GroupLasso")
    others = [each for each in range(tensor.ndim) if each != axis]
    return _Units(others, site.strength * math.sqrt(tensor.numel() / tensor.shape[axis]))


def _shares_left(norms: Tensor, threshold: Scalar, one: Tensor) -> Tensor:
    """max(0, 1 − threshold/norm), where 0/0 has to be kept out."""
    if isinstance(threshold, Tensor) or threshold < torch.finfo(torch.float32).tiny:
        return norms.sub(threshold).clamp_min_(0).div_(norms).nan_to_num_(0.0)
    return torch.addcdiv(one, one, norms, value=-threshold).relu_()
