"""The general term: a formula of one tensor, with its gradient from autograd."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..model.sites import Site, Sites
from ..step_size import StepSize
from ..tensors import (
    Scalar,
    add_scaled_,
    add_up,
    full_precision,
    gather,
    local,
    shard_like,
    sum_shards,
    upcast,
)

ValueAt = Callable[[Site, Tensor], Tensor]
ProxAt = Callable[[Site, Tensor, Scalar], Tensor]


class Formula:
    """Runs a formula site by site. An elementwise one gets this rank's shard, and any other the whole."""

    def __init__(
        self,
        value: ValueAt,
        prox: ProxAt,
        project: Callable[[Tensor, float], Tensor],
        elementwise: bool,
    ) -> None:
        self._value, self._prox, self._project, self._elementwise = value, prox, project, elementwise

    def _part(self, tensor: Tensor) -> Tensor:
        return upcast(local(tensor) if self._elementwise else gather(tensor))

    def _shard(self, part: Tensor, like: Tensor) -> Tensor:
        return part if self._elementwise else shard_like(part, like)

    def value(self, sites: Sites) -> Tensor:
        values = []
        for site in sites:
            with full_precision(site.tensor.device):
                value = self._value(site, self._part(site.tensor))
            value = sum_shards(value, site.tensor) if self._elementwise else value
            values.append(value if site.strength == 1 else site.strength * value)
        return add_up(values)

    def add_gradient(self, sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        for site, target in zip(sites, targets, strict=True):
            leaf = self._part(site.tensor).detach().requires_grad_()
            with torch.enable_grad(), full_precision(leaf.device):
                value = self._value(site, leaf)
            (gradient,) = torch.autograd.grad(value, leaf)
            add_scaled_(target, self._shard(gradient, target), site.strength * scale)

    def shrink(self, sites: Sites, size: StepSize) -> None:
        for index, site in enumerate(sites):
            old, own = self._part(site.tensor), size.times(site.strength)
            step = own.given(self._part(size.accumulators[index])) if size.accumulators else own.rate
            with full_precision(old.device):
                new = self._prox(site, old.clone(), step)
            if size.limit is not None:
                new = new.clamp(old - size.limit, old + size.limit)
            local(site.tensor).copy_(self._shard(new, site.tensor))

    def project(self, sites: Sites, bound: float) -> None:
        for site in sites:
            write(site, self._project(gather(site.tensor), bound))


def write(site: Site, full: Tensor) -> None:
    """Copies this rank's part of a whole tensor into the site."""
    local(site.tensor).copy_(shard_like(full, site.tensor))
