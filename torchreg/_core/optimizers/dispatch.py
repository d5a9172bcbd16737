"""One pair of hooks per optimizer, which takes all of its listeners through the phases of a step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ..kernels.device import host_scalar
from ..tensors import Scalar, outside_autograd
from .missed_steps import MissedStepMonitor
from .nesting import is_nested
from .schedule_free import OwnCopy, is_schedule_free
from .wrappers import updater


class Scaling(NamedTuple):
    """What GradScaler leaves to a fused optimizer."""

    gradient_scale: Scalar = 1.0
    taken: Scalar = 1.0  # 0 if the optimizer is going to skip this step


class Listener(Protocol):
    """The phases of a step, in their order. A closure that runs again repeats only the next two."""

    writes_weights: bool

    def begin_step(self, scaling: Scaling) -> bool:
        """The data's gradients are ready. False sits this step out."""

    def add_value(self, loss: Scalar) -> Scalar: ...

    def add_gradient(self, scaling: Scaling) -> None: ...

    def before_update(self, scaling: Scaling) -> None: ...

    def after_update(self, scaling: Scaling) -> None: ...

    def project(self) -> None: ...

    def end_step(self, scaling: Scaling) -> None: ...


Closure = Callable[[], Scalar | None]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Dispatcher:
    _by_optimizer: ClassVar["WeakValueDictionary[int, Dispatcher]"] = WeakValueDictionary()

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Dispatcher":
        return cls._by_optimizer.get(id(optimizer)) or cls._by_optimizer.setdefault(
            id(optimizer), cls(optimizer)
        )

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.listeners: list[Listener] = []
        self._undo: list[Callable[[], object]] = []
        self._wrappers: list[object] = []
        self._is_in_halves = False
        self._own_copy = OwnCopy(optimizer) if is_schedule_free(optimizer) else None
        self._active: list[Listener] | None = None
        self._scaling = Scaling()
        lineage = [cls for cls in type(optimizer).__mro__ if cls is not Optimizer]
        # A line search must see the penalty's value, and an optimizer from elsewhere might run one.
        known = any(cls.__module__.startswith(("torch.optim", "torch.distributed")) for cls in lineage)
        self._reads_loss = isinstance(updater(optimizer), LBFGS) or not known

    def add(self, listener: Listener, wrappers: list[object]) -> None:
        eager = torch.compiler.disable
        if not self.listeners:
            self._missed_steps = MissedStepMonitor(
                self.optimizer, type([*wrappers, self.optimizer][0]).__name__
            )
            self._undo = [
                self.optimizer.register_step_pre_hook(eager(self._before)).remove,
                # On the inner optimizer, so that ZeRO broadcasts the shrunk weights.
                updater(self.optimizer).register_step_post_hook(eager(self._after_update)).remove,
                self.optimizer.register_step_post_hook(eager(self._after)).remove,
                self._missed_steps.remove,
                self._wrappers.clear,
            ]
            self._eager_act = eager(self._act)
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
            self._undo.append(wrapper.register_step_post_hook(lambda *_: self._project()).remove)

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
        if is_nested(optimizer):
            return None
        self._missed_steps.fired()
        if self._is_in_halves:
            self._is_in_halves = False
            self._before_update()
            return None
        self._active = None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._act(None)
            return None
        wrapped = self._wrap(closure)
        if len(args) > 1:
            return (args[0], wrapped, *args[2:]), kwargs
        return args, kwargs | {"closure": wrapped}

    def _wrap(self, closure: Closure) -> Closure:
        # A closure zeroes the gradients, so anything added before it would be lost.
        return lambda: self._eager_act(closure())

    def _act(self, loss: Scalar | None) -> Scalar | None:
        self._missed_steps.fired()  # LBFGS moves the weights many times in one step
        is_first = self._active is None
        if is_first:
            self._begin()
        loss = self._add_gradients(loss)
        if is_first:
            self._before_update()
        return loss

    def _begin(self) -> None:
        self._scaling = scaling = _scaling(self.optimizer)
        skipped = not isinstance(scaling.taken, Tensor) and not scaling.taken
        self._active = [] if skipped else [each for each in self.listeners if each.begin_step(scaling)]

    def _add_gradients(self, loss: Scalar | None) -> Scalar | None:
        with outside_autograd():
            for listener in self._active or ():
                if self._reads_loss and loss is not None:
                    loss = listener.add_value(loss)
                listener.add_gradient(self._scaling)
        return loss

    def _writing(
        self, phase: Callable[[OwnCopy], AbstractContextManager[None]]
    ) -> AbstractContextManager[None]:
        return nullcontext() if self._own_copy is None else phase(self._own_copy)

    def _writers(self) -> list[Listener]:
        return [listener for listener in self._active or () if listener.writes_weights]

    def _before_update(self) -> None:
        if writers := self._writers():
            with outside_autograd(), self._writing(OwnCopy.before_update):
                for listener in writers:
                    listener.before_update(self._scaling)

    def _after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if (writers := self._writers()) and not is_nested(optimizer):
            with outside_autograd(), self._writing(OwnCopy.after_update):
                for listener in writers:
                    listener.after_update(self._scaling)

    def _project(self) -> None:
        if writers := self._writers():
            with outside_autograd(), self._writing(OwnCopy.after_update):
                for listener in writers:
                    listener.project()

    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if is_nested(optimizer):
            return
        if self._active is None:
            raise RuntimeError(
                f"{type(optimizer).__name__}.step never called its closure, so no penalty was applied. "
                "Run the closure yourself and call step() without it."
            )
        self._project()
        for listener in self._active:
            listener.end_step(self._scaling)


def _has_own_hooks(wrapper: Optimizer, inner: Optimizer) -> bool:
    hooks = [vars(each).get("_optimizer_step_post_hooks") for each in (wrapper, inner)]
    return hooks[0] is not None and hooks[0] is not hooks[1]


def _scaling(optimizer: Optimizer) -> Scaling:
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    return Scaling(
        1.0 if scale is None else host_scalar(scale.reshape(())),
        1.0 if found_inf is None else host_scalar((torch.as_tensor(found_inf) == 0).float().reshape(())),
    )
