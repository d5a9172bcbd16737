"""Something at work on an optimizer. Users see it through a `Handle`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .checks import State, StoredState, check_count, check_state
from .kernels.device import Deferred
from .model.wrappers import Model, as_model, refuse_deepspeed
from .optimizers.dispatch import Dispatcher, Listener, Scaling
from .optimizers.families import warn_of_assumptions
from .optimizers.wrappers import unwrap_optimizer
from .replicas import Replicas
from .stored import FORMAT, upgraded


class NoWeights(ValueError):
    """The optimizer has none of the selected weights."""


class StillFrozen(NoWeights):
    """Some of them are frozen, and may join it later."""


class Hook(Listener):
    """A subclass calls `listen` once it is set up, and `begin_step` names the phases that it acts in."""

    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        refuse_deepspeed(model)
        self.model, self._stack = as_model(model), unwrap_optimizer(optimizer)
        self.replicas = Replicas(model if isinstance(model, nn.Module) else self.model)
        self.optimizer, self.wrappers = self._stack
        self.dispatcher = Dispatcher.of(self.optimizer)
        self.paused = False
        self.skips_batch = False  # set by a trainer that steps without gradients; `paused` is the user's
        self.on_removal: list[Callable[[], None]] = []
        self._step = 0
        self._maybe_taken: Deferred | None = None
        self.written: set[Tensor] = set()  # the weights that it changes in place

    def listen(self, assumption: str | None) -> None:
        """The last part of attaching. `assumption` is as in `warn_of_assumptions`."""
        warn_of_assumptions(self._stack, assumption)
        self.dispatcher.add(self, self._stack.wrappers)

    def remove(self) -> None:
        self.dispatcher.remove(self)
        while self.on_removal:
            self.on_removal.pop()()

    @property
    def step(self) -> int:
        if self._maybe_taken is not None:
            self._step += int(self._maybe_taken.read())
            self._maybe_taken = None
        return self._step

    @property
    def is_acting(self) -> bool:
        return not (self.paused or self.skips_batch)

    @property
    def strength(self) -> float:
        return 0.0

    def factor(self) -> float:
        return 1.0

    def set_factor(self, value: float) -> None:
        raise AttributeError(
            "Only a handle from attach has a factor to set. Change penalty.strength instead."
        )

    def describe(self) -> str:
        """Stored states carry this text."""
        raise NotImplementedError

    def report(self) -> list[str]:
        if not self.step:
            return [f"{self.describe()}: 0 steps. It has had no effect."]
        return [f"{self.describe()}: {self.step:,} {'step' if self.step == 1 else 'steps'}."]

    def metrics(self) -> dict[str, float]:
        return {}

    @property
    def kept_step(self) -> int | None:
        """Of the best weights, if it keeps them."""
        return None

    def call_to_paste(self, step: int | None) -> list[str]:
        """The code that repeats the strengths which led to this step, or else the present ones."""
        return []

    def load_best(self) -> None:
        raise ValueError(
            "This handle keeps no weights. Use torchreg.keep_best, or regularize(..., keep_best=True)."
        )

    def check_best(self, state: StoredState) -> None:
        """Raises if it cannot take the best weights in this state."""
        raise ValueError("This state has the best weights so far, which would be lost. Pass keep_best=True.")

    def masks(self) -> dict[str, Tensor]:
        """By parameter name, the entries that it keeps at zero."""
        return {}

    def state_dict(self) -> State:
        return {"format": FORMAT, "hook": self.describe(), "step": self.step, "estimates": {}}

    def load_state_dict(self, state: StoredState) -> None:
        check_state("handle", state, FORMAT, ("hook", "step", "estimates"))
        if state["hook"] != self.describe():
            raise ValueError(
                f"This state was saved by {state['hook']}, but this hook is {self.describe()}. "
                "Attach the same penalty in the same way, or start without the state."
            )
        step = check_count("The state's step", state["step"], minimum=0)
        self._load(upgraded(state, self.model, self.optimizer))
        self._step, self._maybe_taken = step, None

    def _load(self, state: StoredState) -> None:
        """Loads a subclass's share of the state, or raises before changing anything."""

    def count_step(self, scaling: Scaling) -> None:
        if isinstance(scaling.taken, torch.Tensor):
            self._step, self._maybe_taken = self.step, Deferred(scaling.taken)
        else:
            self._step += 1
