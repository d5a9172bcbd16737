"""Schedules that react to training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from .._model.wrappers import Resolved
from .._tensors import Scalar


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


class Training(Protocol):
    """What a hook shows the built-in controllers, beyond a `Context`."""

    @property
    def model(self) -> Resolved: ...

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def is_decoupled(self) -> bool: ...

    @property
    def replicas(self) -> ProcessGroup | None:
        """The ranks that hold a copy of the model, where a wrapper says so."""

    def aim_at(self, fraction: float, hold: bool) -> None:
        """Raises if that share of zeros is out of reach. With `hold`, the step that reaches it fixes them."""

    def is_holding(self) -> bool: ...

    def term_names(self) -> list[str]: ...

    def penalised(self) -> list[Tensor]:
        """Every parameter that some term can move."""

    def omega_gradients(self, term: int) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Some parameters at a time, with a term's ∇Ω for them. It leaves the run as it would have been."""


@dataclass(frozen=True, kw_only=True)
class InnerContext(Context):
    training: Training


class PerTerm(Controller):
    """Sets each term's λ itself. The factor that it returns is not used."""

    @abstractmethod
    def _observe(self, step: int, gradient_scale: Scalar) -> None:
        """Called when the data's gradients are ready, before any penalty acts."""

    @abstractmethod
    def _strength(self, term: str) -> float: ...

    @abstractmethod
    def _metrics(self) -> dict[str, float]: ...
