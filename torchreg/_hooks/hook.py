"""A penalty at work on an optimizer. Users see it through a `Handle`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from .._checks import check_count, check_state
from .._model.wrappers import Model, as_model, refuse_deepspeed
from .._optimizers.dispatch import Dispatcher, Scaling
from .._optimizers.families import warn_of_assumptions
from .._optimizers.wrappers import unwrap_optimizer
from .._penalties.base import Penalty
from .._penalties.lowering import Lowering, check_penalty
from .._tensors import Scalar, full_precision, outside_autograd, share_of_zeros
from .deferred import Deferred
from .plan import Plan, omega

_FORMAT = 1


class NoWeightsHeld(ValueError):
    """The optimizer holds none of the selected weights."""


class Hook:
    """A subclass calls `start` and `listen` once it is set up, and overrides the phases that it acts in."""

    def __init__(self, penalty: Penalty, model: Model, optimizer: Optimizer, compile: bool = False) -> None:
        check_penalty(penalty)
        refuse_deepspeed(model)
        self.penalty, self.model, self._stack = penalty, as_model(model), unwrap_optimizer(optimizer)
        self.optimizer, self.writes_weights = self._stack.core, True
        self.dispatcher = Dispatcher.of(self.optimizer)
        self.paused = False
        self._lowering = Lowering(penalty, self.model, compile)
        self._step = 0
        self._maybe_taken: Deferred | None = None

    def start(self) -> None:
        self.plan = self._make_plan()
        self._lowering.check()

    def listen(self, assumption: str | None) -> None:
        """The last part of attaching. `assumption` is as in `warn_of_assumptions`."""
        warn_of_assumptions(self._stack, assumption)
        self.dispatcher.add(self, self._stack.wrappers)

    def remove(self) -> None:
        self.dispatcher.remove(self)

    @property
    def step(self) -> int:
        if self._maybe_taken is not None:
            self._step += int(self._maybe_taken.read())
            self._maybe_taken = None
        return self._step

    @property
    def strength(self) -> float:
        return self.penalty.strength * self.factor()

    def factor(self) -> float:
        return 1.0

    def set_factor(self, value: float) -> None:
        raise AttributeError(
            "Only a handle from attach has a factor to set. Change penalty.strength instead."
        )

    def strengths(self) -> list[float]:
        """The λ in force for each part."""
        factor = self.factor()
        return [factor * strength for strength in self._lowering.strengths()]

    def action(self) -> str:
        """What it does with the penalty. Stored states carry this text."""
        raise NotImplementedError

    def describe(self) -> str:
        return f"{' + '.join(part.kind for part in self.plan.parts)} {self.action()}"

    def _make_plan(self) -> Plan:
        plan = Plan(self._lowering, self.model, self.optimizer)
        if plan.is_empty:
            raise NoWeightsHeld(
                f"{type(self.optimizer).__name__} holds none of the weights that {self.penalty} selects. "
                "Build the optimizer from this model's parameters, after sharding or replacing them, and "
                "check include, exclude, biases and norms."
            )
        self._adopt(plan)
        return plan

    def _adopt(self, plan: Plan) -> None:
        """Raises if the plan cannot work."""

    def _refresh(self) -> None:
        if not self.plan.is_current():
            self.plan = self._make_plan()

    def _unrounded(self) -> AbstractContextManager[object]:
        return full_precision(self.plan.parameters[0].device)

    def sparsity(self) -> float:
        with outside_autograd():
            return share_of_zeros(self.plan.weights())

    def metrics(self) -> dict[str, float]:
        with outside_autograd(), self._unrounded():
            self._refresh()
            values = {"sparsity": self.sparsity()}
            for part, strength in zip(self.plan.parts, self.strengths(), strict=True):
                values[f"{part.name}/value"] = strength * omega(part).item()
                values[f"{part.name}/strength"] = strength
        return values

    def state_dict(self) -> dict[str, Any]:
        estimates = self._lowering.state_dict()
        return {"format": _FORMAT, "hook": self.describe(), "step": self.step, "estimates": estimates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state("handle", state, _FORMAT, ("hook", "step", "estimates"))
        if state["hook"] != self.describe():
            raise ValueError(
                f"This state was saved by {state['hook']}, but this hook is {self.describe()}. "
                "Attach the same penalty in the same way, or start without the state."
            )
        step = check_count("The state's step", state["step"], minimum=0)
        self._load_own(state)
        self._step, self._maybe_taken = step, None
        self._lowering.load_state_dict(state["estimates"])

    def _load_own(self, state: Mapping[str, Any]) -> None:
        """Loads a subclass's share of the state, or raises before changing anything."""

    # The phases of a step, as the dispatcher's `Listener` has them.

    def begin_step(self, scaling: Scaling) -> bool:
        if not self.paused:
            self._refresh()
        return not self.paused

    def add_value(self, loss: Scalar) -> Scalar:
        return loss

    def add_gradient(self, scaling: Scaling) -> None: ...

    def before_update(self, scaling: Scaling) -> None: ...

    def after_update(self, scaling: Scaling) -> None: ...

    def project(self) -> None: ...

    def end_step(self, scaling: Scaling) -> None:
        if isinstance(scaling.taken, torch.Tensor):
            self._step, self._maybe_taken = self.step, Deferred(scaling.taken)
        else:
            self._step += 1
