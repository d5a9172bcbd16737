"""Writing to the weights of a schedule-free optimizer (Defazio et al., 2024).

It steps its own copy z, and the weights y are a mixture of z and an average of it. So a change that is
made to y alone is soon undone, or amplified. It has to be made to z, and to y by z's share.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor
from torch.optim import Optimizer

from .rules import Group


def is_schedule_free(optimizer: Optimizer) -> bool:
    """Its copies share no type, and the reference version, which has other state, differs only in name."""
    names = " ".join(cls.__name__ for cls in type(optimizer).__mro__)
    return "ScheduleFree" in names and "Reference" not in names and "train_mode" in optimizer.defaults


class OwnCopy:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weight_sums: list[float] = []

    def _pairs(self, group: Group) -> list[tuple[Tensor, Tensor]]:
        state = self._optimizer.state
        return [(p, state[p]["z"]) for p in group["params"] if "z" in state.get(p, ())]

    def begin_step(self) -> None:
        self._weight_sums = [group.get("weight_sum", 0.0) for group in self._optimizer.param_groups]

    def writing(self, phase: str) -> AbstractContextManager[None]:
        return self._before_update() if phase == "before_update" else self._after_update()

    @contextmanager
    def _before_update(self) -> Iterator[None]:
        """A change that was computed at y moves z."""
        groups = self._optimizer.param_groups
        kept = [(y, z, y.clone(), _momentum(group)) for group in groups for y, z in self._pairs(group)]
        yield
        for y, z, old, momentum in kept:
            z.add_(y - old)
            y.lerp_(old, momentum)

    @contextmanager
    def _after_update(self) -> Iterator[None]:
        """Meanwhile the weights hold z. The update has already put some of the old z into the average."""
        kept = []
        for group, earlier in zip(self._optimizer.param_groups, self._weight_sums, strict=False):
            unaveraged = earlier / group["weight_sum"] if group.get("weight_sum") else 1.0
            for y, z in self._pairs(group):
                kept.append((y, z, y.clone(), 1 - _momentum(group) * unaveraged))
                y.copy_(z)
        try:
            yield
        finally:
            for y, z, old, share in kept:
                old.add_(y - z, alpha=share)
                z.copy_(y)
                y.copy_(old)


def _momentum(group: Group) -> float:
    return group["betas"][0] if "betas" in group else group["momentum"]
