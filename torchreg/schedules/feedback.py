"""Controllers that steer λ until a measurement meets its target."""

import math

from .._core.checks import State, StoredState, check_number, check_state
from ..hooks.controller import Context, Controller
from ..hooks.modes import Mode


class Feedback(Controller):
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

    def state_dict(self) -> State:
        return {"format": 1, "log_factor": self._log_factor, "error": self._error}

    def load_state_dict(self, state: StoredState) -> None:
        check_state(type(self).__name__, state, 1, ("log_factor", "error"))
        self._log_factor, self._error = state["log_factor"], state["error"]


class Budget(Feedback):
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
    _holds_omega = True

    def __init__(self, omega: float) -> None:
        self.omega = check_number("omega", omega, positive=True)

    def update(self, context: Context) -> float:
        omega = context.omega()
        return self._steer(2 * (omega - self.omega) / (abs(omega) + self.omega))

    def _is_on_target(self, mode: Mode, factor: float) -> bool:
        return mode.omega() <= 1.02 * self.omega

    def _drive(self, error: float) -> float:
        return math.tanh(error / 0.1)

    def __repr__(self) -> str:
        return f"Budget({self.omega:g})"
