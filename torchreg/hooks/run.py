"""What a strength policy sees of the training run, and what it may do to it."""

from collections.abc import Iterable

from torch import Tensor

from .._core.hook import Hook
from .modes import Mode
from .zeros import Masks


class Run:
    def __init__(self, hook: Hook, mode: Mode) -> None:
        self.hook, self.mode = hook, mode
        self.given: list[float] = []  # each term's λ before any schedule
        self.masks: Masks | None = None

    @property
    def strength(self) -> float:
        """The penalty's own."""
        return self.mode.plan.penalty.strength

    def omega(self) -> float:
        """The same on every rank."""
        plan = self.mode.plan
        with self.mode.agreeing():
            omegas = plan.omegas()
        if len(omegas) == 1 and self.given == [self.strength]:
            return omegas[0]
        return (
            sum(strength * value for strength, value in zip(self.given, omegas, strict=True)) / self.strength
        )

    def start_masks(self, masks: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Zeroes the flagged entries of each weight, and keeps them zero."""
        listener = Masks(self.hook)
        listener.add(masks)
        listener.project()
        self.replace_masks(listener)

    def replace_masks(self, listener: Masks | None) -> None:
        dispatcher = self.hook.dispatcher
        if self.masks is not None:
            dispatcher.remove(self.masks)
        self.masks = listener
        if listener is not None and self.hook in dispatcher.listeners:
            dispatcher.add(listener, [])
