"""What `attach` and `constrain` share: a penalty, and a plan that follows the model and the optimizer."""

from contextlib import AbstractContextManager

from torch.optim import Optimizer

from .._core.checks import State, StoredState
from .._core.model.wrappers import Model
from .._core.optimizers.dispatch import Scaling
from .._core.tensors import full_precision, outside_autograd, share_of_zeros
from ..penalties.base import Penalty
from ..penalties.lowering import Lowering
from .hook import Hook, NoWeights, StillFrozen
from .plan import Plan, omega


class PenaltyHook(Hook):
    """A subclass calls `start` when `_adopt` can run."""

    def __init__(self, penalty: Penalty, model: Model, optimizer: Optimizer, compile: bool = False) -> None:
        super().__init__(model, optimizer)
        self.penalty, self.lowering = penalty, Lowering(penalty, self.model, compile)

    def start(self) -> None:
        self.plan = self._make_plan()
        self.lowering.check()

    @property
    def strength(self) -> float:
        return self.penalty.strength * self.factor()

    def strengths(self) -> list[float]:
        """The λ in force for each part."""
        return self.lowering.strengths()

    def _make_plan(self) -> Plan:
        plan = Plan(self.lowering, self.model, self.optimizer)
        if plan.is_empty:
            raise (StillFrozen if plan.has_frozen else NoWeights)(
                f"{type(self.optimizer).__name__} holds none of the weights that {self.penalty} selects. "
                "Build the optimizer from this model's parameters, after sharding or replacing them, and "
                "check include, exclude, biases and norms."
            )
        self._adopt(plan)
        return plan

    def _adopt(self, plan: Plan) -> None:
        """Raises if the plan cannot work."""

    def refresh(self) -> None:
        if not self.plan.is_current():
            self.plan = self._make_plan()

    def unrounded(self) -> AbstractContextManager[object]:
        return full_precision(self.plan.parameters[0].device)

    def sparsity(self) -> float:
        with outside_autograd():
            return share_of_zeros(self.plan.weights())

    def metrics(self) -> dict[str, float]:
        with outside_autograd(), self.unrounded():
            self.refresh()
            values = {"sparsity": self.sparsity()}
            for part, strength in zip(self.plan.parts, self.strengths(), strict=True):
                values[f"{part.name}/value"] = strength * omega(part).item()
                values[f"{part.name}/strength"] = strength
        return values

    def state_dict(self) -> State:
        return super().state_dict() | {"estimates": self.lowering.state_dict()}

    def _load(self, state: StoredState) -> None:
        self.lowering.load_state_dict(state["estimates"])

    def begin_step(self, scaling: Scaling) -> bool:
        if self.is_acting:
            self.refresh()
        return self.is_acting
