"""Running a term over each matrix of a stacked weight, such as a mixture's experts."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..model.sites import Site, Sites
from ..step_size import StepSize
from ..tensors import Scalar, add_scaled_, gather, is_sharded, shard_like, upcast
from .formula import write
from .term import AddGradient, Project, Shrink, Term


def unstacking(term: Term) -> Term:
    assert term.add_gradient is not None
    return term._replace(
        value=lambda sites: term.value([matrix for site in sites for matrix in unstacked(_gathered(site))]),
        add_gradient=partial(_add_gradient, term.add_gradient),
        layer_norms=term.layer_norms and partial(_largest_norms, term.layer_norms),
        prox=term.prox and term.prox._replace(shrink=partial(_shrink, term.prox.shrink)),
        projections={per: partial(_project, project, per) for per, project in term.projections.items()},
    )


def _matrices(tensor: Tensor) -> list[Tensor]:
    """As views."""
    return [tensor] if tensor.ndim <= 2 else [matrix for part in tensor for matrix in _matrices(part)]


def _gathered(site: Site) -> Site:
    return site.holding(gather(site.tensor)) if site.stacked else site


def unstacked(site: Site) -> list[Site]:
    if not site.stacked:
        return [site]
    matrices = enumerate(_matrices(site.tensor))
    return [Site(f"{site.name}[{i}]", None, matrix, site.strength) for i, matrix in matrices]


def _largest_norms(norms: Callable[[Sites], list[Tensor]], sites: Sites) -> list[Tensor]:
    return [torch.stack(norms(unstacked(_gathered(site)))).amax() for site in sites]


def _add_gradient(add_gradient: AddGradient, sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
    for site, target in zip(sites, targets, strict=True):
        if site.stacked and is_sharded(target):
            full = _gathered(site)
            add_gradient(unstacked(full), _matrices(gradient := torch.zeros_like(upcast(full.tensor))), 1.0)
            add_scaled_(target, shard_like(gradient, target), scale)
        else:
            add_gradient(unstacked(site), _matrices(target) if site.stacked else [target], scale)


def _shrink(shrink: Shrink, sites: Sites, size: StepSize) -> None:
    for index, site in enumerate(sites):
        own, full = size.of(slice(index, index + 1)), _gathered(site)
        if site.stacked and own.accumulators:
            own = own._replace(accumulators=_matrices(gather(own.accumulators[0])))
        shrink(unstacked(full), own)
        if full is not site:
            write(site, full.tensor)


def scopes(sites: Sites, per: str) -> list[list[Site]]:
    """The matrices that a constraint bounds together."""
    matrices = [matrix for site in sites for matrix in unstacked(site)]
    return [matrices] if per == "model" else [[matrix] for matrix in matrices]


def _project(project: Project, per: str, sites: Sites, bound: float) -> None:
    gathered = [_gathered(site) for site in sites]
    for scope in scopes(gathered, per):
        project(scope, bound)
    for site, full in zip(sites, gathered, strict=True):
        if full is not site:
            write(site, full.tensor)
