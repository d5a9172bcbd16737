"""`keep_best`: the best of the weights and of their running average, by the user's own measure."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._core.checks import State, StoredState, check_module, check_state
from .._core.evaluation import Loss
from .._core.handle import Handle
from .._core.hook import Hook
from .._core.optimizers.dispatch import Dispatcher, Listener, Phases, Scaling
from .._core.optimizers.schedule_free import is_schedule_free
from .._core.stored import FORMAT, owner_of
from .._core.tensors import is_sharded, outside_autograd, parameters_of
from .edits import WATCHED_STEPS, EditWatch
from .judge import Judge, Score
from .record import Record, doubt
from .scheduled import Validation
from .verdict import Story
from .weights import Snapshot, TrainedWeights

_CLEARLY = 0.01  # of a score; a device's arithmetic does not move it so far
_EVERY, _WINDOW = 2, 0.15  # the average moves every second step, and covers the last 15% of the run


def keep_best(
    model: nn.Module,
    optimizer: Optimizer,
    validation: Iterable[object],
    loss: Loss,
    score: Callable[[Any], Any] | None = None,
) -> Handle:
    """Keeps the best of the weights and of their running average, for `load_best()`. It changes no step.

    It works beside any penalty, or none. A classifier is judged at its best temperature, and the kept weights
    have that factor in their last layer. It holds two copies of the trained weights, one of them on the CPU.

    Args:
        model: Under DDP, the wrapped model.
        optimizer: Checks come after its steps, and get rarer as the run goes on.
        validation: A DataLoader or a list of batches. Each check reads all of it.
        loss: `loss(model, batch)` gives a batch's mean loss. It gets the model in eval mode.
        score: `score(model)` is your own evaluation, such as F1 over the validation set. Higher is better.
            With it, the score chooses.

    Raises:
        ValueError: The data is empty, the model is sharded, or the optimizer is schedule-free.

    >>> import torch
    >>> _ = torch.manual_seed(0)
    >>> model, x, y = nn.Linear(50, 1), torch.randn(240, 50), torch.randn(240, 1)
    >>> def loss(model, batch):
    ...     return nn.functional.mse_loss(model(batch[0]), batch[1])
    >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
    >>> best = keep_best(model, optimizer, [(x[40:], y[40:])], loss)
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     loss(model, (x[:40], y[:40])).backward()
    ...     optimizer.step()
    >>> last = loss(model, (x[40:], y[40:]))
    >>> best.load_best()
    >>> bool(loss(model, (x[40:], y[40:])) < last / 2)
    True
    """
    check_module("keep_best", model)
    return Handle(BestWeights(optimizer, Validation(model, validation, loss, "keep_best", score)))


class BestWeights(Hook):
    """It only listens to the optimizer."""

    def __init__(self, optimizer: Optimizer, validation: Validation, checks_itself: bool = True) -> None:
        """A trainer's callback calls `check_if_due` before a batch, where the trainer can validate."""
        super().__init__(validation.replicas.given, optimizer)
        assert isinstance(self.model, nn.Module)
        if any(map(is_sharded, self.model.parameters())):
            raise ValueError("keep_best cannot keep a sharded model. Use DDP, or save checkpoints instead.")
        if is_schedule_free(self.optimizer) or any(hasattr(each, "train_mode") for each in self.wrappers):
            raise ValueError("A schedule-free optimizer averages the weights itself. Leave out keep_best.")
        self.validation, self._checks_itself, self.replicas = validation, checks_itself, validation.replicas
        self._head, called = validation.head, validation.evaluator.called or ()
        self._weights = TrainedWeights(self.model, self.optimizer, called, self._head and self._head.layer)
        self.replicas.forget()
        self.record = Record()
        self._scored_by: object = None
        self._beside: list[Listener] = []  # at the latest step, since a trainer removes them before the end
        self._projecting: list[Listener] | None = None
        self._is_limited = True  # by a constraint or exact zeros, until a check tells
        self._is_loaded = self._is_settled = False
        self._watch = EditWatch()
        self.saved_at: str | None = None
        self._unconfirmed: Score | None = None  # the best score of the run, if its weights no longer get it
        self._doubt: str | None = None
        self._story = Story.of(self.model)
        self._story.keeps_best = True
        validation.watch_training()
        self._weights.listen()
        self.dispatcher.add(self, self.wrappers)
        self.on_removal += [self._weights.remove, validation.stop_watching, self._story.join(self.model)]

    def describe(self) -> str:
        return "keep_best"

    @property
    def kept_step(self) -> int | None:
        return self.record.step

    def begin_step(self, scaling: Scaling) -> Phases | None:
        if not self.is_acting:
            return None
        self._watch.before_step()
        if self._checks_itself:
            self.check_if_due()
        return Phases(end_step=self._end_step)

    def _end_step(self, scaling: Scaling) -> None:
        step = self.step + 1  # unless a fused GradScaler has skipped it, which is not worth a wait
        self.count_step(scaling)
        self._is_loaded = self._is_settled = False
        self._unconfirmed = self._doubt = None
        self._beside = self._listeners()
        if step % _EVERY == 0:
            with outside_autograd():
                self._weights.move_average(min(_EVERY / (_WINDOW * step), 1.0))
        steps_left = self.validation.next_due(step, self.validation.examples) - step
        if 0 < steps_left <= WATCHED_STEPS and not self.record.is_edited:
            self._watch.after_step(p for p in parameters_of(self.optimizer) if p.requires_grad)
        if not steps_left:
            self.record.is_due = True
            self._notice_edits()
            # An edit has yet to come. The check waits for it, although statistics then see the next batch.
            if self._checks_itself and not self.record.is_edited:
                self.check_if_due()

    def _notice_edits(self) -> None:
        record = self.record
        record.is_edited = record.is_edited or self.validation.on_any_rank(self._watch.saw_edits())
        if record.is_edited and record.score and record.score.factor > 1:
            record.score, self._scored_by = Score(), None

    def _listeners(self) -> list[Listener]:
        return [each for optimizer in self._weights.optimizers for each in Dispatcher.listeners_of(optimizer)]

    @contextmanager
    def _judging(self) -> Iterator[Judge]:
        """The kept weights are then fit to be compared with the present ones."""
        with outside_autograd():
            self._weights.follow()
            limits = {each: each.limits() for each in (*self._beside, *self._listeners())}
            projecting = [each for each in limits if limits[each].projects]
            if self._projecting is not None and not set(projecting) <= set(self._projecting):
                self._weights.drop("a constraint began")
            self._projecting = projecting
            self._may_keep = all(each.are_met for each in limits.values())
            self._is_limited = any(each.projects or each.makes_zeros for each in limits.values())
            is_free = self._head and not any(self._head.layer.weight in e.bounded for e in limits.values())
            may_temper = bool(is_free and not self.validation.obstacle)
            judge = Judge(self.validation, self._head, may_temper, self.record.is_edited)
            if self._weights.kept is None:
                self.record.score = self.record.step = None
            elif (kept := self.record.score) and self._scored_by != self.validation.identity:
                with self._weights.using(self._weights.kept):
                    again = judge.as_it_is(factor=kept.factor)
                if not self.validation.obstacle:
                    self.record.score = again._replace(next_factor=kept.next_factor)
            self._scored_by = self.validation.identity
            yield judge

    @property
    def _may_average(self) -> bool:
        return not (self._is_limited or self.record.is_edited)

    def _consider(self, judge: Judge, score: Score, is_average: bool = False) -> None:
        """The model has the weights that got this score."""
        record = self.record
        if not is_average and score.factor == 1 and (value := judge.value(score)) is not None:
            record.last = self.step, value
        if self._may_keep and judge.beats(score, record.score):
            self._weights.keep()
            record.score, record.step, record.is_average = score, self.step, is_average

    def offer(self, score: Score | None = None) -> None:
        """The weights as they are, with the trainer's own result for them if it has one."""
        self.record.awaits_trainer = False
        with self._judging() as judge, self.replicas.with_equal_buffers():
            score = score or judge.as_it_is()
            self._consider(judge, score._replace(next_factor=self.record.factor))

    def score_again(self) -> None:
        """What was kept on other validation data, or by another measure."""
        with self._judging():
            pass

    def check_if_due(self) -> None:
        if not self.record.is_due:
            return
        self.record.is_due, since = False, self.step - self.record.checked_at
        with self._judging() as judge:
            # A large model's pass costs too much to score both.
            kinds = [True] if self.validation.is_large else [False, True]
            for is_average in kinds if self._may_average else [False]:
                self._score_one(judge, is_average)
            # Later checks then score a blend of the best and the recent weights, which often beats both.
            self._weights.draw_average_to_kept(min(since / (_WINDOW * max(self.step, 1)), 1.0))
        self.record.checked_at = self.step

    def _score_one(self, judge: Judge, is_average: bool) -> None:
        average = self._weights.using(Snapshot(self._weights.average, {})) if is_average else nullcontext()
        with average, self.replicas.with_equal_buffers():
            if judge.tempers_candidates:
                score = judge.tempered(self.record.factor, self.record.score)
                self.record.factor = score.next_factor
            else:
                is_shared = self._checks_itself and not (is_average or self.record.is_edited)
                score = judge.as_it_is(self.step if is_shared else None)
            self._consider(judge, score, is_average)

    def settle(self, is_validated: bool = False) -> None:
        """The last check. `is_validated` says that the present weights have been offered."""
        if self._is_loaded or self._is_settled:
            return
        if not is_validated:
            self.offer()
        with self._judging() as judge:
            self._score_the_last(judge)
            promised, step = self.record.score, self.record.step
            self._confirm(judge)
            if judge.is_behind(found := self.record.score, promised):  # so the others may have lost unfairly
                with self.replicas.with_equal_buffers():
                    self._consider(judge, judge.as_it_is())
                self._score_the_last(judge)
                self._confirm(judge)
                self._unconfirmed = promised
            if judge.is_behind(found, promised, _CLEARLY):
                self._doubt = doubt(judge, step, promised, found)
        self._is_settled = not self._checks_itself  # a plain loop may change the weights by hand

    def _score_the_last(self, judge: Judge) -> None:
        if judge.tempers_candidates:
            self._score_one(judge, False)
        if self._may_average and self.step >= _EVERY:
            self._score_one(judge, True)

    def _confirm(self, judge: Judge) -> None:
        """What is reported is measured on what will be loaded, in case a copy has missed some state."""
        if self.record.score is not None and self._weights.kept is not None:
            with self._weights.using(self._weights.kept):
                self.record.score = judge.confirmed(self.record.score)

    def may_be_behind(self, value: float) -> bool:
        """A checkpoint of this run with this value, if that has more than the weights."""
        judge, rival, own = Judge(self.validation), Score(value, value), self.record.score
        if own is None or self._is_limited or judge.is_behind(self._unconfirmed or own, rival):
            return False  # that checkpoint may be off target, or is of other data
        return not self._is_settled or judge.is_behind(own, rival)

    def take(self, value: float, step: int) -> None:
        """The model has such a checkpoint now, with all of its state."""
        self._weights.keep()
        self.record.score = Score(score=value) if self.validation.measure else Score(value)
        self.record.step, self.record.is_average, self._doubt = step, False, None

    def load(self) -> bool:
        """False if it has kept nothing."""
        if self.record.score is not None and self._weights.kept is not None:
            with outside_autograd():
                self._weights.load(self._weights.kept)
                for parameter in self._head.layer.parameters() if self._head else ():
                    parameter.mul_(self.record.score.factor)
            self._is_loaded = True
            if self._doubt:
                warnings.warn(self._doubt, stacklevel=4)
        return self._is_loaded

    def load_best(self) -> None:
        self.settle()
        self.load()

    def report(self) -> list[str]:
        lines = self.record.report(self.validation, self._is_loaded)
        if self.saved_at is not None:
            lines.append(f"They are the trainer's best checkpoint: {self.saved_at!a}")
        if obstacle := self.validation.obstacle:
            lines.append(f"{obstacle}, so keep_best went on with only the trainer's own results.")
        if self._weights.dropped:
            lines.append(f"Earlier weights could not be kept, since {self._weights.dropped}.")
        return lines + ([self._doubt] if self._doubt else []) + self.validation.remarks()

    @property
    def value(self) -> float | None:
        """Of the kept weights, by the measure that chose them."""
        return self.record.score and Judge(self.validation).value(self.record.score)

    def state_dict(self) -> State:
        average = {name: mean.to("cpu", copy=True) for name, mean in self._weights.average.items()}
        best = {"average": average, "batch_size": self.validation.batch_size}
        return super().state_dict() | {"best": best | self.record.state_dict(self._weights.kept)}

    def check_best(self, state: StoredState) -> None:
        tensors = self._weights.tensors()
        for name, mean in state["best"]["average"].items():
            if name not in tensors or isinstance(tensors[name], nn.Parameter):
                owner_of(name, mean, tensors)

    def _load(self, state: StoredState) -> None:
        check_state("keep_best", state, FORMAT, ("best",))
        best = state["best"] or {"average": {}, "kept": None, "last": None, "batch_size": None}
        self.record, kept = Record.loaded(best)
        self._weights.resume(best["average"], kept)
        self._scored_by = self._projecting = None
        self._is_loaded = self._is_settled = False
        self.validation.resume(best["batch_size"])
