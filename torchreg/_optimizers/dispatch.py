"""One pair of hooks per optimizer, which takes all of its listeners through the phases of a step."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from .._tensors import Scalar, host_scalar, outside_autograd
from .wrappers import updater


class Scaling(NamedTuple):
    """What GradScaler leaves to a fused optimizer."""

    gradient_scale: Scalar = 1.0
    taken: Scalar = 1.0  # 0 if the optimizer is going to skip this step


class Listener(Protocol):
    """The phases of a step, in their order. A closure that runs again repeats only the next two."""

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
        self._hooks: list[RemovableHandle] = []
        self._active: list[Listener] | None = None
        self._scaling = Scaling()
        lineage = [cls for cls in type(optimizer).__mro__ if cls is not Optimizer]
        # A line search must see the penalty's value, and an optimizer from elsewhere might run one.
        known = any(cls.__module__.startswith(("torch.optim", "torch.distributed")) for cls in lineage)
        self._reads_loss = isinstance(updater(optimizer), LBFGS) or not known

    def add(self, listener: Listener) -> None:
        if not self.listeners:
            eager = torch.compiler.disable
            self._hooks = [
                self.optimizer.register_step_pre_hook(eager(self._before)),
                # On the inner optimizer, so that ZeRO broadcasts the shrunk weights.
                updater(self.optimizer).register_step_post_hook(eager(self._after_update)),
                self.optimizer.register_step_post_hook(eager(self._after)),
            ]
            self._eager_act = eager(self._act)
        self.listeners.append(listener)

    def remove(self, listener: Listener) -> None:
        if listener in self.listeners:
            self.listeners.remove(listener)
        while self._hooks and not self.listeners:
            self._hooks.pop().remove()

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if _is_nested(optimizer):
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
        first = self._active is None
        if self._active is None:
            self._scaling = _scaling(self.optimizer)
            skipped = not isinstance(self._scaling.taken, Tensor) and not self._scaling.taken
            self._active = (
                []
                if skipped
                else [listener for listener in self.listeners if listener.begin_step(self._scaling)]
            )
        with outside_autograd():
            for listener in self._active:
                if self._reads_loss and loss is not None:
                    loss = listener.add_value(loss)
                listener.add_gradient(self._scaling)
            for listener in self._active if first else ():
                listener.before_update(self._scaling)
        return loss

    def _after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._active and not _is_nested(optimizer):
            with outside_autograd():
                for listener in self._active:
                    listener.after_update(self._scaling)

    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if _is_nested(optimizer):
            return
        if self._active is None:
            raise RuntimeError(
                f"{type(optimizer).__name__}.step never called its closure, so no penalty was applied. "
                "Run the closure yourself and call step() without it."
            )
        with outside_autograd():
            for listener in self._active:
                listener.project()
        for listener in self._active:
            listener.end_step(self._scaling)


def _scaling(optimizer: Optimizer) -> Scaling:
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    return Scaling(
        1.0 if scale is None else host_scalar(scale.reshape(())),
        1.0 if found_inf is None else host_scalar((torch.as_tensor(found_inf) == 0).float().reshape(())),
    )


@cache
def _parents_with_a_step(kind: type) -> list[Any]:
    return [cls for cls in kind.__mro__ if "step" in vars(cls) and cls is not Optimizer][1:]


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether this is `super().step()`, which fires the hooks again.

    The call stack is asked, because a counter would stay raised after an exception in `step`.
    """
    kind: type = type(optimizer)
    parents = _parents_with_a_step(kind)
    if not parents or not any(hasattr(parent.step, "hooked") for parent in parents):
        return False
    depth, frame = 0, inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper":
            depth += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return depth > 1
