"""What the proximal step of one weight sets to zero together."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..linalg.groups import sums_by_group
from ..model.sites import Site
from ..step_size import StepSize
from ..tensors import fixed_noise, gather, has_float64, upcast
from .term import Groups, Shrink, Tally


def single_weights(site: Site) -> Groups:
    weight = upcast(gather(site.tensor.detach())).abs()
    tally = Tally.even(weight.numel(), 1)
    return Groups(weight.flatten(), tally, lambda flags: [(site.tensor, flags.view(weight.shape))])


def labelled(
    site: Site, to_rows: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor], labels: Tensor
) -> Groups:
    """The rows with the same label are one group."""
    rows = upcast(to_rows(gather(site.tensor.detach())))
    labels = labels.to(rows.device)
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
    return labelled(site, lambda t: t.reshape(-1, 1), lambda rows: rows.reshape_as(site.tensor), labels)


def _labels(shrink: Shrink, site: Site) -> Tensor | None:
    """A group's prox multiplies all of its weights by one number, which differs from group to group."""
    noise = 1 + fixed_noise(site.tensor.shape, dtype=torch.float64).sigmoid()
    noise = noise.to(site.tensor.device if has_float64(site.tensor.device) else "cpu")
    shrink([Site(site.name, site.layer, shrunk := noise.clone())], StepSize(1e-2))
    ratios, order = (shrunk / noise).flatten().sort()
    labels = torch.empty_like(order).scatter_(0, order, (ratios.diff(prepend=ratios[:1]) > 1e-13).cumsum(0))
    is_scaled = bool(((ratios > 0) & (ratios < 1)).all())
    return labels.to(site.tensor.device) if is_scaled and 2 * (int(labels.max()) + 1) <= len(labels) else None
