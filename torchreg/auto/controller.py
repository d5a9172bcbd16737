"""λ found within one training run."""

import copy
import math
from collections.abc import Iterable
from typing import Self

from .._core.batches import examples_in
from .._core.checks import State, StoredState, check_count
from .._core.evaluation import Loss, check_loss
from .._core.optimizers.dispatch import Phase, Scaling
from .._core.optimizers.families import decay_rate
from .._core.tensors import outside_autograd
from ..hooks.controller import Context, Controller
from ..hooks.modes import Mode
from ..validation.reading import check_batches
from ..validation.scheduled import Validation
from ..validation.verdict import Steering, Story
from . import overfitting
from .overfitting import Check, Sample
from .probe import Probe
from .progress import Progress
from .search import Reading, Search

_SPACING, _WIDEST = 16, 128  # the steps to the next probe are a sixteenth of those so far, up to 128
_FULL_BATCH = 32  # smaller batches tell less, so they are read more often
_LARGEST_DECAY = 0.3  # of a weight, in one go
_AMPLE = 10  # examples for each weight
_EARLY_STRENGTH = 0.015  # the most for a term that does not wait, on a mean cross-entropy
_FAINT_PULL = 0.05  # what that term begins with


class Auto(Controller):
    """Finds each term's λ during training, from the gradient of the validation loss.

    The penalty stays off until the model overfits, and a term that does not help is turned off again. Its
    strength does not matter, as long as it is positive. The validation data now steers training, so report
    results on a test set. While it is off, training is the same bit for bit.

    Args:
        validation: A DataLoader or a list of batches, from which a bounded sample is taken. A callback
            defaults to the trainer's validation data.
        loss: `loss(model, batch)` gives a batch's mean loss, on the scale of the training loss. It gets the
            model in eval mode. A callback defaults to the trainer's loss.
        every: The fewest optimizer steps per validation batch. Probes get rarer as the run goes on.

    Raises:
        ValueError: The validation data is missing, empty or can be read only once, or the loss has no
            gradient.

    >>> import torch, torchreg
    >>> _ = torch.manual_seed(0)
    >>> model, x, y = torch.nn.Linear(50, 1), torch.randn(240, 50), torch.randn(240, 1)
    >>> def loss(model, batch):
    ...     return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
    >>> optimizer = torch.optim.SGD(model.parameters(), 0.02)
    >>> handle = torchreg.attach(torchreg.L2(), model, optimizer, schedule=Auto([(x[40:], y[40:])], loss))
    >>> for _ in range(400):
    ...     optimizer.zero_grad()
    ...     loss(model, (x[:40], y[:40])).backward()
    ...     optimizer.step()
    >>> handle.strength > 0.05  # the targets are noise
    True
    """

    _sets_each_term = True
    _early: str | None = None  # a classifier's term that does not wait for overfitting
    _collapse_advice = "The validation data asks for that, so the inputs may say nothing about its targets."

    def __init__(
        self, validation: Iterable[object] | None = None, loss: Loss | None = None, every: int = 8
    ) -> None:
        if validation is not None:
            check_batches("validation", validation)
        if loss is not None:
            check_loss(loss)
        self.validation, self.loss, self.every = validation, loss, check_count("every", every)

    def start(self, context: Context) -> float:
        if context._reach is None or context._reach.controller is not self:
            raise TypeError("Auto gives each term its own λ. Pass Auto itself as the schedule of attach.")
        if self.validation is None or self.loss is None:
            raise ValueError(
                "Outside a callback, Auto needs both validation data and a loss, as in "
                "Auto(val_loader, lambda model, batch: criterion(model(batch[0]), batch[1]))."
            )
        if context.strength == 0:
            raise ValueError("The strength is 0, which turns the penalty off. Leave it out for Auto to set.")
        self._mode, self._progress = context._reach.mode, Progress()
        self._probe: Probe | None = None
        if isinstance(self.validation, Validation):  # `regularize` has read it, to choose the terms
            self.held_out = self.validation
        else:
            self.held_out = Validation(self._mode.replicas.given, self.validation, self.loss)
        if weights := self._mode.plan.penalised:  # a loss with no gradient fails now
            self.held_out.evaluator.gradient(self.held_out.sample.first_rows(2).in_place(), weights)
        self.held_out.watch_training()
        self._story = Story.of(self._mode.plan.model)
        self._leave = self._story.join(self._mode.plan.model)
        self._tell()
        return 1.0

    def _finish(self, step: int, factor: float) -> None:
        self.held_out.stop_watching()
        self._leave()

    def _tell(self) -> None:
        progress, is_whole = self._progress, self.held_out.looked_at == self.held_out.examples
        signs = overfitting.can_tell(progress.history), overfitting.has_widened(progress.history)
        steering = Steering(progress.checks, is_whole, *signs, progress.overfit_at)
        self._story.steering[id(self._mode.optimizer)] = steering

    def _looks_after(self, step: int) -> bool:
        """Looks only tell when to start."""
        is_waiting = self._progress.overfit_at is None
        return is_waiting and step == self.held_out.next_due(step, self.held_out.looked_at)

    def _strengths(self, mode: Mode, factor: float) -> list[float]:
        terms, pairs = self._progress.terms, zip(mode.plan.names, mode.given, strict=True)
        return [terms[name].in_force if given and name in terms else 0.0 for name, given in pairs]

    def _is_idle(self, step: int) -> bool:
        acts = (self._early or self._progress.overfit_at is not None) and step % self._mode.period == 0
        return not (acts or step >= self._progress.next_probe or self._looks_after(step + 1))

    def _has_news(self, step: int) -> bool:
        return self._probe is not None or self._looks_after(step)

    def _before_step(self, mode: Mode, scaling: Scaling) -> Phase | None:
        self._probe, progress = None, self._progress
        if mode.step < progress.next_probe or not (weights := self._mode.plan.penalised):
            return None
        self.held_out.stop_watching()
        batch = self._batch = self.held_out.probe_batch(progress.position)
        with outside_autograd():
            loss, gradients = self.held_out.evaluator.gradient(batch.in_place(), weights, progress.loss_scale)
            loss = loss / batch.examples if self.held_out.rows.are_summed else loss  # as in a check
            by_weight = dict(zip(weights, gradients, strict=True))
            examples = batch.examples if progress.is_training_averaged else 1
            scales = progress.loss_scale * examples, scaling.gradient_scale
            self._probe = Probe(mode, loss.to(weights[0].device), by_weight, scales)
        return self._probe.before_update

    def update(self, context: Context) -> float:
        probe, self._probe, step = self._probe, None, context.step
        if self._looks_after(step):
            with outside_autograd(), self._mode.replicas.with_equal_buffers():
                self._progress.checks.append(Check(step, self.held_out.look(step)))
        if probe is not None:
            self._finish_probe(probe)
        return 1.0

    def _finish_probe(self, probe: Probe) -> None:
        progress, held_out = self._progress, self.held_out
        is_counted = examples_in(self._batch.content) is not None
        counts = [held_out.looked_at, self._batch.examples] if is_counted else [math.inf] * 2
        with outside_autograd():
            is_shifted = progress.is_shifted if progress.position else held_out.is_shifted()
            sample, readings, (examples, batch_size, votes, ranks) = probe.finish(*counts, is_shifted, 1)
        progress.is_shifted = votes > 0
        progress.position += 1
        if all(math.isfinite(number) for figures in (sample, *readings) for number in figures):
            self._learn(self._on_training_s_scale(sample, batch_size / ranks), readings, examples)
        else:
            progress.fail(sample, probe.is_training_finite)
        progress.next_probe = sample.step + self._spacing(sample.step, batch_size)
        self._tell()

    def _spacing(self, step: int, batch_size: float) -> int:
        """A large model's probes cost more. Steering needs fewer of them than seeing the overfit does."""
        start, is_large = self._progress.overfit_at, self.held_out.is_large
        spacing = (step - (start or 0)) / _SPACING * min(batch_size / _FULL_BATCH, 1)
        spacing *= 2 if is_large and start is not None else 1
        return max(self.every, min(int(spacing), _WIDEST)) * (2 if is_large else 1)

    def _on_training_s_scale(self, sample: Sample, batch_size: float) -> Sample:
        """The two gradients begin alike, so a first gap near 2·ln(batch size) is a sum against a mean."""
        progress = self._progress
        is_open = self.held_out.rows.are_summed and not (progress.history or progress.is_training_averaged)
        if not (is_open and sample.gap > math.log(batch_size)):
            return sample
        progress.is_training_averaged = True
        return sample._replace(gap=sample.gap - 2 * math.log(batch_size))

    def _learn(self, sample: Sample, readings: list[Reading], examples: float) -> None:
        progress = self._progress
        progress.failures, progress.history = 0, overfitting.worth_keeping([*progress.history, sample])
        progress.terms = {name: progress.terms.get(name, Search()) for name in self._mode.plan.names}
        if progress.overfit_at is None and self._overfits(examples):
            progress.overfit_at = sample.step
        underfits = progress.overfit_at is not None and overfitting.underfits(progress.history)
        lean = overfitting.lean(progress.history)
        for (name, search), reading in zip(progress.terms.items(), readings, strict=True):
            search.observe(reading)
            if name == self._early and sample.step < overfitting.EARLIEST:
                search.strength = search.first = self._most_early(search)
            elif name == self._early or progress.overfit_at is not None:
                most = self._most_early(search) if name == self._early else self._most()
                search.move(reading, lean, underfits, most, len(readings))
        progress.note_strengths(sample.step + 1)

    def _overfits(self, examples: float) -> bool:
        history, checks, held_out = self._progress.history, self._progress.checks, self.held_out
        weights = sum(p.numel() for p in self._mode.plan.parameters if p.requires_grad)
        if (held_out.batch_size or 0) >= _AMPLE * weights:
            return False  # on full batches the training gradient vanishes, however ample the data is
        is_linear = len(held_out.evaluator.weight_layers()) == 1
        if not overfitting.overfits(history, checks, examples, is_linear):
            return False
        return not self._progress.is_shifted or overfitting.lasts(history, checks)

    def _most(self) -> float:
        """A decay that comes only every few steps must take only a small part of a weight."""
        optimizer, period = self._mode.optimizer, self._mode.period
        rate = period > 1 and max(float(decay_rate(optimizer, group)) for group in optimizer.param_groups)
        return _LARGEST_DECAY / (2 * period * rate) if rate else math.inf

    def _most_early(self, search: Search) -> float:
        """It grows as the model learns, since a firm pull would hold a deep net on its first plateau."""
        held_out, first = self.held_out, self._progress.history[0].loss
        if held_out.head is None or first <= 0:
            return 0.0
        is_summed = held_out.rows.are_summed and not self._progress.is_training_averaged
        examples = (held_out.batch_size or held_out.sample.largest) if is_summed else 1
        full = _EARLY_STRENGTH * held_out.head.loss_scale * examples
        learnt = 1 - min([first, *(check.loss for check in self._progress.checks)]) / first
        return min(max(full * math.sqrt(learnt), search.at_pull(_FAINT_PULL)), full)

    def _pulls(self) -> dict[str, float]:
        return {name: term.pull for name, term in self._progress.terms.items()}

    def _strengths_before(self, mode: Mode, factor: float, step: int) -> list[float]:
        return [self._progress.mean_strength(name, step) for name in mode.plan.names]

    def _should_fade(self, acting: list[str]) -> bool:
        """On memorised data the term is all that Adam feels, and a fixed one keeps the weights jumping."""
        return acting == [self._early]

    def _report(self, factor: float) -> list[str]:
        return [*self._progress.report(self._story.verdict()), *self.held_out.remarks()]

    def state_dict(self) -> State:
        self._progress.batch_size = self.held_out.batch_size
        return self._progress.state_dict()

    def load_state_dict(self, state: StoredState) -> None:
        self._progress = Progress.loaded(state)
        self.held_out.resume(self._progress.batch_size)
        self._tell()

    def _forget_losses(self) -> None:
        """The validation data is new, so they cannot be compared with the coming ones."""
        self._progress.checks, self._progress.history = [], []
        self._tell()

    def _with_early(self, term: str | None) -> Self:
        """One that has not started, and under which this term does not wait."""
        fresh = copy.copy(self)
        fresh._early = term
        return fresh

    def __getstate__(self) -> State:
        """A copy is an `Auto` that has not started."""
        return {name: value for name, value in vars(self).items() if name in ("validation", "loss", "every")}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """It shares the data and the loss, which may lead to the whole model."""
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"Auto(every={self.every})"
