"""What the proximal step of one weight sets to zero together."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..linalg.groups import sums_by_group
from ..model.layouts import Layout
from ..model.sites import Site
from ..step_size import StepSize
from ..tensors import gather, has_float64, upcast
from .term import Groups, Shrink, Tally


def as_rows(site: Site, tensor: Tensor, by: str) -> Tensor:
    layout, matrices = _unstacked(site, tensor)
    return layout.to_rows(matrices, by)


def from_rows(site: Site, rows: Tensor, by: str) -> Tensor:
    layout, matrices = _unstacked(site, site.tensor)
    return layout.from_rows(rows, matrices.shape, by).reshape(site.tensor.shape)


def _unstacked(site: Site, tensor: Tensor) -> tuple[Layout, Tensor]:
    """A stack is as a convolution with a group for each matrix."""
    if not site.stacked:
        return site.layout, tensor
    return Layout(groups=tensor.shape[:-2].numel()), tensor.flatten(0, -2)


def single_weights(site: Site) -> Groups:
    weight = gather(site.tensor.detach())
    tally = Tally.even(weight.numel(), 1)
    return Groups(
        upcast(weight).abs().flatten(), tally, lambda flags: [(site.tensor, flags.view(weight.shape))]
    )


def units(by: str, labels: Tensor | None, site: Site) -> Groups:
    """Rows by "output" or "input". Those with the same label, if there are labels, are one group."""
    rows = as_rows(site, gather(site.tensor.detach()), by)
    labels = torch.arange(len(rows)) if labels is None else labels
    to_rows, back = partial(as_rows, site, by=by), partial(from_rows, site, by=by)
    return _labelled(site, to_rows, back, labels.to(rows.device))


def _labelled(
    site: Site, to_rows: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor], labels: Tensor
) -> Groups:
    rows = upcast(to_rows(gather(site.tensor.detach())))
    sizes = labels.bincount() * rows.shape[1]

    def slopes() -> Tensor:
        gradient = 0 if site.tensor.grad is None else to_rows(gather(site.tensor.grad))
        return sums_by_group((rows * gradient).real.sum(1), labels, len(sizes)) / sizes.sqrt()

    return Groups(
        sums_by_group(rows.abs().sum(1), labels, len(sizes)) / sizes,
        Tally(lambda flags: int(sizes[flags].sum()), rows.numel(), int(sizes.min()), rows.numel()),
        lambda flags: [(site.tensor, back(flags[labels, None].expand_as(rows)))],
        slopes,
    )


def found_groups(shrink: Shrink, known: dict[str, Tensor | None], site: Site) -> Groups:
    """Those of a user's own prox. `known` remembers them."""
    if site.name not in known:
        known[site.name] = _labels(shrink, site)
    if (labels := known[site.name]) is None:
        return single_weights(site)
    return _labelled(
        site, lambda tensor: tensor.reshape(-1, 1), lambda rows: rows.reshape(site.tensor.shape), labels
    )


def _labels(shrink: Shrink, site: Site) -> Tensor | None:
    """A group's prox multiplies all of its weights by one number, which differs from group to group."""
    noise = 1 + torch.rand(
        site.tensor.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0), device="cpu"
    ).to(site.tensor.device if has_float64(site.tensor.device) else "cpu")
    shrink([Site(site.name, site.layer, shrunk := noise.clone())], StepSize(1e-2))
    ratios, order = (shrunk / noise).flatten().sort()
    labels = torch.empty_like(order).scatter_(0, order, (ratios.diff(prepend=ratios[:1]) > 1e-13).cumsum(0))
    is_scaled = bool(((ratios > 0) & (ratios < 1)).all())
    return labels.to(site.tensor.device) if is_scaled and 2 * (int(labels.max()) + 1) <= len(labels) else None
