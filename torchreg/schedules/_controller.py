"""Schedules that react to training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a controller can see. Later releases may add fields.

    Attributes:
        step: The optimizer steps made so far.
        strength: The penalty's own, before the controller's factor.
        makes_zeros: Whether a proximal step can set weights to exactly zero.
        omega: Measures Ω now. The result is the same on every rank.
        sparsity: Measures the selected weights' share of exact zeros.
    """

    step: int
    strength: float
    makes_zeros: bool
    omega: Callable[[], float]
    sparsity: Callable[[], float]


class Controller(ABC):
    """A schedule that reacts to training. Each handle needs one of its own.

    To write one, define the four methods below. This one halves the strength whenever Ω has fallen by half:

    >>> import torch, torchreg
    >>> class Halving(torchreg.schedules.Controller):
    ...     def start(self, context):
    ...         self.factor, self.omega = 1.0, context.omega()
    ...         return self.factor
    ...
    ...     def update(self, context):
    ...         if (omega := context.omega()) <= self.omega / 2:
    ...             self.factor, self.omega = self.factor / 2, omega
    ...         return self.factor
    ...
    ...     def state_dict(self):
    ...         return {"factor": self.factor, "omega": self.omega}
    ...
    ...     def load_state_dict(self, state):
    ...         self.factor, self.omega = state["factor"], state["omega"]
    >>> w = torch.ones(1, requires_grad=True)
    >>> optimizer = torch.optim.SGD([w], lr=0.25)
    >>> handle = torchreg.attach(torchreg.L2(1.0), w, optimizer, schedule=Halving())
    >>> optimizer.step()
    >>> handle.strength
    0.5
    """

    @abstractmethod
    def start(self, context: Context) -> float:
        """The factor for the first step. Called when the hook is attached."""

    @abstractmethod
    def update(self, context: Context) -> float:
        """The factor for the next step. Called after each optimizer step."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Everything that `update` remembers, as numbers, strings and tensors."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a `state_dict()`. Called after `start`."""
