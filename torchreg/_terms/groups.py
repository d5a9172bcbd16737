"""The tuned term of the group lasso: each group's norm, then one pass that scales by it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._model.layouts import Layout
from .._model.sites import Site, Sites
from .._model.stock import check_layer
from .._step_size import StepSize
from .._tensors import Scalar, is_sharded, whole, widen
from .term import Groups, Tally, Term


def grouped(plain: Term, by: str) -> Term:
    """The plain term serves what has no single axis of groups, and step sizes per weight."""
    plain_gradient, plain_prox = plain.add_gradient, plain.prox
    assert plain_gradient is not None and plain_prox is not None

    def add_gradient(sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        for site, target in zip(sites, targets, strict=True):
            if (found := _norms(site, by)) is None:
                plain_gradient([site], [target], scale)
                continue
            norms, cost = found
            slopes = norms.reciprocal_().nan_to_num_(math.nan, 0.0)  # a zero group has none
            if isinstance(scale, Tensor):
                target.addcmul_(site.tensor, slopes.mul_(scale), value=cost)
            else:
                target.addcmul_(site.tensor, slopes, value=cost * scale)

    def shrink(sites: Sites, size: StepSize) -> None:
        for index, site in enumerate(sites):
            if size.accumulators or (found := _norms(site, by)) is None:
                plain_prox.shrink([site], size.of(slice(index, index + 1)))
                continue
            norms, cost = found
            site.tensor.mul_(norms.sub(cost * size.rate).clamp_min_(0).div_(norms).nan_to_num_(0.0))

    return plain._replace(add_gradient=add_gradient, prox=plain_prox._replace(shrink=shrink))


def groups_of(site: Site, by: str | None) -> Groups:
    """A site's units, or with no `by` its single weights."""
    tensor = whole(site.tensor.detach())
    layout, shape = site.layout, tensor.shape
    if site.stacked:  # as a convolution with a group for each matrix
        layout, tensor = Layout(groups=shape[:-2].numel()), tensor.flatten(0, -2)
    rows = tensor.reshape(-1, 1) if by is None else layout.to_rows(tensor, by)

    def masks(flags: Tensor) -> list[tuple[Tensor, Tensor]]:
        full = flags[:, None].expand_as(rows)
        return [
            (site.tensor, (full if by is None else layout.from_rows(full, tensor.shape, by)).reshape(shape))
        ]

    return Groups(widen(rows).abs().mean(1), Tally.even(*rows.shape), masks)


def _norms(site: Site, by: str) -> tuple[Tensor, float] | None:
    """The groups' norms, shaped to broadcast over the weight, and λ·√(group size)."""
    tensor, layout = site.tensor, site.layout
    axis = 0 if layout.along_first_axis(by) else 1
    is_plain = tensor.dtype in (torch.float32, torch.float64) and tensor.ndim > 1 and not is_sharded(tensor)
    if not is_plain or tensor.numel() == 0 or (axis == 1 and layout.groups > 1):
        return None
    check_layer(site, "GroupLasso")
    others = [each for each in range(tensor.ndim) if each != axis]
    norms = torch.linalg.vector_norm(tensor, dim=others, keepdim=True)
    return norms, site.strength * math.sqrt(tensor.numel() / tensor.shape[axis])
