"""What the Lightning and Hugging Face callbacks share: options, labels, handles and their state."""

import copy
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import ClassVar, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from .._core.checks import State, check_count
from .._core.evaluation import Loss
from .._core.handle import Handle
from .._core.hook import Hook, NoWeights, StillFrozen
from .._core.model.wrappers import unwrap
from .._core.replicas import Replicas
from .._core.stored import Unpickled
from ..auto import regularize as chosen
from ..auto.default_penalties import TrainerHints
from ..hooks import constraint, regularizer
from ..hooks.controller import Schedule
from ..hooks.regularizer import Regularizer
from ..penalties.base import Penalty
from ..schedules import Auto, Controller
from ..validation.best import BestWeights
from ..validation.curves import Curves
from ..validation.scheduled import Validation


class Host(Protocol):
    """A trainer, as the source of the model and of `Auto`'s defaults."""

    model: nn.Module
    hints: TrainerHints

    def validation(self) -> Iterable[object]: ...

    def training(self) -> Iterable[object]: ...

    def loss(self, own: Loss | None, needs_gradient: bool) -> Loss:
        """The user's own or the trainer's, run on a batch as the trainer would."""


class Core(Unpickled):
    """Attaches one handle per optimizer while training runs."""

    _DEFAULT_NAME: ClassVar[str]
    _OPTIMIZERS: ClassVar[int | None] = None  # how many the trainer can have
    verbose, keep_best = True, False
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

    def _refuse_lost_state(self, stored: Iterable[str], callbacks: Iterable[object]) -> None:
        """For a callback that finds no state. If all stored ones have an owner, it is new and starts."""
        owned = {each._key for each in callbacks if isinstance(each, Core)}
        if orphans := [key for key in stored if key.startswith("torchreg[") and key not in owned]:
            raise ValueError(
                f"The checkpoint has the state of {orphans[0]}, which no callback takes, and none for "
                f"{self._key}. Its schedule and its zeros would be lost. Give the callback its former name."
            )

    @property
    def _key(self) -> str:
        # Until the unnamed instances are numbered, their keys only need to differ.
        return f"torchreg[{self._label or id(self)}]"

    def _best(self) -> BestWeights | None:
        hooks = [hook for hook in self._hooks().values() if isinstance(hook, Regularizer)]
        return next((hook.best for hook in hooks if hook.best is not None), None)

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
        cautious: bool = False,
        keep_best: bool = False,
        optimizer_index: int | None = None,
        name: str | None = None,
        verbose: bool = True,
    ) -> None:
        if penalty is not None:
            regularizer.check_options(penalty, mode, schedule, cautious)
        elif (
            mode != "gradient"
            or compile
            or cautious
            or not precondition
            or not isinstance(schedule, Auto | None)
        ):
            raise ValueError(
                "Without a penalty, Regularize chooses the mode and steers λ itself. Pass a penalty, or "
                "leave out mode, precondition, compile, cautious and any schedule but Auto."
            )
        super().__init__(optimizer_index, name, verbose)
        self.penalty, self.cautious, self.keep_best = penalty, cautious, keep_best
        self.mode, self.schedule, self.precondition, self.compile = mode, schedule, precondition, compile

    def _on_weights(self) -> Penalty | None:
        return self.penalty

    def _uses_defaults(self) -> bool:
        """Whether its checks are on the trainer's own validation data and loss."""
        return not (
            isinstance(self.schedule, Auto) and (self.schedule.loss or self.schedule.validation is not None)
        )

    def _attach(self, optimizer: Optimizer, host: Host) -> Handle:
        schedule = copy.deepcopy(self.schedule) if isinstance(self.schedule, Controller) else self.schedule
        keeps = self.keep_best and self._best() is None  # one handle keeps the whole model
        if self.penalty is None and schedule is None:
            schedule = Auto(every=chosen.EVERY)
        if isinstance(schedule, Auto):
            schedule.loss = host.loss(schedule.loss, needs_gradient=True)
            if schedule.validation is None:
                schedule.validation = host.validation()
            if self.penalty is None:
                return chosen.chosen_for(host.model, optimizer, schedule, host.hints, keeps)
        penalty = self._on_weights()
        assert penalty is not None
        options = self.mode, schedule, self.precondition, self.compile, self.cautious
        hook = Regularizer(penalty, host.model, optimizer, *options)
        if keeps and isinstance(schedule, Auto):
            hook.keep_best(lambda: schedule.held_out)
        elif keeps:
            hook.keep_best(
                lambda: Validation(host.model, host.validation(), host.loss(None, False), "keep_best")
            )
        return Handle(hook)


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


class Drawing:
    """What the `Curves` callbacks share."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = "auto",
        *,
        loss: Loss | None = None,
        test: Iterable[object] | None = None,
        verbose: bool = True,
    ) -> None:
        self.log_dir, self.loss, self.test, self.verbose = log_dir, loss, test, verbose
        self._curves: Curves | None = None
        self._saved: State | None = None
        self._best: BestWeights | None = None

    def _start(self, host: Host, callbacks: Iterable[object], folder: str | os.PathLike[str]) -> None:
        """`folder` is the trainer's own."""
        keepers = [each for each in callbacks if isinstance(each, Regularizing) and each._uses_defaults()]
        self._best = (
            next(filter(None, (each._best() for each in keepers)), None) if self.loss is None else None
        )
        self._curves = Curves(
            host.model,
            host.loss(self.loss, needs_gradient=False),
            folder if self.log_dir == "auto" else self.log_dir,
            train=host.training(),
            validation=self._best.validation if self._best else host.validation(),
            test=self.test,
        )
        ranks = Replicas(unwrap(host.model)).group_or_world  # a trainer calls us on all of them
        for split in self._curves._splits.values():
            split.ranks = ranks
        if self._saved is not None:
            self._curves.load_state_dict(self._saved)

    def _log(self, step: int) -> None:
        if self._curves is not None and step not in [point.step for point in self._curves._points[-1:]]:
            self._curves._log(step, None if self._best is None else self._best.step)

    def report(self) -> str:
        """As `torchreg.Curves.report`."""
        return "Training has not begun." if self._curves is None else self._curves.report()

    def _finish(self, prints: bool) -> None:
        if prints and self.verbose:
            print(f"torchreg: {self.report()}")

    def __getstate__(self) -> dict[str, object]:
        saved = self._saved if self._curves is None else self._curves.state_dict()
        return vars(self) | {"_saved": saved, "_curves": None, "_best": None}
