"""Running statistics of `Auto`'s probes. They hold plain numbers, which a checkpoint can store."""

import math
from dataclasses import dataclass

TINY = 1e-30
_EARLY_PROBES = 12


def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@dataclass
class Average:
    memory: float
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float) -> float:
        self.total += (1 - self.memory) * (value - self.total)
        self.weight += (1 - self.memory) * (1 - self.weight)
        return self.total / self.weight


@dataclass
class Evidence:
    """Whether a noisy series is above 0, from 0 to 1 by its t statistic."""

    memory: float
    count: int = 0
    mean: float = 0.0
    square: float = 0.0
    level: float = 0.0

    def add(self, value: float) -> float:
        self.count += 1
        share = max(1 - self.memory, 1 / self.count)
        self.mean += share * (value - self.mean)
        self.square += share * (value**2 - self.square)
        samples = min(self.count, (1 + self.memory) / (1 - self.memory))
        self.level = clamp((self.mean * math.sqrt(samples / (self.square + TINY)) - 0.5) / 1.5, 0, 1)
        return self.level


@dataclass
class Handicap:
    """ln(‖validation gradient‖ / ‖training gradient‖) without overfitting, from the first probes.

    A smaller validation batch or clipping raises that ratio by itself.
    """

    count: int = 0
    log_ratios: float = 0.0
    validation_noise: float = 0.0
    training_noise: float = 0.0

    def add(self, validation_norm: float, training_norm: float, cosine: float) -> float:
        if self.count < _EARLY_PROBES:
            ratio = (validation_norm + TINY) / (training_norm + TINY)
            self.count += 1
            self.log_ratios += math.log(ratio)
            # What the two gradients share hides their noise now, and will be gone later.
            self.validation_noise += ratio - cosine
            self.training_noise += 1 / ratio - cosine
        seen = self.log_ratios / self.count
        expected = 0.5 * math.log(max(self.validation_noise, TINY) / max(self.training_noise, TINY))
        return max(clamp(expected, seen, seen + 1), 0.0)
