"""Noticing that a user's own code limits the weights between two steps, as by a mask or a clamp."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._core.kernels.device import Deferred
from .._core.tensors import add_up, is_half

WATCHED_STEPS = 2  # just before a check; one edit alone, such as a new start of a layer, is no limit
_ROUNDING = 1e-5  # relative; a perturbation that is subtracted again leaves less


class EditWatch:
    """It measures, since a write through `.data` moves no version counter. The host does not wait."""

    def __init__(self) -> None:
        self._before: dict[Tensor, Tensor] = {}
        self._changes: list[Deferred] = []

    def after_step(self, weights: Iterable[Tensor]) -> None:
        self._before = {w: _outline(w) for w in weights if w.is_floating_point() and w.numel() > 1}

    def before_step(self) -> None:
        if changes := [(_outline(w) - old).abs() > _ROUNDING * old.abs() for w, old in self._before.items()]:
            self._changes.append(Deferred(add_up([change.sum() for change in changes])))
        self._before = {}

    def saw_edits(self) -> bool:
        """After each of the steps since it was last asked."""
        changes, self._changes = self._changes, []
        return len(changes) >= WATCHED_STEPS and all(change.read() for change in changes)


def _outline(weight: Tensor) -> Tensor:
    """Its extremes over its norm, and its zeros. A decay by hand changes none, and limits nothing."""
    weight = weight.detach()
    norm = torch.linalg.vector_norm(weight, dtype=torch.float32 if is_half(weight) else None)
    return torch.stack([*(each / norm for each in weight.aminmax()), weight.numel() - weight.count_nonzero()])
