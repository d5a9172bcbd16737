"""What `Auto`'s probes say of the run as a whole. docs/auto.md explains the rule."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

EARLIEST = 96  # steps; until then, a gap also opens where the validation data is merely different
_STRETCH = 1.7  # each of the three stretches that are compared ends so many times later than it begins
_FEWEST = 3  # probes in each
_STALL, _RISE = 0.05, 0.03  # shares of the validation loss
_WIDENING, _WIDE = 0.9, 2.5  # noisier validation labels also widen the gap, but more slowly
_MEMORISED, _LONG = 9.0, 10  # a gap that no shift explains, and a multiple of the best step
_ENOUGH_EXAMPLES = 100
_WINDOW, _WINDOWS, _SETBACK = 8, 8, 0.1
_LEAN = 0.3  # in slopes of typical size


class Sample(NamedTuple):
    """One probe."""

    step: int
    loss: float  # on a validation batch
    # ln(‖validation gradient‖²/‖training gradient‖²). It follows ln(validation loss/training loss) up to a
    # constant, and a hook never sees the training loss.
    gap: float
    # How much more the validation loss than the training loss gains from scaling all weights down.
    overconfidence: float


class Check(NamedTuple):
    """The validation loss on the same examples each time."""

    step: int
    loss: float


def worth_keeping(history: Sequence[Sample]) -> list[Sample]:
    return [history[0], *(sample for sample in history[1:] if sample.step > history[-1].step / _STRETCH**3)]


def _stretches(history: Sequence[Sample]) -> list[list[Sample]]:
    now = history[-1].step if history else 0
    ends = [now / _STRETCH**power for power in (2, 1, 0)]
    return [[sample for sample in history if end / _STRETCH < sample.step <= end] for end in ends]


def can_tell(history: Sequence[Sample]) -> bool:
    return min(map(len, _stretches(history))) >= _FEWEST and history[-1].step >= EARLIEST


def has_widened(history: Sequence[Sample]) -> bool:
    return bool(history) and _mean(_stretches(history)[-1] or history).gap - history[0].gap > _WIDENING


def overfits(
    history: Sequence[Sample], checks: Sequence[Check], examples: float, is_linear: bool = False
) -> bool:
    """The validation loss is rising as the gap widens, or it has stalled and the gap has grown wide."""
    if not can_tell(history):
        return False
    step, (first, _, last) = history[-1].step, _stretches(history)
    early, now = _mean(first), _mean(last)
    before, recent = _last_losses(checks, step)
    if not (before and recent):
        return False
    # A spike raises the mean loss and not the lowest, so both must have moved.
    change = min((level(recent) - level(before)) / (abs(level(before)) or math.inf) for level in (fmean, min))
    doubt = max(1.0, math.sqrt(_ENOUGH_EXAMPLES / examples))  # a few examples can stall by chance
    widening, width = (now.gap - early.gap) / doubt, (now.gap - history[0].gap) / doubt
    is_overconfident = now.overconfidence > 2 * _error([sample.overconfidence for sample in last])
    # A linear model converges before a widening shows. A clipped gradient makes the gap wide from the start.
    is_wide_already = now.gap - min(history[0].gap, 0) > doubt * _WIDE
    if is_linear and is_overconfident and is_wide_already and change > -_STALL:
        return True
    lowest = min(check.loss for check in checks)
    # Noisy batches keep the gap narrow while the loss climbs, and a quick learner has memorised already.
    is_past_its_best = step >= 2 * EARLIEST and min(recent) - lowest > doubt * _STALL * abs(lowest)
    if change > _RISE:
        has_memorised = width > _WIDE or (is_overconfident and widening > 0)
        return widening > _WIDENING or (is_past_its_best and has_memorised)
    is_wide = widening > _WIDE or (width > 2 * _WIDE and widening > 0) or (is_past_its_best and width > _WIDE)
    return change > -_STALL and is_wide


def _last_losses(checks: Sequence[Check], step: int) -> list[list[float]]:
    """Of the last two stretches."""
    ends = step / _STRETCH, step + 1
    return [[check.loss for check in checks if end / _STRETCH < check.step <= end] for end in ends]


def lasts(history: Sequence[Sample], checks: Sequence[Check]) -> bool:
    """On shifted inputs the loss also rises for a while as the model learns, and then falls far lower."""
    step, lowest = history[-1].step, min(checks, key=lambda check: check.loss)
    before, recent = map(fmean, _last_losses(checks, step))
    if _mean(_stretches(history)[-1]).gap - history[0].gap > _MEMORISED:
        return True
    had_learnt = checks[0].loss - lowest.loss > 2 * _STALL * abs(checks[0].loss)
    return had_learnt and step > _LONG * lowest.step and recent - before > _RISE * abs(before)


def lean(history: Sequence[Sample]) -> float:
    """What to add to the slopes, which show only what a penalty gains in one step.

    Its later gain comes from closing the gap. Where there is none, as after a false start, it only costs.
    """
    gap = fmean(sample.gap for sample in history[-2 * _WINDOW :])
    return _LEAN * min(max(2 * gap - 1, -2), 1)


def underfits(history: Sequence[Sample]) -> bool:
    """Both losses are above where they stood at the best recent validation loss, so λ is too strong."""
    ends = range(len(history), _WINDOW, -_WINDOW)[:_WINDOWS]
    windows = [_mean(history[end - _WINDOW : end]) for end in ends]
    if not windows or (best := min(windows, key=lambda window: window.loss)).loss <= 0:
        return False
    setback = math.log(windows[0].loss / best.loss)
    chance = 2 * _error([sample.loss for sample in history[-_WINDOW:]]) / windows[0].loss
    return setback > _SETBACK + chance and setback > windows[0].gap - best.gap


def _error(values: Sequence[float]) -> float:
    """Of their mean."""
    mean = fmean(values)
    return math.sqrt(fmean((value - mean) ** 2 for value in values) / len(values))


def _mean(samples: Sequence[Sample]) -> Sample:
    return Sample(samples[-1].step, *map(fmean, list(zip(*samples, strict=True))[1:]))
