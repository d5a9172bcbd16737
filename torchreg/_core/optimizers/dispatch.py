"""One pair of hooks per optimizer, which takes all of its listeners through the phases of a step."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ..kernels.device import host_scalar
from ..tensors import Scalar, eagerly, full_precision, outside_autograd, parameters_of
from .missed_steps import MissedStepMonitor
from .nesting import has_inherited_step, is_nested
from .schedule_free import OwnCopy, is_schedule_free
from .wrappers import updater


class Scaling(NamedTuple):
    """What GradScaler leaves to a fused optimizer."""

    gradient_scale: Scalar = 1.0
    taken: Scalar = 1.0  # 0 if the optimizer is going to skip this step


Phase = Callable[[Scaling], None]


class Phases(NamedTuple):
    """What a listener does in one step, in this order. A closure that runs again repeats the first two."""

    add_value: Callable[[Scalar], Scalar] | None = None
    add_gradient: Phase | None = None
    before_update: Phase | None = None
    after_update: Phase | None = None
    project: Phase | None = None
    end_step: Phase | None = None


class Limits(NamedTuple):
    """What a listener asks of the weights that a run ends on."""

    are_met: bool = True  # by the weights as they are now
    projects: bool = False  # so weights from before it began do not obey it
    makes_zeros: bool = False  # which an average would lose
    bounded: Collection[Tensor] = frozenset()  # the weights that must not be rescaled


class Listener:
    def begin_step(self, scaling: Scaling) -> Phases | None:
        """The data's gradients are ready. None sits this step out."""
        raise NotImplementedError

    def limits(self) -> Limits:
        return Limits()


_UNSCALED = Scaling()
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Dispatcher:
    _by_optimizer: ClassVar["WeakValueDictionary[int, Dispatcher]"] = WeakValueDictionary()

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Dispatcher":
        known = cls._by_optimizer
        return known.get(id(optimizer)) or known.setdefault(id(optimizer), cls(optimizer))

    @classmethod
    def listeners_of(cls, optimizer: Optimizer) -> list[Listener]:
        dispatcher = cls._by_optimizer.get(id(optimizer))
        return [] if dispatcher is None else dispatcher.listeners

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.listeners: list[Listener] = []
        self._undo: list[Callable[[], object]] = []
        self._wrappers: list[object] = []
        self._is_in_halves = False
        self._own_copy = OwnCopy(optimizer) if is_schedule_free(optimizer) else None
        self._active: list[Phases] | None = None
        self._scaling = _UNSCALED
        self._may_nest = has_inherited_step(type(optimizer)) or has_inherited_step(type(updater(optimizer)))
        lineage = [cls for cls in type(optimizer).__mro__ if cls is not Optimizer]
        # A line search must see the penalty's value, and an optimizer from elsewhere might run one.
        known = any(cls.__module__.startswith(("torch.optim", "torch.distributed")) for cls in lineage)
        self._reads_loss = isinstance(updater(optimizer), LBFGS) or not known

    def add(self, listener: Listener, wrappers: list[object]) -> None:
        if not self.listeners:
            outermost = wrappers[0] if wrappers else self.optimizer
            self._missed_steps = MissedStepMonitor(self.optimizer, type(outermost).__name__)
            self._weight = parameters_of(self.optimizer)[0]
            self._undo = [
                self.optimizer.register_step_pre_hook(eagerly(self._before)).remove,
                # On the inner optimizer, so that ZeRO broadcasts the shrunk weights.
                updater(self.optimizer).register_step_post_hook(eagerly(self._after_update)).remove,
                self.optimizer.register_step_post_hook(eagerly(self._after)).remove,
                self._missed_steps.remove,
                self._wrappers.clear,
            ]
            self._eager_act = eagerly(self._act)
        for wrapper in wrappers:
            if not any(wrapper is known for known in self._wrappers):
                self._wrappers.append(wrapper)
                self._follow(wrapper)
        self.listeners.append(listener)

    def _follow(self, wrapper: object) -> None:
        if all(callable(getattr(type(wrapper), half, None)) for half in ("first_step", "second_step")):
            # SAM climbs the gradient before it steps, and a term of the loss would be part of both.
            for half in ("first_step", "second_step"):
                vars(wrapper)[half] = self._with_gradient(getattr(wrapper, half), begins=half == "first_step")
                self._undo.append(partial(vars(wrapper).pop, half, None))
        elif isinstance(wrapper, Optimizer) and _has_own_hooks(wrapper, self.optimizer):
            # Lookahead moves the weights again after the inner step.
            self._undo.append(wrapper.register_step_post_hook(lambda *_: self._write("project")).remove)

    def _with_gradient(self, half: Callable[..., object], begins: bool) -> Callable[..., object]:
        @wraps(half)
        def run(*args: object, **kwargs: object) -> object:
            if begins or not self._is_in_halves:
                self._begin()
            self._is_in_halves = True
            self._add_gradients(None)
            return half(*args, **kwargs)

        return run

    def remove(self, listener: Listener) -> None:
        if listener in self.listeners:
            self.listeners.remove(listener)
        while self._undo and not self.listeners:
            self._undo.pop()()

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if self._may_nest and is_nested(optimizer):
            return None
        if self._is_in_halves:
            self._is_in_halves = False
            self._missed_steps.fired()
            self._write("before_update")
            return None
        self._active = None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._act(None)
            return None

        def wrapped() -> Scalar | None:  # a closure zeroes the gradients, so ours are added after it
            return self._eager_act(closure())

        if len(args) > 1:
            return (args[0], wrapped, *args[2:]), kwargs
        return args, kwargs | {"closure": wrapped}

    def _act(self, loss: Scalar | None) -> Scalar | None:
        self._missed_steps.fired()  # LBFGS moves the weights many times in one step
        is_first = self._active is None
        if is_first:
            self._begin()
        loss = self._add_gradients(loss)
        if is_first:
            self._write("before_update")
        return loss

    def _begin(self) -> None:
        self._scaling = scaling = _scaling(self.optimizer)
        self._active = []
        if isinstance(scaling.taken, Tensor) or scaling.taken:
            for listener in self.listeners:
                if (phases := listener.begin_step(scaling)) is not None:
                    self._active.append(phases)
        if self._own_copy is not None:
            self._own_copy.begin_step()

    def _add_gradients(self, loss: Scalar | None) -> Scalar | None:
        for phases in self._active or ():
            if phases.add_gradient is not None:
                with outside_autograd(), full_precision(self._weight.device):
                    if self._reads_loss and loss is not None and phases.add_value is not None:
                        loss = phases.add_value(loss)
                    phases.add_gradient(self._scaling)
        return loss

    def _write(self, name: str) -> None:
        """Runs a phase that may write to the weights."""
        for phases in self._active or ():
            if (phase := getattr(phases, name)) is not None:
                own_copy = self._own_copy.writing(name) if self._own_copy else nullcontext()
                with outside_autograd(), full_precision(self._weight.device), own_copy:
                    phase(self._scaling)

    def _after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not (self._may_nest and is_nested(optimizer)):
            self._write("after_update")

    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._may_nest and is_nested(optimizer):
            return
        if self._active is None:
            raise RuntimeError(
                f"{type(optimizer).__name__}.step never called its closure, so no penalty was applied. "
                "Run the closure yourself and call step() without it."
            )
        self._write("project")
        for phases in self._active:
            if phases.end_step is not None:
                phases.end_step(self._scaling)


def _has_own_hooks(wrapper: Optimizer, inner: Optimizer) -> bool:
    hooks = [vars(each).get("_optimizer_step_post_hooks") for each in (wrapper, inner)]
    return hooks[0] is not None and hooks[0] is not hooks[1]


def _scaling(optimizer: Optimizer) -> Scaling:
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if scale is None and found_inf is None:
        return _UNSCALED
    return Scaling(
        1.0 if scale is None else host_scalar(scale.reshape(())),
        1.0 if found_inf is None else host_scalar((torch.as_tensor(found_inf) == 0).float().reshape(())),
    )
