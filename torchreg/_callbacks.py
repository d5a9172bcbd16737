"""What the Lightning and Hugging Face callbacks share: options, labels, handles and their state."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from typing import ClassVar, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from ._core.checks import State, check_count
from ._core.evaluation import Loss
from .auto import regularize as chosen
from .auto.default_penalties import TrainerHints
from .hooks import constraint, regularizer
from .hooks.controller import Schedule
from .hooks.handle import Handle
from .hooks.hook import Hook, NoWeights, StillFrozen
from .penalties.base import Penalty
from .schedules import Auto, Controller


class Host(Protocol):
    """A trainer, as the source of the model and of `Auto`'s defaults."""

    model: nn.Module
    hints: TrainerHints

    def validation(self) -> Iterable[object]: ...

    def loss(self, own: Loss | None, optimizer: Optimizer) -> Loss:
        """The user's own or the trainer's, run on a batch as the trainer would."""


class Core:
    """Attaches one handle per optimizer while training runs."""

    _DEFAULT_NAME: ClassVar[str]
    _OPTIMIZERS: ClassVar[int | None] = None  # how many the trainer can have
    verbose = True
    _is_waiting = False  # for frozen weights to join an optimizer

    def __init__(self, optimizer_index: int | None, name: str | None, verbose: bool) -> None:
        if optimizer_index is not None:
            self._check_index(check_count("optimizer_index", optimizer_index, minimum=0), self._OPTIMIZERS)
        self.optimizer_index, self.name, self.verbose = optimizer_index, name, verbose
        self._label = name
        self._handles: dict[int, Handle] = {}
        self._optimizers: list[Optimizer] = []
        self._saved: State = {}  # by the optimizer's index, for handles that are yet to be attached

    @staticmethod
    def _check_index(index: int, count: int | None) -> None:
        if count is not None and index >= count:
            have = "one optimizer" if count == 1 else f"{count} optimizers"
            raise ValueError(f"optimizer_index is {index}, but the trainer has {have}, counted from 0.")

    @property
    def handles(self) -> list[Handle]:
        """One for each optimizer that the callback acts on, during and after training."""
        return list(self._handles.values())

    def _hooks(self) -> dict[int, Hook]:
        return {index: each._hook for index, each in self._handles.items() if isinstance(each._hook, Hook)}

    def _masks(self) -> dict[str, Tensor]:
        return {name: mask for hook in self._hooks().values() for name, mask in hook.masks().items()}

    def _find_label(self, callbacks: Iterable[object]) -> None:
        """Unnamed instances are numbered from the second on."""
        if self.name is None:
            alike = [c for c in callbacks if isinstance(c, Core) and c._DEFAULT_NAME == self._DEFAULT_NAME]
            position = [c for c in alike if c.name is None].index(self)
            self._label = f"{self._DEFAULT_NAME}-{position + 1}" if position else self._DEFAULT_NAME

    def _attach(self, optimizer: Optimizer, host: Host) -> Handle:
        raise NotImplementedError

    def _attach_all(self, optimizers: Sequence[Optimizer], host: Host, saved: State) -> None:
        self._remove_all()
        self._handles, self._saved, self._optimizers = {}, {}, list(optimizers)
        problem = ValueError(
            f"{type(self).__name__} needs an optimizer. Return one from configure_optimizers."
        )
        for index in range(len(optimizers)) if self.optimizer_index is None else [self.optimizer_index]:
            self._check_index(index, len(optimizers))
            try:
                handle = self._handles[index] = self._attach(optimizers[index], host)
            except NoWeights as error:
                problem = error
                continue
            if str(index) in saved:
                handle.load_state_dict(saved[str(index)])
        self._is_waiting = not self._handles
        if self._is_waiting and not (host.hints.thaws and isinstance(problem, StillFrozen)):
            raise problem

    def _warn_of_lost_state(self, step: int) -> None:
        warnings.warn(
            f"Training resumes at step {step}, but the checkpoint has no state of torchreg's {self._label!r} "
            "callback. It starts afresh: schedules restart, and zeros that were held are not. Resume from a "
            "whole checkpoint, with the callback's name as it was.",
            stacklevel=2,
        )

    def _finish(self, prints: bool) -> None:
        self._remove_all()
        if self._is_waiting:
            warnings.warn(
                f"The weights that {self._label!r} selects stayed frozen, so it had no effect.", stacklevel=2
            )
        for handle in self.handles if prints and self.verbose else ():
            print(f"torchreg: {handle.report()}")

    def _remove_all(self) -> None:
        for handle in self.handles:
            handle.remove()

    def _metrics(self, index: int) -> dict[str, float]:
        prefix = f"{self._label}/optimizer-{index}" if len(self._handles) > 1 else self._label
        return {f"{prefix}/{key}": value for key, value in self._handles[index].metrics().items()}

    def _states(self) -> State:
        return self._saved or {str(index): handle.state_dict() for index, handle in self._handles.items()}

    def __getstate__(self) -> dict[str, object]:
        """A copy has the state, and no hold on the model or its optimizers."""
        return vars(self) | {"_saved": self._states(), "_handles": {}, "_optimizers": []}


class Regularizing(Core):
    _DEFAULT_NAME = "penalty"

    def __init__(
        self,
        penalty: Penalty | None = None,
        *,
        mode: str = "gradient",
        schedule: Schedule | None = None,
        precondition: bool = True,
        compile: bool = False,
        optimizer_index: int | None = None,
        name: str | None = None,
        verbose: bool = True,
    ) -> None:
        if penalty is not None:
            regularizer.check_options(penalty, mode, schedule)
        elif mode != "gradient" or compile or not precondition or not isinstance(schedule, Auto | None):
            raise ValueError(
                "Without a penalty, Regularize chooses the mode and steers λ itself. Pass a penalty, or "
                "leave out mode, precondition, compile and any schedule but Auto."
            )
        super().__init__(optimizer_index, name, verbose)
        self.penalty = penalty
        self.mode, self.schedule, self.precondition, self.compile = mode, schedule, precondition, compile

    def _attach(self, optimizer: Optimizer, host: Host) -> Handle:
        schedule = copy.deepcopy(self.schedule) if isinstance(self.schedule, Controller) else self.schedule
        if self.penalty is None and schedule is None:
            schedule = Auto(every=chosen.EVERY)
        if isinstance(schedule, Auto):
            schedule.loss = host.loss(schedule.loss, optimizer)
            if schedule.validation is None:
                schedule.validation = host.validation()
            if self.penalty is None:
                return chosen.chosen_for(host.model, optimizer, schedule, host.hints)
        assert self.penalty is not None
        return regularizer.attach(
            self.penalty,
            host.model,
            optimizer,
            mode=self.mode,
            schedule=schedule,
            precondition=self.precondition,
            compile=self.compile,
        )


class Constraining(Core):
    _DEFAULT_NAME = "constraint"

    def __init__(
        self,
        penalty: Penalty,
        *,
        bound: float,
        per: str = "model",
        equal: bool = False,
        optimizer_index: int | None = None,
        name: str | None = None,
        verbose: bool = True,
    ) -> None:
        constraint.check_options(penalty, bound, per, equal)
        super().__init__(optimizer_index, name, verbose)
        self.penalty, self.bound, self.per, self.equal = penalty, bound, per, equal

    def _attach(self, optimizer: Optimizer, host: Host) -> Handle:
        return constraint.constrain(
            self.penalty, host.model, optimizer, bound=self.bound, per=self.per, equal=self.equal
        )
