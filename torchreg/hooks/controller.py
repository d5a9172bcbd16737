"""Schedules that react to training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from .._core.checks import State, StoredState, check_number
from .._core.optimizers.dispatch import Scaling
from .run import Run
from .strength import ByStep, StrengthPolicy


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
    _run: Run | None = field(default=None, repr=False, compare=False)  # for the built-in controllers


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

    def _is_on_target(self, run: Run) -> bool:
        return True

    def _policy(self) -> StrengthPolicy:
        return ByController(self)


class ByController(StrengthPolicy):
    is_constant = False

    def __init__(self, controller: Controller) -> None:
        self._controller, self.label = controller, f" with {type(controller).__name__}"

    def bind(self, run: Run) -> None:
        self.run = run
        self._ask(self._controller.start)

    def _ask(self, question: Callable[[Context], float]) -> None:
        run = self.run
        context = Context(
            step=run.hook.step,
            strength=run.strength,
            makes_zeros=any(run.mode.makes_zeros),
            omega=run.omega,
            sparsity=lambda: run.mode.plan.sparsity(),
            _run=run,
        )
        self._factor = check_number("The controller's factor", question(context))

    def after_step(self, scaling: Scaling) -> None:
        if scaling.taken and self.run.strength:
            self._ask(self._controller.update)

    def is_on_target(self) -> bool:
        return self._controller._is_on_target(self.run)

    def handle_state(self) -> State:
        return super().handle_state() | {"controller": self._controller.state_dict()}

    def load_handle_state(self, state: StoredState) -> None:
        check_number("The state's factor", state["factor"])
        self._controller.load_state_dict(state["controller"])
        super().load_handle_state(state)


Schedule = Controller | Callable[[int], float]


def check_schedule(schedule: object) -> None:
    if isinstance(schedule, type) or not (
        schedule is None or callable(schedule) or isinstance(schedule, Controller)
    ):
        raise TypeError(
            f"schedule is {schedule!r}. Pass a function of the step, such as torchreg.schedules.Linear(0, 1, "
            "steps=100)."
        )


def policy_of(schedule: Schedule | None) -> StrengthPolicy:
    if isinstance(schedule, Controller):
        return schedule._policy()
    return StrengthPolicy() if schedule is None else ByStep(schedule)
