"""The tuned term of the group lasso: each group's norm, then one pass that scales by it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.sites import Site, Sites
from ..model.stock import check_layer
from ..step_size import StepSize
from ..tensors import Scalar, is_sharded, local
from .term import Term

_TINY = torch.finfo(torch.float32).tiny


def grouped(plain: Term, by: str) -> Term:
    """The plain term serves what has no single axis of groups, and step sizes per weight."""
    plain_gradient, plain_prox = plain.add_gradient, plain.prox
    assert plain_gradient is not None and plain_prox is not None

    def add_gradient(sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        for site, target, units in zip(sites, targets, _units(sites, by), strict=True):
            if units is None:
                plain_gradient([site], [target], scale)
                continue
            slopes = (
                units.norms(site.tensor).reciprocal_().nan_to_num_(math.nan, 0.0)
            )  # a zero group has none
            if isinstance(scale, Tensor):
                target.addcmul_(site.tensor, slopes.mul_(scale), value=units.cost)
            else:
                target.addcmul_(site.tensor, slopes, value=units.cost * scale)

    def shrink(sites: Sites, size: StepSize) -> None:
        one = local(sites[0].tensor).new_ones(())
        for index, (site, units) in enumerate(zip(sites, _units(sites, by), strict=True)):
            if size.accumulators or units is None:
                plain_prox.shrink([site], size.of(slice(index, index + 1)))
            else:
                site.tensor.mul_(_shares_left(units.norms(site.tensor), units.cost * size.rate, one))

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
    check_layer(site, "GroupLasso")
    others = [each for each in range(tensor.ndim) if each != axis]
    return _Units(others, site.strength * math.sqrt(tensor.numel() / tensor.shape[axis]))


def _shares_left(norms: Tensor, threshold: Scalar, one: Tensor) -> Tensor:
    """max(0, 1 − threshold/norm), where 0/0 has to be kept out."""
    if isinstance(threshold, Tensor) or threshold < _TINY:
        return norms.sub(threshold).clamp_min_(0).div_(norms).nan_to_num_(0.0)
    return torch.addcdiv(one, one, norms, value=-threshold).relu_()
