"""The rule by which `Auto` moves one λ. docs/auto.md explains it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ._statistics import TINY, Average, Evidence, Handicap, clamp

_GAIN = 0.03  # in ln λ per optimizer step, at a signal of typical size
_LONGEST_STRIDE = 16  # steps; rarer probes do not make larger jumps
_LEAN_UP, _LEAN_DOWN, _LEAN_IF_OVERCONFIDENT = 0.2, 0.1, 0.3
_LEAST_TRUST = 0.3
_LEAST_PULL, _OVERFIT_PULL, _SEVERE_PULL, _INDIRECT_PULL, _MOST_PULL = 0.0015, 0.03, 0.4, 0.5, 3.0


class Reading(NamedTuple):
    """One probe of one term. A slope is along ∇Ω/‖∇Ω‖: where it is positive, shrinking lowers that loss."""

    validation_slope: float
    training_slope: float
    validation_norm: float
    training_norm: float
    omega_norm: float
    pace: float  # what λ‖∇Ω‖ competes with: the training gradient's norm, or ‖update‖/lr if decoupled
    scale_slope: float  # the validation loss's along W/‖W‖: where it is positive, the model is overconfident
    alignment: float  # the cosine of ∇Ω and W
    agreement: float  # the cosine of the two gradients


@dataclass
class Search:
    """Follows the validation slope in ln λ. Only ratios enter, so no scale matters."""

    strength: float = 0.0
    pull: float = 0.0
    excess: float = 0.0
    ceiling: float = math.inf
    size: Average = field(default_factory=lambda: Average(0.9))
    slope_square: Average = field(default_factory=lambda: Average(0.98))
    gap: Evidence = field(default_factory=lambda: Evidence(0.95))
    overconfidence: Evidence = field(default_factory=lambda: Evidence(0.8))
    log_ratio: Average = field(default_factory=lambda: Average(0.9))
    handicap: Handicap = field(default_factory=Handicap)
    pace: Average = field(default_factory=lambda: Average(0.9))

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        search = cls()
        for name, fresh in vars(cls()).items():
            setattr(
                search, name, replace(fresh, **saved[name]) if isinstance(saved[name], dict) else saved[name]
            )
        return search

    def update(self, reading: Reading, stride: int) -> None:
        gain = _GAIN * min(stride, _LONGEST_STRIDE)
        if reading.omega_norm == 0:  # Ω is at its least, so there is nothing left to shrink
            self.strength, self.pull = self.strength * math.exp(-gain), 0.0
            return
        if reading.pace == 0:  # nothing moved, as at a learning rate of 0
            return
        # A penalty such as the spectral norm shrinks the model only over many steps, which no slope shows.
        indirectness = 1 - min(reading.alignment**2, 1)
        full_pull = self.pace.add(reading.pace) / reading.omega_norm
        excess = self.excess = self._excess(reading)
        moved = self.strength * math.exp(gain * self._drive(reading, indirectness))
        least = clamp(2 * excess, 0, 1) * (_OVERFIT_PULL + _INDIRECT_PULL * indirectness)
        least += _SEVERE_PULL * clamp(excess - 0.25, 0, 1)
        floor = full_pull * max(least, _LEAST_PULL)
        self.strength = max(min(max(moved, floor), _MOST_PULL * full_pull, self.ceiling), floor / 5)
        self.pull = self.strength * reading.omega_norm / (reading.training_norm or math.inf)

    def _drive(self, reading: Reading, indirectness: float) -> float:
        size = self.size.add(reading.validation_norm) + TINY
        slope = reading.validation_slope / size
        signal = clamp(slope / math.sqrt(self.slope_square.add(slope**2) + TINY), -3, 3)
        # One step ahead, the slope undervalues a penalty. So lean upwards, if there is a gap to close.
        gap = self.gap.add(slope - reading.training_slope / size)
        lean = _LEAN_UP * gap - _LEAN_DOWN * (1 - gap)
        lean += _LEAN_IF_OVERCONFIDENT * indirectness * self.overconfidence.add(reading.scale_slope / size)
        return max(abs(reading.alignment), _LEAST_TRUST) * signal + lean

    def _excess(self, reading: Reading) -> float:
        """The logarithm of how far the validation gradient has outgrown the training gradient."""
        norms = reading.validation_norm, reading.training_norm
        log_ratio = self.log_ratio.add(math.log((norms[0] + TINY) / (norms[1] + TINY)))
        return log_ratio - self.handicap.add(*norms, reading.agreement) - 0.05
