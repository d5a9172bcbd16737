"""What `attach` and `constrain` return."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._checks import check_count, check_state
from .._memory import Effort, estimating
from .._models import Model, as_model, refuse_deepspeed
from .._penalty import Penalty
from .._tensors import share_of_zeros
from .deferred import Deferred
from .dispatch import Dispatcher, Scaling, unwrap_optimizer
from .plan import Plan, is_weight_sum

_FORMAT = 1


class NoWeightsHeld(ValueError):
    """The optimizer holds none of the selected weights."""


class Handle:
    """A penalty or a constraint at work on an optimizer. As a context manager, it removes itself on exit."""

    def __init__(self, penalty: Penalty, model: Model, optimizer: Optimizer, kind: str) -> None:
        check_penalty(penalty)
        refuse_deepspeed(model)
        self._penalty, self._model, self._kind = penalty, as_model(model), kind
        self._optimizer = unwrap_optimizer(optimizer)
        self._dispatcher = Dispatcher.of(self._optimizer)
        self._step = 0
        self._maybe_taken: Deferred | None = None
        self._needs_backward = False  # Lightning steps the optimizer even for a batch that it has skipped
        self._plan = self._make_plan([term for _, term in penalty._terms()])
        for term in self._plan.terms:
            term._check(self._model)

    @property
    def step(self) -> int:
        """The optimizer steps so far, without those that a GradScaler skipped."""
        if self._maybe_taken is not None:
            self._step += int(self._maybe_taken.read())
            self._maybe_taken = None
        return self._step

    @property
    def factor(self) -> float:
        """What the penalty's strength is multiplied by in the next step."""
        return 1.0

    @property
    def strength(self) -> float:
        """The λ in force: the penalty's strength times `factor`."""
        return self._penalty.strength * self.factor

    def remove(self) -> None:
        """Stops the hook. Calling it again does nothing."""
        self._dispatcher.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot that `torch.load(weights_only=True)` can read. Under FSDP2, call it on every rank."""
        estimates = {name: _snapshot(part._memory.of(self._model)) for name, part in self._parts().items()}
        return {"format": _FORMAT, "hook": self._describe(), "step": self.step, "estimates": estimates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a snapshot. Strengths and other arguments stay as they were given."""
        check_state("handle", state, _FORMAT, ("hook", "step", "estimates"))
        if state["hook"] != self._describe():
            raise ValueError(
                f"This state was saved by {state['hook']}, but this hook is {self._describe()}. "
                "Attach the same penalty in the same way, or start without the state."
            )
        step = check_count("The state's step", state["step"], minimum=0)
        self._load_own(state)
        self._step, self._maybe_taken = step, None
        for name, part in self._parts().items():
            kept = part._memory.of(self._model)
            kept.clear()
            kept.update(_snapshot(state["estimates"].get(name, {})))

    def __repr__(self) -> str:
        return f"Handle({self._describe()}, step={self.step}, strength={self.strength:g})"

    def _describe(self) -> str:
        return f"{' + '.join(type(term).__name__ for term in self._plan.terms)} ({self._kind})"

    def _parts(self) -> dict[str, Penalty]:
        return {name: part for name, part in self._penalty.named_modules() if isinstance(part, Penalty)}

    def _load_own(self, state: Mapping[str, Any]) -> None:
        """Loads a subclass's share of the state, or raises before changing anything."""

    def _make_plan(self, terms: list[Penalty]) -> Plan:
        plan = Plan(terms, self._model, self._optimizer)
        if plan.is_empty:
            raise NoWeightsHeld(
                f"{type(self._optimizer).__name__} holds none of the weights that {self._penalty} selects. "
                "Build the optimizer from this model's parameters, after sharding or replacing them, and "
                "check include, exclude, biases and norms."
            )
        self._adopt(plan)
        return plan

    def _adopt(self, plan: Plan) -> None:
        """Raises if the plan cannot work."""

    def _refresh(self) -> None:
        terms = [term for _, term in self._penalty._terms()]
        if not self._plan.is_current(terms, self._optimizer):
            self._plan = self._make_plan(terms)

    def _strengths(self) -> list[float]:
        """The λ in force for each term."""
        factor = self.factor
        return [factor * outer * term.strength for outer, term in self._penalty._terms()]

    @torch.no_grad()
    def _omegas(self) -> list[Tensor]:
        """Each term's Ω over this optimizer's weights. Measuring leaves the run as it would have been."""
        with estimating(Effort.PEEK):
            return [
                term._total(self._model, self._plan.weights(index))
                if is_weight_sum(term)
                else term.omega(self._model)
                for index, term in enumerate(self._plan.terms)
            ]

    @torch.no_grad()
    def _sparsity(self) -> float:
        return share_of_zeros([weight.tensor for weight in self._plan.weights()])

    # The phases of a step, in the order in which the dispatcher calls them.

    def _begin_step(self) -> bool:
        if self._needs_backward and all(
            p.grad is None for g in self._optimizer.param_groups for p in g["params"]
        ):
            return False
        self._refresh()
        return True

    def _add_value(self, loss: Any) -> Any:
        return loss

    def _add_gradient(self, scaling: Scaling) -> None: ...

    def _decay(self, scaling: Scaling) -> None: ...

    def _shrink(self, scaling: Scaling) -> None: ...

    def _project(self) -> None: ...

    def _end_step(self, scaling: Scaling) -> None:
        if isinstance(scaling.taken, Tensor):
            self._step, self._maybe_taken = self.step, Deferred(scaling.taken)
        else:
            self._step += 1


def check_penalty(penalty: object) -> None:
    if not isinstance(penalty, Penalty):
        hint = (
            " A penalty that needs data can only be a term of the loss."
            if isinstance(penalty, nn.Module)
            else ""
        )
        raise TypeError(
            "The first argument must be a Penalty such as torchreg.L2(1e-4), not a "
            f"{type(penalty).__name__}.{hint}"
        )


def _snapshot(kept: Mapping[str, Mapping[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
    return {name: {key: tensor.clone() for key, tensor in state.items()} for name, state in kept.items()}
