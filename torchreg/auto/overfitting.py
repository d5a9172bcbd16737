"""What `Auto`'s probes say of the run as a whole. docs/auto.md explains the rule."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

EARLIEST = 128  # steps; until then, a gap also opens where the validation data is merely different
_STRETCH = 1.7  # each of the three stretches that are compared ends so many times later than it begins
_FEWEST = 5  # probes in each
_STALL = 0.05  # of the validation loss
_WIDENING, _WIDE = 0.9, 2.5  # noisier validation labels also widen the gap, but more slowly
_OVERCONFIDENCE, _ERRORS = 0.5, 2.0  # a share of the loss, after so many standard errors are taken off
_ENOUGH_EXAMPLES = 100
_WINDOW, _WINDOWS, _SETBACK = 8, 8, 0.1


class Sample(NamedTuple):
    """One probe."""

    step: int
    loss: float  # on a validation batch
    # ln(‖validation gradient‖²/‖training gradient‖²). It follows ln(validation loss/training loss) up to a
    # constant, and a hook never sees the training loss.
    gap: float
    # How much more the validation loss than the training loss gains from scaling all weights down.
    overconfidence: float


def worth_keeping(history: Sequence[Sample]) -> list[Sample]:
    return [history[0], *(sample for sample in history[1:] if sample.step > history[-1].step / _STRETCH**3)]


def _stretches(history: Sequence[Sample]) -> list[list[Sample]]:
    now = history[-1].step if history else 0
    ends = [now / _STRETCH**power for power in (2, 1, 0)]
    return [[sample for sample in history if end / _STRETCH < sample.step <= end] for end in ends]


def can_tell(history: Sequence[Sample]) -> bool:
    return min(map(len, _stretches(history))) >= _FEWEST and history[-1].step >= EARLIEST


def overfits(history: Sequence[Sample], examples: float, is_linear: bool = False) -> bool:
    """The validation loss has stalled, and the gap is widening or has grown wide."""
    if not can_tell(history):
        return False
    first, middle, last = _stretches(history)
    before, now = _mean(middle), _mean(last)
    doubt = max(1.0, math.sqrt(_ENOUGH_EXAMPLES / examples))  # a few examples can stall by chance
    error = _error([sample.overconfidence for sample in last])
    overconfidence = now.overconfidence - _ERRORS * error
    is_overconfident = overconfidence > _OVERCONFIDENCE * abs(now.loss)
    early = _mean(first)
    if _has_stalled(before, now) and now.gap - early.gap > doubt * (_WIDENING if is_overconfident else _WIDE):
        return True
    if is_linear:  # it has no plateau on which a penalty could hold it
        gap = now.gap - min(history[0].gap, 0.0)  # a clipped gradient makes it wide from the start
        return overconfidence > 0 and gap > doubt * _WIDE and _has_stalled(before, now)
    # A small problem can be memorised before EARLIEST, and then nothing changes any more.
    has_settled = now.step >= 2 * EARLIEST and _has_stalled(early, now)
    return has_settled and is_overconfident and now.gap - history[0].gap > doubt * _WIDE


def _has_stalled(before: Sample, now: Sample) -> bool:
    return now.loss > before.loss - _STALL * abs(before.loss)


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
