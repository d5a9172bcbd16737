"""Factors that depend on the step alone."""

import math
from abc import ABC, abstractmethod

from .._core.checks import check_count, check_number


class _Ramp(ABC):
    def __init__(self, start: float, end: float, *, steps: int) -> None:
        self.start = check_number("start", start)
        self.end = check_number("end", end)
        self.steps = check_count("steps", steps)

    def __call__(self, step: int) -> float:
        share = self._ease(min(max(step / self.steps, 0.0), 1.0))
        return (1 - share) * self.start + share * self.end

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.start:g}, {self.end:g}, steps={self.steps})"

    @abstractmethod
    def _ease(self, progress: float) -> float: ...


class Linear(_Ramp):
    """A straight line from `start` at step 0 to `end` at `steps`, and `end` from then on.

    Args:
        start: The first factor.
        end: The last one.
        steps: The length of the ramp.

    >>> [Linear(0, 1, steps=4)(step) for step in (0, 1, 4, 9)]
    [0.0, 0.25, 1.0, 1.0]
    """

    def _ease(self, progress: float) -> float:
        return progress


class Cosine(_Ramp):
    """Half a cosine wave from `start` at step 0 to `end` at `steps`, and `end` from then on.

    Args:
        start: The first factor.
        end: The last one.
        steps: The length of the ramp.

    >>> [round(Cosine(1, 0, steps=3)(step), 2) for step in range(5)]
    [1.0, 0.75, 0.25, 0.0, 0.0]
    """

    def _ease(self, progress: float) -> float:
        return (1 - math.cos(math.pi * progress)) / 2
