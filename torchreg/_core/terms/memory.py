"""What a penalty remembers about a model between calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..linalg.effort import Effort
from ..model.wrappers import Resolved
from ..tensors import under_transform

Kept = dict[str, dict[str, Tensor]]
"""The state of each weight's power iteration."""


class Estimation(NamedTuple):
    kept: Kept
    effort: Effort


class Memory:
    """One dict per model. It keeps no model alive, and a copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._by_owner = WeakIdKeyDictionary()
        self._lent: Estimation | None = None

    def of(self, model: Resolved) -> dict[str, Any]:
        owner = model if isinstance(model, nn.Module) else model[0]
        return self._by_owner.setdefault(owner, {})

    def estimation(self, model: Resolved, training: bool) -> Estimation:
        """For a call of the penalty itself, which tracks the weights only while they train."""
        if under_transform() or torch.is_inference_mode_enabled():
            return Estimation({}, Effort.FRESH)
        tracks = training and getattr(model, "training", True) and torch.is_grad_enabled()
        return self._lent or Estimation(self.of(model), Effort.TRACK if tracks else Effort.FRESH)

    @property
    def lent(self) -> Kept | None:
        return None if self._lent is None else self._lent.kept

    @contextmanager
    def lending(self, estimation: Estimation) -> Iterator[None]:
        """How a hook's state reaches a penalty that a user's own `omega` calls."""
        before, self._lent = self._lent, estimation
        try:
            yield
        finally:
            self._lent = before

    def __reduce__(self) -> tuple[type["Memory"], tuple[()]]:
        return Memory, ()
