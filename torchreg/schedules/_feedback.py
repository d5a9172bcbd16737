"""Controllers that steer λ until a measurement meets its target."""

import math
from collections.abc import Mapping
from typing import Any

from .._checks import check_number, check_state
from ._controller import Context, Controller, InnerContext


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

    Args:
        omega: The budget for Ω, without the strength.

    Raises:
        ValueError: When attached: the strength is 0.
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
        if isinstance(context, InnerContext):
            context.training.aim_at(self.fraction, self.hold)
        elif self.hold:
            raise TypeError("Pass TargetSparsity(hold=True) itself as the schedule of torchreg.attach.")
        return super().start(context) * self._FIRST_STRENGTH / context.strength

    def _rise(self, context: InnerContext) -> float:
        """Weights answer λ late, so a fast rise would zero what has not been learnt yet."""
        if context.training.is_holding():
            return 0.0
        is_idle = self._log_factor < math.log(self._FIRST_FELT / self._FIRST_STRENGTH)
        self._log_factor = min(
            self._log_factor + (self._INTEGRAL_GAIN if is_idle else self._SLOW_GAIN), self._HIGHEST
        )
        return math.exp(self._log_factor) * self._FIRST_STRENGTH / context.strength

    def update(self, context: Context) -> float:
        if self.hold and isinstance(context, InnerContext):
            return self._rise(context)
        density = max(1 - context.sparsity(), (1 - self.fraction) / 10)
        return self._steer(math.log(density / (1 - self.fraction))) * self._FIRST_STRENGTH / context.strength

    def __repr__(self) -> str:
        return f"TargetSparsity({self.fraction:g}{', hold=True' * self.hold})"
