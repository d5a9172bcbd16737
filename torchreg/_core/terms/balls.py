"""Projections of sites on the balls of L1, L2 and the group lasso."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..linalg.balls import ball_threshold, excess, rescaling, soft_threshold
from ..linalg.groups import group_norms
from ..model.sites import Site, Sites, tensors_of
from ..tensors import gather, local, sum_shards
from .formula import write
from .term import Norm, Project, Value


def row_by_row(project_rows: Callable[[Tensor, float], Tensor], by: str = "output") -> Project:
    def project(sites: Sites, bound: float) -> None:
        for site in sites:
            _write_rows(site, project_rows(_rows(site, by), bound), by)

    return project


def site_by_site(project_together: Project) -> Project:
    def project(sites: Sites, bound: float) -> None:
        for site in sites:
            project_together([site], bound)

    return project


def fill(norm: Norm, value: Value, sites: Sites, bound: float, per: str) -> None:
    """Scales the sites, which are inside the ball, up to its surface. Zeros stay."""

    def factor(omega: Tensor) -> Tensor:
        return torch.where(omega > 0, (bound / omega) ** (1 / norm.degree), 1)

    if norm.of_rows is not None and per in ("unit", "input"):
        of_rows = norm.of_rows
        row_by_row(lambda rows, _: rows * factor(of_rows(rows)), norm.unit if per == "unit" else per)(
            sites, bound
        )
    else:
        common = factor(value(sites))
        for part in map(local, tensors_of(sites)):
            part.mul_(common.to(part.device))


def l1_together(sites: Sites, bound: float) -> None:
    def measure(tensor: Tensor, threshold: Tensor) -> Tensor:
        return sum_shards(excess(local(tensor).abs().flatten(), threshold), tensor)

    threshold, rescale = ball_threshold([partial(measure, site.tensor) for site in sites], bound)
    for part in map(local, tensors_of(sites)):
        part.copy_(soft_threshold(part, threshold.item()) * rescale.item())


def l2_together(omega: Callable[[Sites], Tensor], sites: Sites, bound: float) -> None:
    factor = rescaling(omega(sites), bound)
    for part in map(local, tensors_of(sites)):
        part.mul_(factor.to(part.device))


def groups_together(by: str, sites: Sites, bound: float) -> None:
    parts = []
    for site in sites:
        groups = _rows(site, by)
        parts.append(partial(excess, group_norms(groups).flatten(), cost=math.sqrt(groups.shape[1])))
    threshold, rescale = ball_threshold(parts, bound)
    for site in sites if threshold > 0 else ():
        groups = _rows(site, by)
        norms = group_norms(groups)
        # The same subtraction as in `excess`, so that the rescaling makes up for its rounding.
        left = (norms - math.sqrt(groups.shape[1]) * threshold.to(norms)).clamp_min(0)
        inside = rescale.item() * (1 - 4 * torch.finfo(norms.dtype).eps)
        _write_rows(site, groups * torch.where(left > 0, inside * left / norms, 0), by)


def _rows(site: Site, by: str) -> Tensor:
    return site.layout.to_rows(gather(site.tensor), by)


def _write_rows(site: Site, rows: Tensor, by: str) -> None:
    write(site, site.layout.from_rows(rows, site.tensor.shape, by))
