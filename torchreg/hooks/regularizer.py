"""`attach`: a penalty applied by the optimizer's step."""

import warnings

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.checks import State, StoredState, check_choice, check_state
from .._core.kernels.device import is_capturing
from .._core.model.wrappers import Model
from .._core.optimizers.dispatch import Scaling
from .._core.stored import FORMAT, owner_of
from .._core.tensors import Scalar, outside_autograd
from ..penalties.base import Penalty
from ..penalties.lowering import check_penalty
from ..schedules import Auto
from .collapse import CollapseMonitor
from .controller import Schedule, check_schedule, policy_of
from .gradient_cache import GradientCache
from .handle import Handle
from .modes import Decoupled, Gradient
from .penalty_hook import PenaltyHook
from .plan import Plan, omega
from .proximal import Proximal
from .replicas import Replicas
from .run import HookRun

MODES = {mode.name: mode for mode in (Gradient, Decoupled, Proximal)}


def attach(
    penalty: Penalty,
    model: Model,
    optimizer: Optimizer,
    *,
    mode: str = "gradient",
    schedule: Schedule | None = None,
    precondition: bool = True,
    compile: bool = False,
) -> Handle:
    """Applies the penalty in every `optimizer.step()`, to the weights that this optimizer holds.

    Args:
        penalty: What to add to the loss.
        model: The module, or a tensor or an iterable of tensors.
        optimizer: Any optimizer, also as Lightning, Fabric or Accelerate wrap it.
        mode: "gradient" adds λ∇Ω to the gradients. "decoupled" subtracts lr·λ∇Ω from the weights, as AdamW
            does. "proximal" reaches the minimiser of loss + λΩ with its exact zeros.
        schedule: Multiplies the strength: any `step -> float` callable, or a `schedules.Controller`.
        precondition: In proximal mode, False shrinks by the plain learning rate. That works with any
            optimizer, but is exact only for SGD without momentum.
        compile: Fuses a penalty's update with torch.compile, which makes the first step slow. It warns
            where it cannot, as for `SpectralNorm`.

    Raises:
        ValueError: The optimizer holds none of the selected weights, or the mode cannot work with this
            penalty, optimizer or model. The message names the way out, and nothing is attached.

    >>> import torch, torchreg
    >>> w = torch.ones(1, requires_grad=True)
    >>> optimizer = torch.optim.SGD([w], lr=0.1)
    >>> handle = attach(torchreg.L2(0.25), w, optimizer)
    >>> optimizer.step()
    >>> w.data
    tensor([0.9500])
    """
    return Handle(Regularizer(penalty, model, optimizer, mode, schedule, precondition, compile))


def check_options(penalty: Penalty, mode: str, schedule: Schedule | None) -> None:
    check_penalty(penalty)
    check_choice("mode", mode, MODES)
    check_schedule(schedule)


class Regularizer(PenaltyHook):
    """The mode applies the penalty, and the steering gives each term's λ."""

    def __init__(
        self,
        penalty: Penalty,
        model: Model,
        optimizer: Optimizer,
        mode: str,
        schedule: Schedule | None,
        precondition: bool,
        compile: bool,
    ) -> None:
        check_options(penalty, mode, schedule)
        super().__init__(penalty, model, optimizer, compile)
        self.mode = MODES[mode](self.optimizer, precondition, Replicas(self.model))
        self.writes_weights = self.mode.assumption is not None
        self._run, self._collapse = (
            HookRun(self, self.mode),
            CollapseMonitor(self.model, isinstance(schedule, Auto)),
        )
        self.start()
        self._policy = policy_of(schedule, self._run)
        self._reads_all = isinstance(schedule, Auto) or not all(p.term.is_by_site for p in self.plan.parts)
        self.mode.replicas.forget()  # a controller may have measured Ω, and DDP may yet wrap the model
        self.plan.set_strengths(self.strengths())
        if idle := [part.kind for part in self.plan.parts if compile and not part.term.compiles]:
            warnings.warn(
                f"compile=True cannot serve {' or '.join(idle)}, which runs without it.", stacklevel=3
            )
        self.listen(self.mode.assumption)

    def strengths(self) -> list[float]:
        return self._policy.strengths()

    def metrics(self) -> dict[str, float]:
        return super().metrics() | self._policy.metrics()

    def report(self) -> list[str]:
        terms = [
            f"{part.name}: λ = {strength:.3g}." if strength else f"{part.name}: off."
            for part, strength in zip(self.plan.parts, self.strengths(), strict=True)
        ]
        decay = max(group.get("weight_decay") or 0 for group in self.optimizer.param_groups)
        own = [f"This is on top of the optimizer's weight_decay of {float(decay):g}."] if decay else []
        return [*super().report(), " ".join(terms + own), *self._policy.report()]

    def factor(self) -> float:
        if self.lowering.summands() != self.plan.summands:
            self.refresh()
        return self._policy.factor()

    def set_factor(self, value: float) -> None:
        self._policy.set_factor(value)

    def describe(self) -> str:
        return f"{self.plan.kinds} ({self.mode.name}){self._policy.label}"

    def sparsity(self) -> float:
        """With a prox over whole channels, it counts those, or their MACs."""
        with outside_autograd():
            if not (groups := self.plan.channel_groups()):
                return super().sparsity()
            return sum(g.tally.of(g.magnitudes == 0) for g in groups) / sum(g.tally.total for g in groups)

    def remove(self) -> None:
        if self in self.dispatcher.listeners:
            super().remove()
            if self._run.masks is not None:
                self._run.masks.remove()
            self._policy.finish()
            self._collapse.finish()

    def masks(self) -> dict[str, Tensor]:
        return {} if self._run.masks is None else self._run.masks.masks()

    def state_dict(self) -> State:
        state = super().state_dict() | self._policy.state_dict()
        state["residuals"] = self.mode.residuals.state_dict()
        if self._run.masks is not None:
            state["zeros"] = self.masks()
        return state | ({"held": reused} if (reused := self.mode.reused.state_dict()) else {})

    def _load(self, state: StoredState) -> None:
        check_state("handle", state, FORMAT, ("factor", "controller", "residuals"))
        self.refresh()
        for name, residual in state["residuals"].items():
            if name.removeprefix("#") in self.plan.named:
                owner_of(name.removeprefix("#"), residual, self.plan.named)
        masks = self._run.loaded_masks(state["zeros"]) if "zeros" in state else None
        reused = GradientCache.loaded(state.get("held", {}), self.plan)
        self._policy.load_state_dict(state)
        self._run.replace_masks(masks)
        self.mode.reused = reused
        self.mode.residuals.load_state_dict(state["residuals"])
        super()._load(state)

    def _adopt(self, plan: Plan) -> None:
        self.mode.adopt(plan)
        self._collapse.adopt(plan, self.mode.shrunk)
        for other in self.dispatcher.listeners:
            if other is not self and isinstance(other, Regularizer) and other.mode.shrunk & self.mode.shrunk:
                raise ValueError(
                    f"{other.penalty} already takes a proximal step on these weights, and two such steps do "
                    'not add up. Remove it, attach one sum of both, or use mode="gradient" for one of them.'
                )

    def begin_step(self, scaling: Scaling) -> bool:
        if self.is_acting and self._policy.is_idle() and not is_capturing(self.plan.parameters[0]):
            super().end_step(scaling)  # it only counts the step
            return False
        if not super().begin_step(scaling):
            return False
        if is_capturing(self.plan.parameters[0]) and not (
            self._policy.is_constant and all(part.term.every == 1 for part in self.plan.parts)
        ):
            raise RuntimeError(
                "A CUDA graph would replay this step's λ and gradient forever. Leave out schedule= and "
                "every=, or run optimizer.step() outside the graph."
            )
        if self._reads_all and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "This optimizer steps inside backward, where other weights have moved already and other "
                f"gradients are missing, and {self.describe()} reads the whole model. Use a penalty on each "
                "weight alone with a fixed strength, or one optimizer that steps after backward."
            )
        self.mode.step = self.step
        self._policy.before_step(scaling.gradient_scale)
        self.plan.set_strengths(self.strengths())
        return True

    def add_value(self, loss: Scalar) -> Scalar:
        sign = -1 if self.optimizer.param_groups[0].get("maximize") else 1
        with self.unrounded():
            for part, strength in zip(self.plan.parts, self.plan.strengths, strict=True):
                if self.mode.through_gradient(part.term):
                    loss = loss + sign * strength * omega(part)
        return loss

    def add_gradient(self, scaling: Scaling) -> None:
        with self.unrounded():
            self.mode.add_gradient(scaling)

    def before_update(self, scaling: Scaling) -> None:
        with self.unrounded():
            self.mode.before_update(scaling)
        self._policy.before_update()

    def after_update(self, scaling: Scaling) -> None:
        with self.unrounded(), self._run.around_update():
            self.mode.after_update(scaling)

    def end_step(self, scaling: Scaling) -> None:
        super().end_step(scaling)
        self._collapse.after_step()
        self._policy.after_step(scaling.taken)
