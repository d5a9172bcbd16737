"""The rule by which `Auto` moves one term's λ. docs/auto.md explains it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

_FIRST_PULL, _MOST_PULL = 1.0, 2.0  # of all terms together
_GAIN = 0.2  # in ln λ per probe, at a slope of typical size
_STRONGEST = 2.0  # in slopes of typical size
_OFF = 1 / 30  # of the first λ
_MEMORY = 20  # probes


class Reading(NamedTuple):
    """One probe of one term. Where a slope is positive, shrinking lowers the validation loss."""

    scale_slope: float  # along the weights
    shape_slope: float  # along the rest of ∇Ω, which is what tells one term from another
    omega_norm: float  # ‖∇Ω‖
    pace: float  # what λ‖∇Ω‖ competes with: the training gradient's norm, or ‖update‖/lr if decoupled


@dataclass
class Search:
    """docs/formats.md lists these fields. Only ratios enter, so no scale matters."""

    strength: float = 0.0  # it goes on moving while the term is off
    first: float = 0.0
    probes: int = 0
    omega_norm: float = 0.0
    pace: float = 0.0  # this and the next two are running means
    scale_square: float = 0.0
    shape_square: float = 0.0

    @property
    def in_force(self) -> float:
        return self.strength if self.strength >= _OFF * self.first else 0.0

    @property
    def pull(self) -> float:
        return self.in_force * self.omega_norm / (self.pace or math.inf)

    def observe(self, reading: Reading) -> None:
        self.probes, self.omega_norm = self.probes + 1, reading.omega_norm
        share = 1 / min(self.probes, _MEMORY)
        self.pace += share * (reading.pace - self.pace)
        self.scale_square += share * (reading.scale_slope**2 - self.scale_square)
        self.shape_square += share * (reading.shape_slope**2 - self.shape_square)

    def at_pull(self, pull: float) -> float:
        return pull * self.pace / (self.omega_norm or math.inf)

    def move(
        self, reading: Reading, lean: float, underfits: bool, most: float = math.inf, terms: int = 1
    ) -> None:
        if not self.first:
            self.strength = self.first = min(self.at_pull(_FIRST_PULL / terms), most)
            return
        drive = _relative(reading.scale_slope, self.scale_square) + lean
        drive += _relative(reading.shape_slope, self.shape_square)
        if underfits or not reading.omega_norm:
            drive = -_STRONGEST
        # On full batches a term's pull settles at 1, so a lower ceiling would wear its λ down.
        ceiling = min(self.at_pull(max(_MOST_PULL / terms, 1)) or self.strength, most)
        self.strength = min(max(self.strength * math.exp(_GAIN * drive), _OFF * self.first / 2), ceiling)


def _relative(slope: float, mean_square: float) -> float:
    return min(max(slope / math.sqrt(mean_square or math.inf), -_STRONGEST), _STRONGEST)
