"""What `attach`, `constrain`, `regularize` and `keep_best` return."""

from collections.abc import Callable
from typing import NoReturn, Self

from .checks import State, StoredState
from .hook import Hook
from .stored import Unpickled


class Detached(Unpickled, Hook):
    """What is left of a hook in a copy of its handle."""

    step, strength = 0, 0.0  # plain values, in the place of a hook's properties

    def __init__(self, handle: "Handle") -> None:
        self.step, self.paused, self.strength = handle.step, handle.paused, handle.strength
        self._factor, self._state, self._report = handle.factor, handle.state_dict(), [handle.report()]

    def factor(self) -> float:
        return self._factor

    def describe(self) -> str:
        return f"a detached copy of {self._state['hook']}"

    def report(self) -> list[str]:
        return self._report or [self.describe()]

    def state_dict(self) -> State:
        return self._state

    def remove(self) -> None: ...

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            "This handle is a copy, which no optimizer has. Attach again, and load its state_dict()."
        )

    set_factor = metrics = load_best = check_best = load_state_dict = _refuse


class Handle:
    """A penalty, a constraint or `keep_best` at work on an optimizer. A `with` block removes it on exit."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._best: Hook | None = None  # a `keep_best` beside it

    def _also_keep(self, best: Callable[[], Hook]) -> Self:
        """If that cannot work, nothing stays attached."""
        try:
            self._best = best()
        except BaseException:
            self.remove()
            raise
        return self

    def _hooks(self) -> list[Hook]:
        return [self._hook, self._best] if self._best else [self._hook]

    @property
    def step(self) -> int:
        """The optimizer steps so far, without those that a GradScaler skipped."""
        return self._hook.step

    @property
    def factor(self) -> float:
        """What the penalty's strength is multiplied by in the next step.

        It can be set on a handle from `attach` that has no schedule. A constraint's is always 1.
        """
        return self._hook.factor()

    @factor.setter
    def factor(self, value: float) -> None:
        self._hook.set_factor(value)

    @property
    def strength(self) -> float:
        """The λ in force: the penalty's strength times `factor`."""
        return self._hook.strength

    @property
    def paused(self) -> bool:
        """While this is set to True, the hook leaves the optimizer's steps alone and does not count them."""
        return self._hook.paused

    @paused.setter
    def paused(self, value: bool) -> None:
        for hook in self._hooks():
            hook.paused = bool(value)

    def metrics(self) -> dict[str, float]:
        """Measures "sparsity", and "<Term>/value" and "<Term>/strength" for each term, such as "L2/value".

        "<Term>/pull" is the norm of λ∇Ω over that of the data's gradient, or in decoupled mode the penalty's
        step over the optimizer's. "SpectralNorm/norm/<weight>" is each layer's σ. The second term of a class
        is "L2-2". Measuring changes nothing in the run, and costs nothing until it is called. Under FSDP2,
        call it on every rank.
        """
        return self._hook.metrics()

    def report(self) -> str:
        """Each λ, whether the model overfitted, which weights were kept, a call to paste."""
        lines = self._hook.report()
        lines += [line for line in self._best.report() if line not in lines] if self._best else []
        return "\n".join(lines + self._hook.call_to_paste(self._best.kept_step if self._best else None))

    def load_best(self) -> None:
        """With `keep_best`: checks the weights once more, and writes the best of all checks into the model.

        Under DDP, call it on every rank.
        """
        (self._best or self._hook).load_best()

    def remove(self) -> None:
        """Stops the hook. Calling it again does nothing."""
        for hook in self._hooks():
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def state_dict(self) -> State:
        """A snapshot that `torch.load(weights_only=True)` can read. Under FSDP2, call it on every rank."""
        return (self._best.state_dict() if self._best else {}) | self._hook.state_dict()

    def load_state_dict(self, state: StoredState) -> None:
        """Continues from a snapshot. Strengths and other arguments stay as they were given.

        Raises:
            ValueError: The state is from another kind of hook or a newer format. Nothing has changed.
        """
        if "best" in state:
            (self._best or self._hook).check_best(state)
        self._hook.load_state_dict(state)
        if self._best is not None:
            self._best.load_state_dict({"best": None, **state, "hook": self._best.describe()})

    def __reduce__(self) -> tuple[type["Handle"], tuple[Detached]]:
        """A copy, as in a copied model, keeps the state and acts on nothing."""
        return Handle, (self._hook if isinstance(self._hook, Detached) else Detached(self),)

    def __repr__(self) -> str:
        return f"Handle({self._hook.describe()}, step={self.step}, strength={self.strength:g})"
