"""Projections of sites on the balls of L1, L2 and the group lasso."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..linalg.balls import ball_threshold, excess, rescaling, soft_threshold
from ..linalg.groups import group_norms
from ..model.sites import Sites, tensors_of
from ..tensors import gather, local, sum_shards
from .formula import write
from .term import Norm, Value


def row_by_row(project: Callable[[Tensor, float], Tensor], by: str, sites: Sites, bound: float) -> None:
    for site in sites:
        write(site, site.from_rows(project(site.to_rows(gather(site.tensor), by), bound), by))


def rescale(norm: Norm, value: Value, per: str, sites: Sites, bound: float, fills: bool = False) -> None:
    """Scales the sites, or each of their rows, by `rescaling`. Zeros stay."""
    factor = partial(rescaling, bound=bound, degree=norm.degree, fills=fills)
    if (of_rows := norm.of_rows) and per in ("unit", "input"):
        by = norm.unit if per == "unit" else per
        row_by_row(lambda rows, _: rows * factor(of_rows(rows)), by, sites, bound)
    else:
        common = factor(value(sites))
        for part in map(local, tensors_of(sites)):
            part.mul_(common.to(part.device))


def l1_together(sites: Sites, bound: float) -> None:
    def measure(tensor: Tensor, threshold: Tensor) -> Tensor:
        return sum_shards(excess(local(tensor).abs().flatten(), threshold), tensor)

    threshold, rest = ball_threshold([partial(measure, site.tensor) for site in sites], bound)
    for part in map(local, tensors_of(sites)):
        part.copy_(soft_threshold(part, threshold.item()) * rest.item())


def groups_together(by: str, sites: Sites, bound: float) -> None:
    parts = []
    for site in sites:
        groups = site.to_rows(gather(site.tensor), by)
        parts.append(partial(excess, group_norms(groups).flatten(), cost=math.sqrt(groups.shape[1])))
    threshold, rest = ball_threshold(parts, bound)
    for site in sites if threshold > 0 else ():
        groups = site.to_rows(gather(site.tensor), by)
        norms = group_norms(groups)
        # The same subtraction as in `excess`, so that the rescaling makes up for its rounding.
        left = (norms - math.sqrt(groups.shape[1]) * threshold.to(norms)).clamp_min(0)
        inside = rest.item() * (1 - 4 * torch.finfo(norms.dtype).eps)
        write(site, site.from_rows(groups * torch.where(left > 0, inside * left / norms, 0), by))
