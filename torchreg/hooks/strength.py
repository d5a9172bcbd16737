"""How a hook gets a λ for each term. Every kind of schedule is adapted to a `Steering`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from .._core.checks import State, StoredState, check_number
from .._core.model.wrappers import Resolved
from .._core.tensors import Scalar
from .._core.terms.term import Groups


class Run(Protocol):
    """What a hook shows its steering."""

    runner: Resolved  # the model as it is called, which may be compiled
    optimizer: Optimizer
    is_decoupled: bool

    @property
    def step(self) -> int: ...

    @property
    def strength(self) -> float:
        """The penalty's own."""

    def makes_zeros(self) -> list[bool]:
        """For each term, whether its proximal step does."""

    @property
    def replicas(self) -> ProcessGroup | None:
        """The ranks that have a copy of the model, where a wrapper says so."""

    def given_strengths(self) -> dict[str, float]:
        """By the term's name, its λ before any schedule."""

    def omega(self) -> float: ...

    def sparsity(self) -> float: ...

    def penalised(self) -> list[Tensor]:
        """Every parameter that some term can move."""

    def omega_gradients(self, term: int) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Some parameters at a time, with a term's ∇Ω for them. It leaves the run as it would have been."""

    def aim_at(self, fraction: float) -> None:
        """Prepares for a λ that rises until that share is zero. Raises if it is out of reach."""

    def groups(self) -> list[Groups]:
        """All that the proximal step can set to zero."""

    def shrunk(self) -> list[Tensor]:
        """The parameters that get a proximal step."""

    def wrap_proximal_step(self, wrapper: Callable[[], AbstractContextManager[None]]) -> None: ...

    def start_masks(self, masks: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Zeroes the flagged entries of each weight, and keeps them zero."""

    @property
    def has_masks(self) -> bool: ...


class StrengthPolicy:
    """It reads the run and gives a λ for each term. This one has no schedule, so the user sets its factor."""

    is_constant = True
    label = ""  # part of the hook's description

    def __init__(self, run: Run) -> None:
        self.run, self._factor = run, 1.0

    def factor(self) -> float:
        return self._factor

    def set_factor(self, value: float) -> None:
        if not self.is_constant:
            raise ValueError("The schedule sets this handle's factor. Change penalty.strength instead.")
        self._factor = check_number("factor", value)

    def strengths(self) -> list[float]:
        factor = self.factor()
        return [factor * strength for strength in self.run.given_strengths().values()]

    def is_idle(self) -> bool:
        """Whether this step needs nothing of the hook: no penalty, and no look at the run."""
        return False

    def before_step(self, gradient_scale: Scalar) -> None:
        """The data's gradients are ready, and no penalty has acted on them."""

    def before_update(self) -> None:
        """Only the optimizer's update, and any proximal step, are still to come."""

    def after_step(self, taken: Scalar) -> None:
        """`taken` is 0 if the optimizer has skipped the step."""

    def finish(self) -> None: ...

    def metrics(self) -> dict[str, float]:
        return {}

    def report(self) -> list[str]:
        return []

    def state_dict(self) -> State:
        return {"factor": self._factor, "controller": None}

    def load_state_dict(self, state: StoredState) -> None:
        self._factor = check_number("The state's factor", state["factor"])


class ByStep(StrengthPolicy):
    is_constant = False

    def __init__(self, run: Run, schedule: Callable[[int], float]) -> None:
        super().__init__(run)
        self._schedule = schedule

    def factor(self) -> float:
        return check_number(f"The schedule's factor at step {self.run.step}", self._schedule(self.run.step))
