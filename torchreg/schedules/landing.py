"""Choosing the groups whose zeros are held."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._core.tensors import in_float64
from .._core.terms.term import Groups
from ..hooks.modes import Mode
from ..hooks.zeros import Masks


@contextmanager
def landing(mode: Mode, masks: Masks, fraction: float) -> Iterator[None]:
    """If a proximal step reaches the fraction, this takes it back and masks just enough groups."""
    if masks.is_holding:
        yield
        return
    before = mode.groups()
    weights = [(p, p.detach().clone()) for p in mode.plan.parameters if id(p) in mode.shrunk]
    yield
    is_zero = joined([groups.magnitudes == 0 for groups in mode.groups()])
    half_a_group = min(groups.tally.least for groups in before) / 2
    if _count(before, is_zero) >= fraction * _total(before) - half_a_group:
        for parameter, old in weights:
            parameter.copy_(old)
        hold(masks, before, is_zero, joined([groups.magnitudes for groups in before]), fraction)


def hold(masks: Masks, families: list[Groups], first: Tensor, scores: Tensor, fraction: float) -> None:
    """Masks as many groups as come nearest to the fraction: those flagged `first`, and the lowest scores."""
    scores = in_float64(scores)  # so are the places, which count every weight
    first, order = first.to(scores.device), scores.argsort(stable=True)
    order = order[(~first[order]).argsort(stable=True)]
    places = torch.empty_like(scores).scatter_(0, order, torch.arange(len(order)).to(scores))
    places = joined([groups.arranged(own) for groups, own in _paired(families, places)])
    cuts = torch.cat([places.new_tensor([-1]), places[places.isfinite()].unique()])

    def surplus(index: int) -> float:
        return _count(families, places <= cuts[index]) - fraction * _total(families)

    enough = bisect_left(range(len(cuts) - 1), 0.0, key=surplus)
    chosen = places <= cuts[min(max(enough - 1, 0), enough, key=lambda index: abs(surplus(index)))]
    masks.hold(pair for groups, flags in _split(families, chosen) for pair in groups.masks(flags))


def _total(families: list[Groups]) -> float:
    return sum(groups.tally.total for groups in families)


def _count(families: list[Groups], flags: Tensor) -> float:
    return sum(groups.tally.of(own) for groups, own in _split(families, flags))


def joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors])


def _paired(families: list[Groups], values: Tensor) -> Iterator[tuple[Groups, Tensor]]:
    """The inverse of `joined`."""
    return zip(families, values.split([len(groups.magnitudes) for groups in families]), strict=True)


def _split(families: list[Groups], flags: Tensor) -> list[tuple[Groups, Tensor]]:
    return [(groups, own.to(groups.magnitudes.device)) for groups, own in _paired(families, flags)]
