"""The one protocol by which anything steers a hook's λ."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._core.checks import State, StoredState
from .._core.optimizers.dispatch import Phase, Scaling
from .modes import Mode
from .zeros import Masks


class Reach(NamedTuple):
    """What the built-in controllers see of their hook, beyond a `Context`."""

    controller: "Controller"  # the hook's own, which may have passed its context on
    mode: Mode
    masks: Masks


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a controller can see. Later releases may add fields.

    Attributes:
        step: The optimizer steps made so far.
        strength: The penalty's own, before the controller's factor.
        makes_zeros: Whether a proximal step can set weights to exactly zero.
        omega: Measures Ω now. The result is the same on every rank.
        sparsity: Measures the selected weights' share of exact zeros.
    """

    step: int
    strength: float
    makes_zeros: bool
    omega: Callable[[], float]
    sparsity: Callable[[], float]
    _reach: Reach | None = field(default=None, repr=False, compare=False)


class Controller(ABC):
    """A schedule that reacts to training. Each handle needs one of its own.

    To write one, define the four methods below. This one halves the strength whenever Ω has fallen by half:

    >>> import torch, torchreg
    >>> class Halving(torchreg.schedules.Controller):
    ...     def start(self, context):
    ...         self.factor, self.omega = 1.0, context.omega()
    ...         return self.factor
    ...
    ...     def update(self, context):
    ...         if (omega := context.omega()) <= self.omega / 2:
    ...             self.factor, self.omega = self.factor / 2, omega
    ...         return self.factor
    ...
    ...     def state_dict(self):
    ...         return {"factor": self.factor, "omega": self.omega}
    ...
    ...     def load_state_dict(self, state):
    ...         self.factor, self.omega = state["factor"], state["omega"]
    >>> w = torch.ones(1, requires_grad=True)
    >>> optimizer = torch.optim.SGD([w], lr=0.25)
    >>> handle = torchreg.attach(torchreg.L2(1.0), w, optimizer, schedule=Halving())
    >>> optimizer.step()
    >>> handle.strength
    0.5
    """

    @abstractmethod
    def start(self, context: Context) -> float:
        """The factor for the first step. Called when the hook is attached."""

    @abstractmethod
    def update(self, context: Context) -> float:
        """The factor for the next step. Called after each optimizer step."""

    @abstractmethod
    def state_dict(self) -> State:
        """Everything that `update` remembers, as numbers, strings and tensors."""

    @abstractmethod
    def load_state_dict(self, state: StoredState) -> None:
        """Continues from a `state_dict()`. Called after `start`."""

    # The built-in controllers also override some of these.

    _sets_each_term = False  # from gradients of the whole model, so that the factor is only their mean
    _holds_omega = False  # so no weight may be rescaled afterwards
    _collapse_advice = "Lower the strength, or let schedule=torchreg.schedules.Auto(...) find it."

    def _strengths(self, mode: Mode, factor: float) -> list[float]:
        return [factor * strength for strength in mode.given]

    def _strengths_before(self, mode: Mode, factor: float, step: int) -> list[float]:
        """Fixed strengths that stand for those which led to this step."""
        return self._strengths(mode, factor)

    def _should_fade(self, acting: list[str]) -> bool:
        """Whether a run that repeats these terms ends better if they fall to 0."""
        return False

    def _is_idle(self, step: int) -> bool:
        """Whether this step needs nothing of the hook: no penalty, and no look at the run."""
        return False

    def _has_news(self, step: int) -> bool:
        """Whether `update` is needed after this step. Asking if a GradScaler took it makes the host wait."""
        return True

    def _before_step(self, mode: Mode, scaling: Scaling) -> Phase | None:
        """The data's gradients are ready. It may return what to run just before the optimizer's update."""
        return None

    def _is_on_target(self, mode: Mode, factor: float) -> bool:
        return True

    def _pulls(self) -> dict[str, float] | None:
        """By term, if it measures them itself."""
        return None

    def _report(self, factor: float) -> list[str]:
        return []

    def _finish(self, step: int, factor: float) -> None:
        return None


class Unsteered(Controller):
    """Stands in where the user or a function of the step sets the factor."""

    def start(self, context: Context) -> float:
        return 1.0

    update = start

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: StoredState) -> None: ...


Schedule = Controller | Callable[[int], float]


def check_schedule(schedule: object) -> None:
    if isinstance(schedule, type) or not (callable(schedule) or isinstance(schedule, Controller | None)):
        raise TypeError(
            f"schedule is {schedule!r}. Pass a function of the step, such as torchreg.schedules.Linear(0, 1, "
            "steps=100)."
        )
