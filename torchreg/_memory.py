"""What a penalty remembers about a model between training calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ._tensors import under_transform


class Effort(Enum):
    """How an iterative estimate is brought up to date."""

    FRESH = "converge from scratch and keep nothing"
    PEEK = "refine the kept state and keep nothing"
    TRACK = "refine the kept state and keep the result"
    SETTLE = "converge from the kept state and keep the result"


_imposed: ContextVar[Effort | None] = ContextVar("torchreg_effort", default=None)


@contextmanager
def estimating(effort: Effort) -> Iterator[None]:
    """Lets a hook set the effort, also for penalties nested inside a user's own."""
    token = _imposed.set(effort)
    try:
        yield
    finally:
        _imposed.reset(token)


def effort_for(penalty: nn.Module, model: nn.Module | list[Tensor]) -> Effort:
    if under_transform() or torch.is_inference_mode_enabled():
        return Effort.FRESH
    training = penalty.training and getattr(model, "training", True) and torch.is_grad_enabled()
    return _imposed.get() or (Effort.TRACK if training else Effort.FRESH)


class Memory:
    """One dict per model. It keeps no model alive, and a copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._by_owner = WeakIdKeyDictionary()

    def of(self, model: nn.Module | list[Tensor]) -> dict[str, Any]:
        owner = model if isinstance(model, nn.Module) else model[0]
        return self._by_owner.setdefault(owner, {})

    def __reduce__(self) -> tuple[type["Memory"], tuple[()]]:
        return Memory, ()
