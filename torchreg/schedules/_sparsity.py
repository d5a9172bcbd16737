"""Reaching a share of exact zeros."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from .._checks import check_number
from .._terms.term import Groups
from ._controller import ByController, Context
from ._feedback import Feedback
from ._steering import Run, Steering


class TargetSparsity(Feedback):
    """Steers a proximal penalty until `fraction` of the selected weights are exactly zero.

    λ starts near 0 whatever the penalty's strength, because a strong start can zero the whole network.

    Args:
        fraction: Between 0 and 1. With `ChannelLasso`, it counts channels or MACs, and each layer keeps
            its scale: the proximal step shrinks its channels only against each other.
        hold: Raises λ slowly, lands on the fraction to the nearest group, keeps those zeros, and ends the
            penalty. That takes up to about a thousand steps.

    Raises:
        ValueError: When attached: the hook makes no exact zeros, or `ChannelLasso` cannot remove so much.
    """

    _INTEGRAL_GAIN = 0.1
    _PROPORTIONAL_GAIN = 4.0
    _SMOOTHING = 0.3
    _FIRST_STRENGTH = 1e-7
    _FIRST_FELT, _SLOW_GAIN = 1e-4, 0.01
    hold = False

    def __init__(self, fraction: float, *, hold: bool = False) -> None:
        self.hold = hold
        self.fraction = check_number("fraction", fraction, positive=True, at_most=1.0)
        if self.fraction == 1:
            raise ValueError("fraction is 1, which would zero every weight. Pass a share such as 0.9.")

    def start(self, context: Context) -> float:
        if not context.makes_zeros:
            raise ValueError(
                "TargetSparsity counts exact zeros, which this hook never produces. "
                'Use mode="proximal" with a penalty such as L1 or GroupLasso.'
            )
        if context._run is not None:
            context._run.aim_at(self.fraction)
            if self.hold:
                context._run.wrap_proximal_step(partial(_landing, context._run, self.fraction))
        elif self.hold:
            raise TypeError("Pass TargetSparsity(hold=True) itself as the schedule of torchreg.attach.")
        return super().start(context) * self._FIRST_STRENGTH / context.strength

    def _rise(self, context: Context) -> float:
        """Weights answer λ late, so a fast rise would zero what has not been learnt yet."""
        if context._run is not None and context._run.has_masks:
            return 0.0
        is_idle = self._log_factor < math.log(self._FIRST_FELT / self._FIRST_STRENGTH)
        self._log_factor = min(
            self._log_factor + (self._INTEGRAL_GAIN if is_idle else self._SLOW_GAIN), self._HIGHEST
        )
        return math.exp(self._log_factor) * self._FIRST_STRENGTH / context.strength

    def update(self, context: Context) -> float:
        if self.hold:
            return self._rise(context)
        density = max(1 - context.sparsity(), (1 - self.fraction) / 10)
        return self._steer(math.log(density / (1 - self.fraction))) * self._FIRST_STRENGTH / context.strength

    def _steering(self, run: Run) -> Steering:
        return _Holding(run, self) if self.hold else super()._steering(run)

    def __repr__(self) -> str:
        return f"TargetSparsity({self.fraction:g}{', hold=True' * self.hold})"


class _Holding(ByController):
    """A term that makes no zeros has no part in the landing, and keeps its own strength."""

    def strengths(self) -> list[float]:
        pairs = zip(self.run.given_strengths().values(), self.run.makes_zeros(), strict=True)
        return [strength * (self.factor() if makes_zeros else 1) for strength, makes_zeros in pairs]


@contextmanager
def _landing(run: Run, fraction: float) -> Iterator[None]:
    """If a proximal step reaches the fraction, this takes it back and masks just enough groups."""
    if run.has_masks:
        yield
        return
    before, weights = run.groups(), [(p, p.detach().clone()) for p in run.shrunk()]
    yield
    wanted = fraction * sum(groups.tally.total for groups in before)
    is_zero = _joined([groups.magnitudes == 0 for groups in run.groups()])
    if _count(before, is_zero) >= wanted - min(groups.tally.least for groups in before) / 2:
        chosen = _nearest(before, is_zero, wanted)
        for parameter, old in weights:
            parameter.copy_(old)
        run.start_masks(pair for groups, flags in _split(before, chosen) for pair in groups.masks(flags))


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
    return sum(groups.tally.of(own) for groups, own in _split(families, flags))


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors])


def _split(families: list[Groups], flags: Tensor) -> list[tuple[Groups, Tensor]]:
    """The inverse of `_joined`."""
    parts = flags.split([len(groups.magnitudes) for groups in families])
    return [(groups, part.to(groups.magnitudes.device)) for groups, part in zip(families, parts, strict=True)]
