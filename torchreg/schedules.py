"""Schedules multiply a penalty's strength. Any `step -> float` callable is one; controllers also listen."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ._checks import check_count, check_number, check_state

__all__ = ["Budget", "Context", "Controller", "Cosine", "Linear", "TargetSparsity"]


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

    >>> [Linear(0, 1, steps=4)(step) for step in (0, 1, 4, 9)]
    [0.0, 0.25, 1.0, 1.0]
    """

    def _ease(self, progress: float) -> float:
        return progress


class Cosine(_Ramp):
    """Half a cosine wave from `start` at step 0 to `end` at `steps`, and `end` from then on.

    >>> [round(Cosine(1, 0, steps=3)(step), 2) for step in range(5)]
    [1.0, 0.75, 0.25, 0.0, 0.0]
    """

    def _ease(self, progress: float) -> float:
        return (1 - math.cos(math.pi * progress)) / 2


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a controller can see. Later releases may add fields."""

    step: int  # optimizer steps made so far
    strength: float  # the penalty's own, before the controller's factor
    makes_zeros: bool  # whether a proximal step can set weights to exactly zero
    omega: Callable[[], float]  # measures Ω now; the same on every rank
    sparsity: Callable[[], float]  # measures the selected weights' share of exact zeros


class Controller(ABC):
    """A schedule that reacts to training. Each handle needs one of its own."""

    @abstractmethod
    def start(self, context: Context) -> float:
        """The factor for the first step. Called when the hook is attached."""

    @abstractmethod
    def update(self, context: Context) -> float:
        """The factor for the next step. Called after each optimizer step."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Everything that `update` remembers, as numbers, strings and tensors."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class _Feedback(Controller):
    """Proportional-integral control of ln(factor), so that no gain depends on the scale of λ or Ω."""

    _INTEGRAL_GAIN: float
    _PROPORTIONAL_GAIN: float
    _SMOOTHING: float
    _LOWEST, _HIGHEST = math.log(1e-8), math.log(1e12)  # limits on the factor keep the way back short

    def start(self, context: Context) -> float:
        if context.strength == 0:
            raise ValueError(f"{self!r} multiplies the strength, which is 0. Start from a positive guess.")
        self._log_factor = 0.0
        self._error: float | None = None
        return 1.0

    def _steer(self, error: float) -> float:
        """A positive error calls for a stronger penalty."""
        if math.isfinite(error):
            previous = error if self._error is None else self._error
            self._error = previous + self._SMOOTHING * (error - previous)
            self._log_factor += self._INTEGRAL_GAIN * self._drive(self._error)
            self._log_factor += self._PROPORTIONAL_GAIN * (self._error - previous)
            self._log_factor = min(max(self._log_factor, self._LOWEST), self._HIGHEST)
        return math.exp(self._log_factor)

    def _drive(self, error: float) -> float:
        return math.tanh(error)

    def state_dict(self) -> dict[str, Any]:
        return {"format": 1, "log_factor": self._log_factor, "error": self._error}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(type(self).__name__, state, 1, ("log_factor", "error"))
        self._log_factor, self._error = state["log_factor"], state["error"]


class Budget(_Feedback):
    """Finds the λ at which Ω(W) = `omega`: the Lagrange multiplier of that budget.

    The penalty's strength is the first guess. Where the budget is slack, λ falls towards 0.
    """

    _INTEGRAL_GAIN = 0.01
    _PROPORTIONAL_GAIN = 3.0
    _SMOOTHING = 0.1

    def __init__(self, omega: float) -> None:
        self.omega = check_number("omega", omega, positive=True)

    def update(self, context: Context) -> float:
        omega = context.omega()
        return self._steer(2 * (omega - self.omega) / (abs(omega) + self.omega))

    def _drive(self, error: float) -> float:
        return math.tanh(error / 0.1)

    def __repr__(self) -> str:
        return f"Budget({self.omega:g})"


class TargetSparsity(_Feedback):
    """Steers a proximal penalty until `fraction` of the selected weights are exactly zero.

    λ starts near 0 whatever the penalty's strength, because a strong start can zero the whole network.
    """

    _INTEGRAL_GAIN = 0.1
    _PROPORTIONAL_GAIN = 4.0
    _SMOOTHING = 0.3
    _FIRST_STRENGTH = 1e-7

    def __init__(self, fraction: float) -> None:
        self.fraction = check_number("fraction", fraction, positive=True, at_most=1.0)
        if self.fraction == 1:
            raise ValueError("fraction is 1, which would zero every weight. Pass a share such as 0.9.")

    def start(self, context: Context) -> float:
        if not context.makes_zeros:
            raise ValueError(
                "TargetSparsity counts exact zeros, which this hook never produces. "
                'Use mode="proximal" with a penalty such as L1 or GroupLasso.'
            )
        return super().start(context) * self._FIRST_STRENGTH / context.strength

    def update(self, context: Context) -> float:
        density = max(1 - context.sparsity(), (1 - self.fraction) / 10)
        return self._steer(math.log(density / (1 - self.fraction))) * self._FIRST_STRENGTH / context.strength

    def __repr__(self) -> str:
        return f"TargetSparsity({self.fraction:g})"
