"""`attach`: a penalty applied by the optimizer's step."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from .._checks import check_choice, check_number, check_state
from .._kernels.compiling import compile_kernels
from .._memory import Effort, estimating
from .._models import Model, as_model, refuse_deepspeed
from .._penalty import Penalty
from .._tensors import full_precision
from ..schedules import Context, Controller
from .dispatch import Scaling, unwrap_optimizer
from .handle import Handle, check_penalty
from .modes import Decoupled, Gradient, Mode
from .plan import Plan
from .proximal import Proximal

MODES: dict[str, type[Mode]] = {"gradient": Gradient, "decoupled": Decoupled, "proximal": Proximal}

Schedule = Controller | Callable[[int], float]


def attach(
    penalty: Penalty,
    model: Model,
    optimizer: Optimizer,
    *,
    mode: str = "gradient",
    schedule: Schedule | None = None,
    precondition: bool = True,
    compile: bool = False,
) -> "Regularizer":
    """Applies the penalty in every `optimizer.step()`, to the weights that this optimizer holds.

    Args:
        mode: "gradient" adds λ∇Ω to the gradients. "decoupled" subtracts lr·λ∇Ω from the weights, as AdamW
            does. "proximal" reaches the minimiser of loss + λΩ with its exact zeros.
        schedule: Multiplies the strength: any `step -> float` callable, or a `schedules.Controller`.
        precondition: In proximal mode, False shrinks by the plain learning rate. That works with any
            optimizer, but is exact only for SGD without momentum.
        compile: Fuses the L1, L2 and elastic net updates with torch.compile, which makes the first step slow.

    >>> import torch, torchreg
    >>> w = torch.ones(1, requires_grad=True)
    >>> optimizer = torch.optim.SGD([w], lr=0.1)
    >>> handle = attach(torchreg.L2(0.25), w, optimizer)
    >>> optimizer.step()
    >>> w.data
    tensor([0.9500])
    """
    return Regularizer(penalty, model, optimizer, mode, schedule, precondition, compile)


def check_options(penalty: Penalty, mode: str, schedule: Schedule | None) -> None:
    check_penalty(penalty)
    check_choice("mode", mode, MODES)
    if isinstance(schedule, type) or not (
        schedule is None or callable(schedule) or isinstance(schedule, Controller)
    ):
        raise TypeError(
            f"schedule is {schedule!r}. Pass a function of the step, such as torchreg.schedules.Linear(0, 1, "
            "steps=100)."
        )


class Regularizer(Handle):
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
        refuse_deepspeed(model)
        model, optimizer = as_model(model), unwrap_optimizer(optimizer)
        self._mode = MODES[mode](model, optimizer, precondition)
        self._schedule, self._compile = schedule, compile
        super().__init__(penalty, model, optimizer, mode)
        self._factor = 1.0
        if isinstance(schedule, Controller):
            if any(getattr(handle, "_schedule", None) is schedule for handle in _controlled):
                raise ValueError(
                    f"{schedule!r} already steers another hook. Give each hook a controller of its own."
                )
            self._factor = check_number("The controller's factor", schedule.start(self._context()))
            _controlled.add(self)
        self._in_force = self._strengths()
        self._dispatcher.add(self)

    @property
    def factor(self) -> float:
        """What the penalty's strength is multiplied by in the next step. Settable without a schedule."""
        if self._schedule is None or isinstance(self._schedule, Controller):
            return self._factor
        return check_number(f"The schedule's factor at step {self.step}", self._schedule(self.step))

    @factor.setter
    def factor(self, value: float) -> None:
        if self._schedule is not None:
            raise ValueError("The schedule sets this handle's factor. Change penalty.strength instead.")
        self._factor = check_number("factor", value)

    def remove(self) -> None:
        attached = self in self._dispatcher.handles
        super().remove()
        _controlled.discard(self)
        if attached:
            self._mode.finish()

    def state_dict(self) -> dict[str, Any]:
        controller = self._schedule.state_dict() if isinstance(self._schedule, Controller) else None
        own = {
            "factor": self._factor,
            "controller": controller,
            "residuals": self._mode.residuals.state_dict(),
        }
        return super().state_dict() | own

    def _load_own(self, state: Mapping[str, Any]) -> None:
        check_state("handle", state, state["format"], ("factor", "controller", "residuals"))
        factor = check_number("The state's factor", state["factor"])
        if isinstance(self._schedule, Controller):
            self._schedule.load_state_dict(state["controller"])
        self._factor = factor
        self._mode.residuals.load_state_dict(state["residuals"])

    def _describe(self) -> str:
        steered = f" with {type(self._schedule).__name__}" if isinstance(self._schedule, Controller) else ""
        return super()._describe() + steered

    def _adopt(self, plan: Plan) -> None:
        self._mode.adopt(plan)
        for other in self._dispatcher.handles:
            if (
                other is not self
                and isinstance(other, Regularizer)
                and other._mode.shrunk & self._mode.shrunk
            ):
                raise ValueError(
                    f"{other._penalty} already takes a proximal step on these weights, and two such steps do "
                    "not add "
                    'up. Remove it, attach one sum of both, or use mode="gradient" for one of them.'
                )

    def _context(self) -> Context:
        return Context(
            step=self.step,
            strength=self._penalty.strength,
            makes_zeros=self._mode.makes_zeros,
            omega=self._omega,
            sparsity=self._sparsity,
        )

    def _omega(self) -> float:
        terms, omegas = self._penalty._terms(), self._omegas()
        if terms[0][1] is self._penalty:
            return omegas[0].item()
        parts = zip(terms, omegas, strict=True)
        return (
            sum(outer * term.strength * omega.item() for (outer, term), omega in parts)
            / self._penalty.strength
        )

    def _begin_step(self) -> bool:
        self._in_force = self._strengths()
        return super()._begin_step()

    def _add_value(self, loss: Any) -> Any:
        if self._mode.through_gradient:
            omegas = self._omegas()
            sign = -1 if self._optimizer.param_groups[0].get("maximize") else 1
            loss = loss + sign * sum(
                self._in_force[index] * omegas[index] for index in self._mode.through_gradient
            )
        return loss

    def _run(self, phase: Callable[[list[float], Scaling], None], scaling: Scaling) -> None:
        if torch.is_inference_mode_enabled():  # which would hide Ω from autograd
            with torch.inference_mode(False), torch.no_grad():
                self._run(phase, scaling)
            return
        token = compile_kernels.set(self._compile)
        try:
            with estimating(Effort.TRACK), full_precision(self._mode.plan.parameters[0].device):
                phase(self._in_force, scaling)
        finally:
            compile_kernels.reset(token)

    def _add_gradient(self, scaling: Scaling) -> None:
        if self._kind != "decoupled":
            self._run(self._mode.add_gradient, scaling)

    def _decay(self, scaling: Scaling) -> None:
        if self._kind == "decoupled":
            self._run(self._mode.decay, scaling)

    def _shrink(self, scaling: Scaling) -> None:
        if self._kind == "proximal":
            self._run(self._mode.shrink, scaling)

    def _end_step(self, scaling: Scaling) -> None:
        super()._end_step(scaling)
        if isinstance(self._schedule, Controller) and scaling.taken and self._penalty.strength:
            self._factor = check_number("The controller's factor", self._schedule.update(self._context()))


_controlled: WeakSet[Regularizer] = WeakSet()
