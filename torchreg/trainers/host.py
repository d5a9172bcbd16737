"""A trainer, as the source of what its user has declared: the data, the loss and the monitored metric."""

import atexit
import math
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import nn

from .._core.evaluation import Loss, is_number
from .._core.kernels.device import read_together
from .._core.model.wrappers import unwrap
from .._core.replicas import Replicas, summed
from ..auto.default_penalties import TrainerHints
from ..validation.held_out import Scores
from ..validation.judge import ROUNDING, Score
from ..validation.scheduled import Measure, Validation

_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@cache
def scratch_folder() -> str:
    """For the files of a validation that the user has not asked for."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="torchreg-"), ignore_errors=True)
    return folder


class Monitor(NamedTuple):
    name: str
    sign: int  # 1 if higher is better


class TrainerLoss(NamedTuple):
    function: Loss  # it runs a batch as the trainer would
    name: str | None  # under which the trainer's own validation gives it


class Host:
    """One for each fit, which all of torchreg's callbacks share."""

    hints = TrainerHints()
    monitor: Monitor | None = None
    may_swap_weights = False  # for its validation, and back only after the callbacks have seen the results

    def __init__(self, model: nn.Module) -> None:
        self.model = model  # with its wrappers
        self._validations: dict[object, TrainerValidation] = {}
        self._results: tuple[int, Scores] = -1, {}

    @property
    def step(self) -> int:
        raise NotImplementedError

    def validation_data(self) -> Iterable[object]:
        raise NotImplementedError

    def training_data(self) -> Iterable[object]:
        raise NotImplementedError

    def loss(self, given: Loss | str | None, needs_gradient: bool) -> TrainerLoss:
        raise NotImplementedError

    def validate(self) -> Mapping[str, object]:
        """The trainer's own validation, which no callback, logger or scheduler hears of."""
        raise NotImplementedError

    def tag(self, name: str) -> str | None:
        """Under which `Curves` draws a result of the trainer's, if it does."""
        raise NotImplementedError

    def best_so_far(self) -> object:
        """The monitored value of the trainer's best checkpoint, if it has one."""
        raise NotImplementedError

    def validation(
        self, given: Loss | str | None, needs_gradient: bool = False, data: Iterable[object] | None = None
    ) -> "TrainerValidation":
        loss = self.loss(given, needs_gradient)
        if data is not None:
            return TrainerValidation(self, data, loss._replace(name=None))
        if (key := loss.name or id(given)) not in self._validations:
            self._validations[key] = TrainerValidation(self, self.validation_data(), loss)
        return self._validations[key]

    def read_again(self) -> None:
        """The trainer has new validation loaders."""
        for validation in self._validations.values():
            validation.read(self.validation_data())

    def note_results(self, results: Mapping[str, object]) -> None:
        self._results = self.step, self.agreed(results)

    @property
    def results(self) -> Scores:
        """Of the trainer's validation of the present weights, if it has made one."""
        return self._results[1] if self._results[0] == self.step else {}

    def agreed(self, results: Mapping[str, object]) -> Scores:
        """The numbers among them, as means over the ranks."""
        names = sorted(name for name, value in results.items() if is_number(value))
        numbers = read_together([results[name] for name in names])  # type: ignore[misc]
        device = next(unwrap(self.model).parameters()).device
        *totals, ranks = summed([*numbers, 1], Replicas(self.model).group_or_world(), device)
        return {name: total / ranks for name, total in zip(names, totals, strict=True)}


class TrainerValidation(Validation):
    """It takes the trainer's results where it can, and the trainer's monitor has the last word."""

    def __init__(self, host: Host, data: Iterable[object], loss: TrainerLoss) -> None:
        super().__init__(host.model, data, loss.function, "The callback")
        self._host, self.loss_name = host, loss.name
        self._agrees: bool | None = None  # whether a check gives the trainer's loss
        self._reads_alike = False  # whether torchreg's reading of the measure has given the trainer's
        self._difference: str | None = None
        if host.monitor is not None and host.monitor.name != loss.name:
            self._choose_by(host.monitor)

    def _choose_by(self, monitor: Monitor, is_loss: bool = False) -> None:
        self.measure = Measure(*monitor, partial(self._read, monitor.name), is_loss)

    def _read(self, name: str) -> float | None:
        """A hook may count on the trainer's own turn to validate. A real fault comes again there."""
        if self.obstacle:
            return None
        try:
            with self.evaluator.without_trace():
                results = self._host.validate()
        except (*_FAULTS, FileNotFoundError) as error:
            # The other ranks may be waiting for this one, in the middle of their validation.
            if isinstance(error, torch.OutOfMemoryError) or self.ranks() is not None:
                error.add_note(f"keep_best ran this validation between the trainer's own, to read {name!a}.")
                raise
            self.obstacle = f"A validation between the trainer's own raised {error!a}"
            return None
        if (value := self._host.agreed(results).get(name)) is None:
            self.obstacle = f"The model's validation does not give {name!a}"
        return value

    def _trainer_s_loss(self) -> float | None:
        """A check may differ from it, where the loss draws noise or the trainer reduces it in its own way."""
        if (loss := self._host.results.get(self.loss_name or "")) is None or not math.isfinite(loss):
            return None
        if self._agrees is None and self._host.step:  # untrained weights give every example the same loss
            with self.replicas.with_equal_buffers():
                own = math.nan if self._host.may_swap_weights else self.check()["loss"]
            self._agrees = math.isclose(loss, own, rel_tol=ROUNDING)
            if not self._agrees and self.measure is None:
                self._choose_by(Monitor(str(self.loss_name), -1), is_loss=True)
        return loss if self._agrees else None

    def trainer_s_score(self) -> Score | None:
        """Of the weights that it has just validated."""
        if self.measure is None and (loss := self._trainer_s_loss()) is not None:
            return Score(loss)
        if self.measure is None or (value := self._host.results.get(self.measure.name)) is None:
            return None
        if self._reads_alike:
            return Score(score=value)
        with self.replicas.with_equal_buffers():
            own = self.measure.read()
        if own is not None and self._host.step and not self.measure.is_loss:
            self._reads_alike = math.isclose(own, value, rel_tol=ROUNDING)
            self._difference = None if self._reads_alike else _difference(self.measure.name, value, own)
        return Score(score=value if own is None else own)

    def remarks(self) -> list[str]:
        return super().remarks() + ([self._difference] if self._difference else [])

    def point(self) -> Scores:
        loss = None if self.counts_tokens or self.rows.are_summed else self._trainer_s_loss()
        others = {name: value for name, value in self._host.results.items() if name != self.loss_name}
        own = super().point() if loss is None else {"loss": loss}
        return own | {tag: value for name, value in others.items() if (tag := self._host.tag(name))}


def _difference(name: str, logged: float, own: float) -> str:
    return (
        f"The trainer logged {name} {logged:.4g} where its validation alone gives {own:.4g}, which "
        "chose. Look for noise, a metric that training updates too, or a callback that swaps the weights."
    )
