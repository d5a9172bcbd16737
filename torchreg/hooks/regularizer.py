"""`attach`: a penalty applied by the optimizer's step."""

import warnings
from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.checks import State, StoredState, check_choice, check_number, check_state
from .._core.handle import Handle
from .._core.hook import Hook
from .._core.kernels.device import is_capturing
from .._core.model.wrappers import Model
from .._core.optimizers.dispatch import Limits, Phase, Phases, Scaling
from .._core.stored import FORMAT, owner_of
from ..penalties.base import Penalty, check_penalty
from . import advice
from .collapse import CollapseMonitor
from .controller import Context, Controller, Reach, Schedule, Unsteered, check_schedule
from .decoupled import Cautious, Decoupled
from .gradient_cache import GradientCache
from .modes import Mode
from .plan import Plan
from .proximal import Proximal
from .zeros import Masks

MODES = {mode.name: mode for mode in (Mode, Decoupled, Proximal)}


def attach(
    penalty: Penalty,
    model: Model,
    optimizer: Optimizer,
    *,
    mode: str = "gradient",
    schedule: Schedule | None = None,
    precondition: bool = True,
    compile: bool = False,
    cautious: bool = False,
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
        cautious: In decoupled mode, applies the penalty only to the weights that the optimizer's own step
            moves the same way, or not at all. It holds one more copy of the selected weights.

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
    return Handle(Regularizer(penalty, model, optimizer, mode, schedule, precondition, compile, cautious))


def check_options(penalty: Penalty, mode: str, schedule: Schedule | None, cautious: bool) -> None:
    check_penalty(penalty)
    check_choice("mode", mode, MODES)
    check_schedule(schedule)
    if cautious and mode != "decoupled":
        raise ValueError(
            f'cautious=True needs a step apart from the optimizer\'s. Use mode="decoupled", not "{mode}".'
        )


_attached: "WeakSet[Regularizer]" = WeakSet()


class Regularizer(Hook):
    """The plan says which term has which weights, the controller gives each λ, and the mode applies them."""

    plan: Plan
    schedule: Schedule | None

    def __init__(
        self,
        penalty: Penalty,
        model: Model,
        optimizer: Optimizer,
        mode: str,
        schedule: Schedule | None,
        precondition: bool = True,
        compile: bool = False,
        cautious: bool = False,
    ) -> None:
        check_options(penalty, mode, schedule, cautious)
        if isinstance(schedule, Controller) and any(other.schedule is schedule for other in _attached):
            raise ValueError(
                f"{schedule!r} already steers another hook. Give each hook a controller of its own."
            )
        super().__init__(model, optimizer)
        self.penalty, self.schedule = penalty, schedule
        self.controller = schedule if isinstance(schedule, Controller) else Unsteered()
        self.mode = (Cautious if cautious else MODES[mode])(self.optimizer, precondition, self.replicas)
        self._masks = Masks(self)
        self._collapse = CollapseMonitor(self.model, self.controller._collapse_advice)
        self._idle = Phases(end_step=self.count_step)
        # A gradient that has the penalty's in it, and its version.
        self._added_to: tuple[int, int] | None = None
        self._adopt(Plan(penalty, self.model, self.optimizer, compile))
        penalty._check(self.model)
        self._ask(self.controller.start)
        self.replicas.forget()  # a controller may have measured Ω, and DDP may yet wrap the model
        self.plan.set_strengths(self.strengths())
        if idle := [part.kind for part in self.plan.parts if compile and not part.term.compiles]:
            kinds = " or ".join(idle)
            warnings.warn(f"compile=True cannot serve {kinds}, which runs without it.", stacklevel=3)
        self.listen(self.mode.assumption)
        if isinstance(schedule, Controller):
            self.dispatcher.add(self._masks, [])
        _attached.add(self)

    def _ask(self, question: Callable[[Context], float]) -> None:
        context = Context(
            step=self.step,
            strength=self.penalty.strength,
            makes_zeros=any(self.mode.makes_zeros),
            omega=self.mode.omega,
            sparsity=lambda: self.plan.sparsity(),
            _reach=Reach(self.controller, self.mode, self._masks),
        )
        self._factor = check_number("The controller's factor", question(context))

    def _adopt(self, plan: Plan) -> None:
        """Raises if the plan cannot work."""
        self.mode.adopt(plan)
        self._collapse.adopt(plan, self.mode.shrunk)
        for other in self.dispatcher.listeners:
            if other is not self and isinstance(other, Regularizer) and other.mode.shrunk & self.mode.shrunk:
                raise ValueError(
                    f"{other.penalty} already takes a proximal step on these weights, and two such steps do "
                    'not add up. Remove it, attach one sum of both, or use mode="gradient" for one of them.'
                )
        self.plan, self.mode.given = plan, plan.given_strengths() or []
        self.written = set(plan.weights()) if self.mode.assumption else set()
        self._phases = self.mode.phases()._replace(end_step=self._end_step)

    def _refresh(self) -> None:
        if (given := self.plan.given_strengths()) is None:
            self._adopt(self.plan.renewed())
        else:
            self.mode.given = given

    def begin_step(self, scaling: Scaling) -> Phases | None:
        if not self.is_acting:
            return None
        if (self.schedule is not None or self.mode.is_caching) and is_capturing(self.plan.parameters[0]):
            raise RuntimeError(
                "A CUDA graph would replay this step's λ and gradient forever. Leave out schedule= and "
                "every=, or run optimizer.step() outside the graph."
            )
        step = self.step
        if self.controller._is_idle(step):
            return self._idle
        self._refresh()
        reads_all = self.controller._sets_each_term or self.plan.reads_whole_model
        if reads_all and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "This optimizer steps inside backward, where other weights have moved already and other "
                f"gradients are missing, and {self.describe()} reads the whole model. Use a penalty on each "
                "weight alone with a fixed strength, or one optimizer that steps after backward."
            )
        self.mode.step = step
        before_update = self.controller._before_step(self.mode, scaling)
        self.plan.set_strengths(self.controller._strengths(self.mode, self._scheduled()))
        phases = self._phases
        fills_cache = self.mode.is_caching and not self.controller._sets_each_term
        if step % self.mode.period or not (any(self.plan.strengths) or fills_cache):
            phases = Phases(end_step=self._end_step)  # while λ is 0, no bit changes
        if before_update is None:
            return phases
        return phases._replace(before_update=_in_turn(phases.before_update, before_update))

    def _end_step(self, scaling: Scaling) -> None:
        self.count_step(scaling)
        if self._phases.add_gradient is not None:
            self._added_to = self._gradient_version()
        self._collapse.after_step()
        is_asked = self.schedule is self.controller and self.controller._has_news(self.mode.step + 1)
        if is_asked and scaling.taken and self.penalty.strength:
            self._ask(self.controller.update)

    def _gradient_version(self) -> tuple[int, int] | None:
        gradient = self.plan.parameters[0].grad
        return None if gradient is None else (id(gradient), gradient._version)

    @property
    def strength(self) -> float:
        return self.penalty.strength * self.factor()

    def strengths(self) -> list[float]:
        """The λ in force for each term."""
        self._refresh()
        return self.controller._strengths(self.mode, self._scheduled())

    def _scheduled(self) -> float:
        if self.schedule is None or isinstance(self.schedule, Controller):
            return self._factor
        return check_number(f"The schedule's factor at step {self.step}", self.schedule(self.step))

    def factor(self) -> float:
        if self.controller._sets_each_term:
            return sum(self.strengths()) / (sum(self.mode.given) or 1)
        return self._scheduled()

    def set_factor(self, value: float) -> None:
        if self.schedule is not None:
            raise ValueError("The schedule sets this handle's factor. Change penalty.strength instead.")
        self._factor = check_number("factor", value)

    def limits(self) -> Limits:
        has_target = any(getattr(penalty, "target", None) is not None for penalty in self.plan.summands)
        return Limits(
            are_met=self.controller._is_on_target(self.mode, self._factor),
            makes_zeros=bool(self.mode.shrunk),
            bounded=set(self.plan.penalised if has_target or self.controller._holds_omega else ()),
        )

    def describe(self) -> str:
        label = f" with {type(self.schedule).__name__}" if self.schedule is self.controller else ""
        return f"{self.plan.kinds} ({self.mode.name}){label}"

    def metrics(self) -> dict[str, float]:
        strengths = self.strengths()
        return self.plan.metrics(strengths) | {f"{name}/pull": pull for name, pull in self._pulls().items()}

    def _pulls(self) -> dict[str, float]:
        if (own := self.controller._pulls()) is not None:
            return own
        return advice.pulls(self.mode, self.strengths(), self._added_to == self._gradient_version())

    def report(self) -> list[str]:
        strengths = self.strengths()
        lines = [*super().report(), advice.strengths_in_words(self.mode, strengths)]
        lines += self.controller._report(self._factor)
        if self.schedule is None and self.step and advice.can_measure_alone(self.mode):
            lines += advice.too_weak(self._pulls())
        return lines

    def call_to_paste(self, step: int | None) -> list[str]:
        strengths = self.strengths()
        if step is not None:
            strengths = self.controller._strengths_before(self.mode, self._scheduled(), step)
        acting = [name for name, strength in zip(self.plan.names, strengths, strict=True) if strength]
        fading_steps = self.step if self.controller._should_fade(acting) else 0
        return advice.call_to_paste(self.mode, strengths, step is not None, fading_steps)

    def remove(self) -> None:
        if self in self.dispatcher.listeners:
            _attached.discard(self)
            self.dispatcher.remove(self._masks)
            super().remove()
            self.controller._finish(self.step, self._factor)
            self._collapse.finish()

    def masks(self) -> dict[str, Tensor]:
        return self._masks.masks()

    def state_dict(self) -> State:
        state = super().state_dict() | {"factor": self._factor}
        state["controller"] = self.controller.state_dict() if self.schedule is self.controller else None
        state |= {"estimates": self.plan.estimates_state(), "residuals": self.mode.residuals.state_dict()}
        if self._masks.is_holding:
            state["zeros"] = self.masks()
        return state | ({"held": cached} if (cached := self.mode.cache.state_dict()) else {})

    def _load(self, state: StoredState) -> None:
        check_state("handle", state, FORMAT, ("factor", "controller", "residuals"))
        self._refresh()
        for name, residual in state["residuals"].items():
            if name.removeprefix("#") in self.plan.named:
                owner_of(name.removeprefix("#"), residual, self.plan.named)
        Masks(self).load_masks(state.get("zeros", {}))  # raises before anything has changed
        cache = GradientCache.loaded(state.get("held", {}), self.plan)
        factor = check_number("The state's factor", state["factor"])
        self.controller.load_state_dict(state["controller"])
        self._masks.load_masks(state.get("zeros", {}))
        self._factor, self._masks.is_holding = factor, "zeros" in state
        self.mode.cache = cache
        self.mode.residuals.load_state_dict(state["residuals"])
        self.plan.load_estimates(state["estimates"])


def _in_turn(first: Phase | None, second: Phase) -> Phase:
    def both(scaling: Scaling) -> None:
        if first is not None:
            first(scaling)
        second(scaling)

    return both
