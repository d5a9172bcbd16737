"""`attach`: a penalty applied by the optimizer's step."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from .._checks import check_choice, check_number, check_state
from .._model.wrappers import Model
from .._optimizers.dispatch import Scaling
from .._penalties.base import Penalty
from .._penalties.lowering import check_penalty
from .._tensors import Scalar, outside_autograd
from ..schedules import Context, Controller
from ..schedules._controller import InnerContext, PerTerm
from .flattening import FlatWatch
from .handle import Handle
from .held import Held
from .hook import Hook
from .inside import Inside
from .landing import landing
from .modes import Decoupled, Gradient
from .plan import Plan, omega
from .proximal import Proximal
from .replicas import Replicas
from .zeros import Zeros

MODES = {mode.name: mode for mode in (Gradient, Decoupled, Proximal)}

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
    if isinstance(schedule, type) or not (
        schedule is None or callable(schedule) or isinstance(schedule, Controller)
    ):
        raise TypeError(
            f"schedule is {schedule!r}. Pass a function of the step, such as torchreg.schedules.Linear(0, 1, "
            "steps=100)."
        )


class Regularizer(Hook):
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
        self._schedule, self._factor = schedule, 1.0
        self._inside, self._watch = Inside(self.model, self.mode), FlatWatch(self.model)
        self.start()
        if isinstance(schedule, Controller):
            if any(hook._schedule is schedule for hook in _controlled):
                raise ValueError(
                    f"{schedule!r} already steers another hook. Give each hook a controller of its own."
                )
            self._factor = check_number("The controller's factor", schedule.start(self._context()))
            _controlled.add(self)
            self.mode.replicas.forget()  # the controller may have measured Ω, and DDP may yet wrap the model
        self.plan.set_strengths(self.strengths())
        if idle := [part.kind for part in self.plan.parts if compile and not part.term.compiles]:
            warnings.warn(
                f"compile=True cannot serve {' or '.join(idle)}, which runs without it.", stacklevel=3
            )
        self.listen(self.mode.assumption)

    def strengths(self) -> list[float]:
        if not isinstance(self._schedule, PerTerm):
            return super().strengths()
        own = zip(self.plan.parts, self._lowering.strengths(), strict=True)
        return [self._schedule._strength(part.name) if strength else 0.0 for part, strength in own]

    def metrics(self) -> dict[str, float]:
        return super().metrics() | (self._schedule._metrics() if isinstance(self._schedule, PerTerm) else {})

    def factor(self) -> float:
        if isinstance(self._schedule, PerTerm):
            self._refresh()
            return sum(self.strengths()) / (sum(self._lowering.strengths()) or 1)
        if self._schedule is None or isinstance(self._schedule, Controller):
            return self._factor
        return check_number(f"The schedule's factor at step {self.step}", self._schedule(self.step))

    def set_factor(self, value: float) -> None:
        if self._schedule is not None:
            raise ValueError("The schedule sets this handle's factor. Change penalty.strength instead.")
        self._factor = check_number("factor", value)

    def remove(self) -> None:
        attached = self in self.dispatcher.listeners
        super().remove()
        _controlled.discard(self)
        if attached:
            self.mode.finish()
            self._watch.finish(self.plan, silent=self.mode.has_warned)

    def state_dict(self) -> dict[str, Any]:
        controller = self._schedule.state_dict() if isinstance(self._schedule, Controller) else None
        own = {
            "factor": self._factor,
            "controller": controller,
            "residuals": self.mode.residuals.state_dict(),
        }
        held = self.mode.held.state_dict()
        zeros = {} if self._inside.zeros is None else {"zeros": self._inside.zeros.state_dict()}
        return super().state_dict() | own | zeros | ({"held": held} if held else {})

    def _load_own(self, state: Mapping[str, Any]) -> None:
        check_state("handle", state, state["format"], ("factor", "controller", "residuals"))
        factor = check_number("The state's factor", state["factor"])
        shapes = {f"#{index}": p.shape for index, p in enumerate(self.plan.parameters)}
        shapes |= {site.name: site.tensor.shape for batch in self.plan.batches for site in batch.sites}
        for name, residual in state["residuals"].items():
            if shapes.get(name, residual.shape) != residual.shape:
                raise ValueError(
                    f"This state has {name!r} in the shape {tuple(residual.shape)}, but the model has "
                    f"{tuple(shapes[name])}. Load it with the model that saved it, or start without it."
                )
        zeros = Zeros.loaded(state["zeros"], self.plan) if "zeros" in state else None
        held = Held.loaded(state.get("held", {}), self.plan)
        if isinstance(self._schedule, Controller):
            self._schedule.load_state_dict(state["controller"])
        self._factor, self.mode.held, self._inside.zeros = factor, held, zeros
        self.mode.residuals.load_state_dict(state["residuals"])

    def action(self) -> str:
        steered = f" with {type(self._schedule).__name__}" if isinstance(self._schedule, Controller) else ""
        return f"({self.mode.name}){steered}"

    def _adopt(self, plan: Plan) -> None:
        self.mode.adopt(plan)
        self._watch.look(plan)
        for other in self.dispatcher.listeners:
            if other is not self and isinstance(other, Regularizer) and other.mode.shrunk & self.mode.shrunk:
                raise ValueError(
                    f"{other.penalty} already takes a proximal step on these weights, and two such steps do "
                    'not add up. Remove it, attach one sum of both, or use mode="gradient" for one of them.'
                )

    def _context(self) -> Context:
        return InnerContext(
            training=self._inside,
            step=self.step,
            strength=self.penalty.strength,
            makes_zeros=self.mode.makes_zeros,
            omega=self._omega,
            sparsity=self.sparsity,
        )

    def _omega(self) -> float:
        with outside_autograd(), self._unrounded(), self.mode.agreeing():
            omegas = [omega(part).item() for part in self.plan.parts]
        if self._lowering.summands() == [self.penalty]:
            return omegas[0]
        weighted = zip(self._lowering.strengths(), omegas, strict=True)
        return sum(strength * value for strength, value in weighted) / self.penalty.strength

    def begin_step(self, scaling: Scaling) -> bool:
        if not super().begin_step(scaling):
            return False
        if self._is_captured() and (
            self._schedule is not None or any(p.term.every > 1 for p in self.plan.parts)
        ):
            raise RuntimeError(
                "A CUDA graph would replay this step's λ and gradient forever. Leave out schedule= and "
                "every=, or run optimizer.step() outside the graph."
            )
        self.mode.step = self.step
        if isinstance(self._schedule, PerTerm):
            with outside_autograd():
                self._schedule._observe(self.step, scaling.gradient_scale)
        self.plan.set_strengths(self.strengths())
        return True

    def _is_captured(self) -> bool:
        return self.plan.parameters[0].is_cuda and torch.cuda.is_current_stream_capturing()

    def add_value(self, loss: Scalar) -> Scalar:
        sign = -1 if self.optimizer.param_groups[0].get("maximize") else 1
        with self._unrounded():
            for part, strength in zip(self.plan.parts, self.plan.strengths, strict=True):
                if self.mode.through_gradient(part.term):
                    loss = loss + sign * strength * omega(part)
        return loss

    def add_gradient(self, scaling: Scaling) -> None:
        with self._unrounded():
            self.mode.add_gradient(scaling)
        if self._inside.zeros is not None:
            self._inside.zeros.clear(lambda weight: weight.grad)

    def before_update(self, scaling: Scaling) -> None:
        with self._unrounded():
            self.mode.before_update(scaling)

    def after_update(self, scaling: Scaling) -> None:
        inside = self._inside
        with self._unrounded():
            if inside.goal is not None and inside.zeros is None and isinstance(self.mode, Proximal):
                inside.zeros = landing(self.mode, scaling, inside.goal)
            else:
                self.mode.after_update(scaling)

    def project(self) -> None:
        if self._inside.zeros is not None:
            self._inside.zeros.clear()

    def sparsity(self) -> float:
        """With a prox over whole channels, it counts those, or their MACs."""
        joint = [part.term.joint_prox for part in self.plan.parts if part.term.joint_prox]
        if not joint:
            return super().sparsity()
        with outside_autograd():
            groups = [prox.groups() for prox in joint]
            return sum(g.tally.of(g.magnitudes == 0) for g in groups) / sum(g.tally.total for g in groups)

    def end_step(self, scaling: Scaling) -> None:
        super().end_step(scaling)
        if not self._is_captured():
            self._watch.after_step(self.plan, silent=self.mode.has_warned)
        if isinstance(self._schedule, Controller) and scaling.taken and self.penalty.strength:
            self._factor = check_number("The controller's factor", self._schedule.update(self._context()))


_controlled: WeakSet[Regularizer] = WeakSet()
