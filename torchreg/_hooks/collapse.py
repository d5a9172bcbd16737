"""The warning that a proximal step has zeroed a whole layer."""

import warnings
from collections.abc import Sequence

import torch

from .._model.sites import Site, Sites
from .._tensors import is_sharded, local
from .deferred import Deferred

_EVERY = 20  # steps between looks, once the first as many are over
_SMALLEST_SHARD = 256  # a smaller shard can be all zero in a healthy sparse layer


class CollapseWatch:
    def __init__(self) -> None:
        self._steps = 0
        self.has_warned = False
        # A layer that starts at zero, like a LoRA factor, has not collapsed.
        self._once_alive: set[str] = set()
        self._pending: list[tuple[list[str], Deferred]] = []

    def after_step(self, layers: Sequence[Sites]) -> None:
        self.report()
        self._steps += 1
        if self._steps <= _EVERY or self._steps % _EVERY == 0:
            self.look(layers)

    @torch.no_grad()
    def look(self, layers: Sequence[Sites]) -> None:
        """Each inner list lies on one device."""
        for weights in () if self.has_warned else layers:
            watched = {w.name: local(w.tensor) for w in weights if is_watched(w)}
            if not watched:
                continue
            tensors = list(watched.values())
            if tensors[0].is_cpu:
                alive = [t[(0,) * (t.ndim - 1) if t.ndim > 1 else ...].any() or t.any() for t in tensors]
                self._pending.append((list(watched), Deferred(torch.stack(alive))))
                self.report()
            else:
                self._pending.append(
                    (list(watched), Deferred(torch.stack(torch._foreach_norm(tensors, 1)) != 0))
                )

    def report(self) -> None:
        while self._pending:
            names, flags = self._pending.pop(0)
            for name, alive in zip(names, flags.read(), strict=True):
                if alive:
                    self._once_alive.add(name)
                elif name in self._once_alive and not self.has_warned:
                    self.has_warned = True
                    warnings.warn(
                        f"The proximal step has zeroed all of {name!r}, and no signal passes a zero layer. "
                        "Lower the strength, or warm it up with schedule=torchreg.schedules.Linear(0, 1, "
                        "steps=100). Gradient clipping also makes a proximal penalty stronger.",
                        stacklevel=2,
                    )


def is_watched(weight: Site) -> bool:
    smallest = _SMALLEST_SHARD if is_sharded(weight.tensor) else 1
    return "bias" not in weight.name.rpartition(".")[2] and local(weight.tensor).numel() >= smallest
