"""One pair of hooks per optimizer, which takes all of its handles through the phases of a step."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from .._models import refuse_deepspeed
from .._tensors import Scalar, host_scalar

if TYPE_CHECKING:
    from .handle import Handle


class Scaling(NamedTuple):
    """What GradScaler leaves to a fused optimizer."""

    gradient_scale: Scalar = 1.0
    taken: Scalar = 1.0  # 0 if the optimizer is going to skip this step


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    """Lightning, Fabric and Accelerate hand out wrappers whose hooks never fire."""
    refuse_deepspeed(optimizer)
    if isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        return unwrap_optimizer(optimizer.optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Expected a torch.optim.Optimizer as the third argument, not a {type(optimizer).__name__}."
        )
    if getattr(optimizer, "_overlap_with_ddp", False):
        raise ValueError(
            "With overlap_with_ddp=True the update runs outside step(), where no hook sees it. Turn it off."
        )
    return optimizer


def updater(optimizer: Optimizer) -> Optimizer:
    """The optimizer that has the state. ZeroRedundancyOptimizer leaves each rank's share to an inner one."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer


class Dispatcher:
    _by_optimizer: ClassVar["WeakValueDictionary[int, Dispatcher]"] = WeakValueDictionary()

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Dispatcher":
        return cls._by_optimizer.get(id(optimizer)) or cls._by_optimizer.setdefault(
            id(optimizer), cls(optimizer)
        )

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.handles: list[Handle] = []
        self._hooks: list[Any] = []
        self._active: list[Handle] | None = None
        self._scaling = Scaling()
        lineage = [cls for cls in type(optimizer).__mro__ if cls is not Optimizer]
        # A line search must see the penalty's value, and an optimizer from elsewhere might run one.
        known = any(cls.__module__.startswith(("torch.optim", "torch.distributed")) for cls in lineage)
        self._reads_loss = isinstance(updater(optimizer), LBFGS) or not known

    def add(self, handle: "Handle") -> None:
        if not self.handles:
            eager = torch.compiler.disable
            self._hooks = [
                self.optimizer.register_step_pre_hook(eager(self._before)),
                # On the inner optimizer, so that ZeRO broadcasts the shrunk weights.
                updater(self.optimizer).register_step_post_hook(eager(self._after_update)),
                self.optimizer.register_step_post_hook(eager(self._after)),
            ]
            self._eager_act = eager(self._act)
        self.handles.append(handle)

    def remove(self, handle: "Handle") -> None:
        if handle in self.handles:
            self.handles.remove(handle)
        while self._hooks and not self.handles:
            self._hooks.pop().remove()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if _is_nested(optimizer):
            return None
        self._active = None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._act(None)
            return None
        wrapped = self._wrap(closure)
        return (
            ((args[0], wrapped, *args[2:]), kwargs)
            if len(args) > 1
            else (args, kwargs | {"closure": wrapped})
        )

    def _wrap(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        # A closure zeroes the gradients, so anything added before it would be lost.
        return lambda: self._eager_act(closure())

    def _act(self, loss: Any) -> Any:
        first = self._active is None
        if self._active is None:
            self._scaling = _scaling(self.optimizer)
            skipped = not isinstance(self._scaling.taken, Tensor) and not self._scaling.taken
            self._active = [] if skipped else [handle for handle in self.handles if handle._begin_step()]
        with torch.no_grad():
            for handle in self._active:
                if self._reads_loss and loss is not None:
                    loss = handle._add_value(loss)
                handle._add_gradient(self._scaling)
            for handle in self._active if first else ():
                handle._decay(self._scaling)
        return loss

    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._active and not _is_nested(optimizer):
            for handle in self._active:
                handle._shrink(self._scaling)

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _is_nested(optimizer):
            return
        if self._active is None:
            raise RuntimeError(
                f"{type(optimizer).__name__}.step never called its closure, so no penalty was applied. "
                "Run the closure yourself and call step() without it."
            )
        for handle in self._active:
            handle._project()
        for handle in self._active:
            handle._end_step(self._scaling)


def _scaling(optimizer: Any) -> Scaling:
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
