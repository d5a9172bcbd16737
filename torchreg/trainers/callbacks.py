"""What the Lightning and Hugging Face callbacks share: options, labels, handles and their state."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from .._core.checks import State, check_count
from .._core.evaluation import Loss
from .._core.handle import Handle
from .._core.hook import Hook, NoWeights, StillFrozen
from .._core.stored import Unpickled
from ..auto.controller import Auto
from ..auto.regularize import EVERY, Chosen
from ..hooks import constraint, regularizer
from ..hooks.controller import Controller, Schedule
from ..penalties.base import Penalty
from ..validation.best import BestWeights
from ..validation.judge import Score
from .host import Host, TrainerValidation


class Hosted(Unpickled):
    """A callback of torchreg's."""

    _host: Any = None
    _has_fresh_host = False
    _digest: object = None  # of the validation data in its last fit

    def _share_host(self, callbacks: Iterable[object], host: Callable[[], Host]) -> None:
        """At the start of a fit, the first one that is called makes a host for all."""
        if not self._has_fresh_host:
            shared = host()
            for each in (each for each in callbacks if isinstance(each, Hosted)):
                each._host, each._has_fresh_host = shared, True
        self._has_fresh_host = False

    def _has_new_data(self, validation: TrainerValidation) -> bool:
        before, self._digest = self._digest, validation.digest
        return before not in (None, self._digest)


class Core(Hosted):
    """Attaches one handle per optimizer while training runs."""

    _DEFAULT_NAME: ClassVar[str]
    _OPTIMIZERS: ClassVar[int | None] = None  # how many the trainer can have
    verbose, keep_best = True, False
    _offered_at, _trainer_s_best = -1, None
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

    def _hooks(self) -> list[Hook]:
        return [hook for handle in self.handles for hook in handle._hooks()]

    def _masks(self) -> dict[str, Tensor]:
        return {name: mask for hook in self._hooks() for name, mask in hook.masks().items()}

    def _find_label(self, callbacks: Iterable[object]) -> None:
        """Unnamed instances are numbered from the second on."""
        if self.name is None:
            alike = [c for c in callbacks if isinstance(c, Core) and c._DEFAULT_NAME == self._DEFAULT_NAME]
            position = [c for c in alike if c.name is None].index(self)
            self._label = f"{self._DEFAULT_NAME}-{position + 1}" if position else self._DEFAULT_NAME

    def _attach(self, optimizer: Optimizer) -> Handle:
        raise NotImplementedError

    def _attach_all(self, optimizers: Sequence[Optimizer], saved: State) -> None:
        self._remove_all()
        self._handles, self._saved, self._optimizers, self._offered_at = {}, {}, list(optimizers), -1
        problem = ValueError(f"{type(self).__name__} needs an optimizer from configure_optimizers.")
        for index in range(len(optimizers)) if self.optimizer_index is None else [self.optimizer_index]:
            self._check_index(index, len(optimizers))
            try:
                handle = self._handles[index] = self._attach(optimizers[index])
            except NoWeights as error:
                problem = error
                continue
            if str(index) in saved:
                handle.load_state_dict(saved[str(index)])
        self._is_waiting = not self._handles
        if self._is_waiting and not (self._host.hints.thaws and isinstance(problem, StillFrozen)):
            raise problem
        for hook in self._hooks():
            auto = getattr(hook, "schedule", None)
            if isinstance(auto, Auto) and self._has_new_data(auto.held_out):  # type: ignore[arg-type]
                auto._forget_losses()
        if best := self._best():
            self._trainer_s_best = self._host.best_so_far()
            best.offer() if best.record.awaits_trainer else best.score_again()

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

    def _refuse_two_keepers(self, callbacks: Iterable[object]) -> None:
        if sum(isinstance(each, Core) and each.keep_best for each in callbacks) > 1:
            raise ValueError("Two callbacks would each choose the last weights. Leave keep_best to one.")

    def _best(self) -> BestWeights | None:
        return next((hook for hook in self._hooks() if isinstance(hook, BestWeights)), None)

    def _keeper(self, optimizer: Optimizer, validation: TrainerValidation) -> BestWeights:
        self._validation = validation
        return BestWeights(optimizer, validation, checks_itself=False)

    def _take_results(self) -> None:
        """The trainer has just validated."""
        if (best := self._best()) is None:
            return
        best.record.awaits_trainer, score = False, self._validation.trainer_s_score()
        measure = self._validation.measure
        if score is not None or measure is None or measure.is_loss:
            best.offer(score)
            self._offered_at = self._host.step

    def _take_the_trainer_s_best(self) -> None:
        """A monitored value may be logged after validation, or by a callback."""
        if (best := self._best()) is None or (now := self._host.best_so_far()) is self._trainer_s_best:
            return
        self._trainer_s_best, measure = now, self._validation.measure
        if now is not None and measure is not None and self._offered_at != self._host.step:
            measure.read()  # which tells whether torchreg can
            if self._validation.obstacle:
                best.offer(Score(score=self._host.agreed({"": now})[""]))

    def _before_a_batch(self) -> None:
        self._take_the_trainer_s_best()
        if best := self._best():
            best.check_if_due()

    def _settle(self) -> None:
        if best := self._best():
            self._take_the_trainer_s_best()
            best.settle(is_validated=self._offered_at == self._host.step)

    def _finish(self, prints: bool) -> None:
        self._remove_all()
        if self._is_waiting:
            warnings.warn(f"The weights of {self._label!r} stayed frozen, so it had no effect.", stacklevel=2)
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
        cut: dict[str, object] = {"_handles": {}, "_optimizers": [], "_host": None, "_validation": None}
        return vars(self) | cut | {"_saved": self._states()}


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
        loss: Loss | str | None = None,
        optimizer_index: int | None = None,
        name: str | None = None,
        verbose: bool = True,
    ) -> None:
        has_options = (mode, precondition, compile, cautious) != ("gradient", True, False, False)
        if penalty is not None:
            regularizer.check_options(penalty, mode, schedule, cautious)
        elif has_options or not isinstance(schedule, Auto | None):
            raise ValueError(
                "Without a penalty, Regularize chooses the mode and steers λ itself. Pass a penalty, or "
                "leave out mode, precondition, compile, cautious and any schedule but Auto."
            )
        if loss is not None and not (penalty is None or keep_best or isinstance(schedule, Auto)):
            raise ValueError("Only keep_best and Auto read a validation loss. Leave out loss=.")
        super().__init__(optimizer_index, name, verbose)
        self.penalty, self.cautious, self.keep_best, self.loss = penalty, cautious, keep_best, loss
        self.mode, self.schedule, self.precondition, self.compile = mode, schedule, precondition, compile

    def _attach(self, optimizer: Optimizer) -> Handle:
        host, validation = self._host, None
        schedule = copy.deepcopy(self.schedule) if isinstance(self.schedule, Controller) else self.schedule
        if self.penalty is None and schedule is None:
            schedule = Auto(every=EVERY)
        if isinstance(schedule, Auto):
            validation = host.validation(schedule.loss or self.loss, True, schedule.validation)
            schedule.validation, schedule.loss = validation, validation.evaluator.loss
        if self.penalty is None:
            assert isinstance(schedule, Auto)
            handle: Handle = Chosen(host.model, optimizer, schedule, host.hints)
        else:
            options = self.mode, schedule, self.precondition, self.compile, self.cautious
            handle = Handle(regularizer.Regularizer(self.penalty, host.model, optimizer, *options))
        if self.keep_best and self._best() is None:  # one keeps the whole model
            handle._also_keep(lambda: self._keeper(optimizer, validation or host.validation(self.loss)))
        return handle


class Keeping(Core):
    _DEFAULT_NAME, keep_best = "keep_best", True

    def __init__(self, loss: Loss | str | None = None, *, verbose: bool = True) -> None:
        super().__init__(0, None, verbose)
        self.loss = loss

    def _attach(self, optimizer: Optimizer) -> Handle:
        return Handle(self._keeper(optimizer, self._host.validation(self.loss)))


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

    def _attach(self, optimizer: Optimizer) -> Handle:
        options = self.bound, self.per, self.equal
        return Handle(constraint.Constraint(self.penalty, self._host.model, optimizer, *options))
