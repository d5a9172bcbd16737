"""Telling an optimizer's step from the `super().step()` inside it."""

import inspect
from functools import cache

from torch.optim import Optimizer


@cache
def _parents_with_a_step(kind: type) -> list[type[Optimizer]]:
    return [cls for cls in kind.__mro__ if "step" in vars(cls) and cls is not Optimizer][1:]


def has_inherited_step(kind: type) -> bool:
    return bool(_parents_with_a_step(kind))


def is_nested(optimizer: Optimizer) -> bool:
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
