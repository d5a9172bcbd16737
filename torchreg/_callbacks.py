"""What the Lightning and Hugging Face callbacks share: options, labels, handles and their state."""

import copy
from collections.abc import Iterable, Sequence
from typing import ClassVar, Protocol

from torch import nn
from torch.optim import Optimizer

from ._checks import State, check_count
from ._hooks import constraint, regularizer
from ._hooks.handle import Handle
from ._hooks.hook import NoWeights
from ._penalties.base import Penalty
from .schedules import Auto, Controller
from .schedules._controller import Schedule
from .schedules._validation import Loss

FORMAT = 1


class Host(Protocol):
    """A trainer, as the source of `Auto`'s defaults."""

    def validation(self) -> Iterable[object]: ...

    def loss(self, own: Loss | None, optimizer: Optimizer) -> Loss:
        """The user's own or the trainer's, run on a batch as the trainer would."""


class Core:
    """Attaches one handle per optimizer while training runs."""

    _DEFAULT_NAME: ClassVar[str]
    _OPTIMIZERS: ClassVar[int | None] = None  # how many the trainer can have

    def __init__(self, penalty: Penalty, optimizer_index: int | None, name: str | None) -> None:
        if optimizer_index is not None:
            self._check_index(check_count("optimizer_index", optimizer_index, minimum=0), self._OPTIMIZERS)
        self.penalty, self.optimizer_index, self.name = penalty, optimizer_index, name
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

    def _find_label(self, callbacks: Iterable[object]) -> None:
        """Unnamed instances are numbered from the second on."""
        if self.name is None:
            alike = [c for c in callbacks if isinstance(c, Core) and c._DEFAULT_NAME == self._DEFAULT_NAME]
            position = [c for c in alike if c.name is None].index(self)
            self._label = f"{self._DEFAULT_NAME}-{position + 1}" if position else self._DEFAULT_NAME

    def _attach(self, model: nn.Module, optimizer: Optimizer, host: Host) -> Handle:
        raise NotImplementedError

    def _attach_all(
        self, model: nn.Module, optimizers: Sequence[Optimizer], host: Host, saved: State
    ) -> None:
        self._remove_all()
        self._handles, self._saved, self._optimizers = {}, {}, list(optimizers)
        problem = ValueError(
            f"{type(self).__name__} needs an optimizer. Return one from configure_optimizers."
        )
        for index in range(len(optimizers)) if self.optimizer_index is None else [self.optimizer_index]:
            self._check_index(index, len(optimizers))
            try:
                handle = self._handles[index] = self._attach(model, optimizers[index], host)
            except NoWeights as error:
                problem = error
                continue
            if str(index) in saved:
                handle.load_state_dict(saved[str(index)])
        if not self._handles:
            raise problem

    def _remove_all(self) -> None:
        for handle in self.handles:
            handle.remove()

    def _metrics(self, index: int) -> dict[str, float]:
        prefix = f"{self._label}/optimizer-{index}" if len(self._handles) > 1 else self._label
        return {f"{prefix}/{key}": value for key, value in self._handles[index].metrics().items()}

    def _states(self) -> State:
        return {str(index): handle.state_dict() for index, handle in self._handles.items()} or self._saved

    def __getstate__(self) -> dict[str, object]:
        """A copy has the state, and no hold on the model or its optimizers."""
        return vars(self) | {"_saved": self._states(), "_handles": {}, "_optimizers": []}


class Regularizing(Core):
    _DEFAULT_NAME = "penalty"

    def __init__(
        self,
        penalty: Penalty,
        *,
        mode: str = "gradient",
        schedule: Schedule | None = None,
        precondition: bool = True,
        compile: bool = False,
        optimizer_index: int | None = None,
        name: str | None = None,
    ) -> None:
        regularizer.check_options(penalty, mode, schedule)
        super().__init__(penalty, optimizer_index, name)
        self.mode, self.schedule, self.precondition, self.compile = mode, schedule, precondition, compile

    def _attach(self, model: nn.Module, optimizer: Optimizer, host: Host) -> Handle:
        schedule = copy.deepcopy(self.schedule) if isinstance(self.schedule, Controller) else self.schedule
        if isinstance(schedule, Auto):
            schedule.loss = host.loss(schedule.loss, optimizer)
            if schedule.validation is None:
                schedule.validation = host.validation()
        return regularizer.attach(
            self.penalty,
            model,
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
    ) -> None:
        constraint.check_options(penalty, bound, per, equal)
        super().__init__(penalty, optimizer_index, name)
        self.bound, self.per, self.equal = bound, per, equal

    def _attach(self, model: nn.Module, optimizer: Optimizer, host: Host) -> Handle:
        return constraint.constrain(
            self.penalty, model, optimizer, bound=self.bound, per=self.per, equal=self.equal
        )
