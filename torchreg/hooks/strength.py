"""How a hook gets a λ for each term. Every kind of schedule becomes a `StrengthPolicy`."""

from collections.abc import Callable

from .._core.checks import State, StoredState, check_number
from .._core.optimizers.dispatch import Phase, Scaling
from .run import Run


class StrengthPolicy:
    """This one has no schedule, so the user sets its factor."""

    is_constant = True
    reads_whole_model = False
    label = ""  # part of the hook's description
    collapse_advice = "Lower the strength, or let schedule=torchreg.schedules.Auto(...) find it."
    run: Run
    _factor = 1.0

    def bind(self, run: Run) -> None:
        self.run = run

    def factor(self) -> float:
        return self._factor

    def set_factor(self, value: float) -> None:
        if not self.is_constant:
            raise ValueError("The schedule sets this handle's factor. Change penalty.strength instead.")
        self._factor = check_number("factor", value)

    def strengths(self) -> list[float]:
        factor = self.factor()
        return [factor * strength for strength in self.run.given]

    def is_idle(self, step: int) -> bool:
        """Whether this step needs nothing of the hook: no penalty, and no look at the run."""
        return False

    def before_step(self, scaling: Scaling) -> Phase | None:
        """The data's gradients are ready. It may return what to run just before the optimizer's update."""
        return None

    def after_step(self, scaling: Scaling) -> None: ...

    def is_on_target(self) -> bool:
        """Whether the weights have reached the schedule's goal, if it has one."""
        return True

    def finish(self) -> None: ...

    def pulls(self) -> dict[str, float] | None:
        """By term, if it measures them itself."""
        return None

    def report(self) -> list[str]:
        return []

    def handle_state(self) -> State:
        """Its share of the handle's state."""
        return {"factor": self._factor, "controller": None}

    def load_handle_state(self, state: StoredState) -> None:
        self._factor = check_number("The state's factor", state["factor"])


class ByStep(StrengthPolicy):
    is_constant = False

    def __init__(self, schedule: Callable[[int], float]) -> None:
        self._schedule = schedule

    def factor(self) -> float:
        step = self.run.hook.step
        return check_number(f"The schedule's factor at step {step}", self._schedule(step))
