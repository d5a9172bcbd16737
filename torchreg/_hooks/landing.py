"""The proximal step of `TargetSparsity(hold=True)`, until it reaches its share of zeros."""

from bisect import bisect_left

import torch
from torch import Tensor

from .._optimizers.dispatch import Scaling
from .._terms.term import Groups
from .proximal import Proximal
from .zeros import Zeros


def landing(mode: Proximal, scaling: Scaling, fraction: float) -> Zeros | None:
    """Shrinks, and if that reaches the fraction, takes the step back for all but just enough groups."""
    plan, before = mode.plan, mode.groups()
    kept = [(p, p.detach().clone()) for p in plan.parameters if id(p) in mode.shrunk]
    mode.after_update(scaling)
    wanted = fraction * sum(groups.tally.total for groups in before)
    is_zero = _joined([groups.magnitudes == 0 for groups in mode.groups()])
    if _count(before, is_zero) < wanted - min(groups.tally.least for groups in before) / 2:
        return None
    chosen = _nearest(before, is_zero, wanted)
    for parameter, old in kept:
        parameter.copy_(old)
    return Zeros(plan, [pair for groups, flags in _dealt(before, chosen) for pair in groups.masks(flags)])


def _nearest(families: list[Groups], is_zero: Tensor, wanted: float) -> Tensor:
    """Flags for as many of the zeroed groups as come nearest to `wanted`, those that were smallest first."""
    candidates = is_zero.nonzero()[:, 0]
    magnitudes = _joined([groups.magnitudes for groups in families])
    candidates = candidates[magnitudes[candidates].argsort(stable=True)]

    def first(number: int) -> Tensor:
        return torch.zeros_like(is_zero).index_fill_(0, candidates[:number], True)

    def surplus(number: int) -> float:
        return _count(families, first(number)) - wanted

    enough = bisect_left(range(len(candidates)), 0.0, key=surplus)
    return first(min(max(enough - 1, 0), enough, key=lambda number: abs(surplus(number))))


def _count(families: list[Groups], flags: Tensor) -> float:
    return sum(groups.tally.of(own) for groups, own in _dealt(families, flags))


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors])


def _dealt(families: list[Groups], flags: Tensor) -> list[tuple[Groups, Tensor]]:
    """The inverse of `_joined`."""
    parts = flags.split([len(groups.magnitudes) for groups in families])
    return [(groups, part.to(groups.magnitudes.device)) for groups, part in zip(families, parts, strict=True)]
