"""The one verdict on overfitting. It reads only differences of losses, so no constant changes it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import ClassVar, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

# Shares of how far the loss has fallen in the run.
_RISE, _FALLING = 0.02, 0.02
_WIDE, _LEAST_WIDE = 0.08, 0.01  # a gap, where its noise is not known and where it is
_CLEAR = 3  # standard errors
_EARLY = 0.8  # of the last gap; a quick learner has opened much of it by the first point
_MEMORISED, _SMALL = 0.1, 0.5  # of the train losses' first spread; of the fall, for the first gap


class Point(NamedTuple):
    """docs/formats.md lists these fields."""

    step: int
    scores: dict[str, dict[str, float]]  # by split, then by tag

    @property
    def train(self) -> float:
        return self.scores["train"]["loss"]

    @property
    def validation(self) -> float:
        return self.scores["validation"]["loss"]

    @property
    def gap(self) -> float:
        return self.validation - self.train

    @property
    def noise(self) -> float | None:
        """The gap's standard error, from the spread of the train losses."""
        return self.scores.get("noise", {}).get("gap")

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.gap if "train" in self.scores else self.validation)


class Steering(NamedTuple):
    """What the line has seen."""

    looks: Sequence[tuple[int, float]] = ()  # steps, each with its validation loss
    looks_are_whole: bool = False
    can_tell: bool = True
    gap_has_widened: bool = False  # by its gradients, since it never sees the train loss
    since: int | None = None


@dataclass
class Story:
    """What `Curves`, the line and `keep_best` know of one model's run, so that they tell the same."""

    _by_model: ClassVar["WeakKeyDictionary[nn.Module, Story]"] = WeakKeyDictionary()

    points: Sequence[Point] = ()  # of `Curves`
    steering: dict[int, Steering] = field(default_factory=dict)  # by optimizer
    keeps_best: bool = False
    _hooks: int = 0

    @classmethod
    def of(cls, model: object, otherwise: "Story | None" = None) -> "Story":
        """That of the run which is going on."""
        if not isinstance(model, nn.Module):
            return cls()
        return cls._by_model.get(model) or otherwise or cls._by_model.setdefault(model, cls())

    def join(self, model: object) -> Callable[[], None]:
        """For a hook. Once all have left by the function that this gives, the model's next run is another."""
        self.points, self._hooks = self.points if self._hooks else (), self._hooks + 1

        def leave() -> None:
            self._hooks -= 1
            if not self._hooks and isinstance(model, nn.Module):
                self._by_model.pop(model, None)

        return leave

    def verdict(self) -> str:
        line = max(self.steering.values(), key=lambda each: each.since is not None, default=Steering())
        looks = [Point(step, {"validation": {"loss": loss}}) for step, loss in line.looks]
        points = [point for point in self.points or looks if point.is_finite]
        finding, is_current = self._finding(points, line), line.looks_are_whole and line.since is None
        return f"{_figures(points)} {finding}" if points and (self.points or is_current) else finding

    def _finding(self, points: list[Point], line: Steering) -> str:
        if line.since is not None:
            return f"The model overfitted, and the strengths have been steered since step {line.since:,}."
        if self.points and len(points) < 3:
            return "Log more points to tell how the run goes."
        if self.points:
            return _diagnosis(points) or self._overfits()
        if line.gap_has_widened and points and _has_risen(points, _fall([p.validation for p in points])):
            return self._overfits()
        if not line.can_tell:
            return "The run was too short to tell whether the model overfits."
        return "No overfitting was seen."

    def _overfits(self) -> str:
        line = "torchreg.regularize(..., keep_best=True) or the callback Regularize(keep_best=True)"
        if self.steering:
            advice = "" if self.keeps_best else " Pass keep_best=True to end on the best weights."
        else:
            advice = f" Try {line}{', in the place of keep_best alone' * self.keeps_best}."
        return f"The model overfits: the gap has widened with training.{advice}"


def _figures(points: list[Point]) -> str:
    last, best = points[-1], min(points, key=lambda point: point.validation)
    train = "train" in last.scores and f" and the train loss is {last.train:.4g}, a gap of {last.gap:.3g}"
    return (
        f"The validation loss was lowest at step {best.step:,}, at {best.validation:.4g}. At step "
        f"{last.step:,} it is {last.validation:.4g}{train or ''}."
    )


def _fall(losses: list[float]) -> float:
    return losses[0] - min(losses)


def _has_risen(points: list[Point], fall: float) -> bool:
    """A spike is no rise, so most of the last quarter must lie above the lowest loss."""
    losses = [point.validation for point in points]
    since = losses[losses.index(min(losses)) :]
    recent = median(since[-max(len(losses) // 4, 1) :])
    return recent - min(losses) > max(_RISE * fall, 1e-6 * abs(recent))


def _diagnosis(points: list[Point]) -> str | None:
    """None if the model overfits."""
    first, last, best = points[0], points[-1], min(points, key=lambda point: point.validation)
    fall = max(_fall([point.train for point in points]), _fall([point.validation for point in points]))
    wide = _WIDE * fall if last.noise is None else max(_LEAST_WIDE * fall, _CLEAR * last.noise)
    has_risen, rise = _has_risen(points, fall), last.validation - best.validation
    if has_risen and last.train - best.train > rise / 2:
        return "Both losses have risen. Lower the learning rate or the penalty."
    if has_risen and rise > wide / _CLEAR:
        return None
    if last.gap < -wide:
        return (
            "The validation loss is below the train loss. Augmentation of the training data is the likely "
            "cause: give Curves that data without it. If there is none, the validation data is easier."
        )
    # Once every training example is fitted alike, a small early gap shows only that it began early.
    is_memorised = last.noise is not None and last.noise < _MEMORISED * (first.noise or 0)
    if last.gap > wide and (first.gap < _EARLY * last.gap or (is_memorised and first.gap < _SMALL * fall)):
        return None
    if last.gap > wide:
        return (
            "The validation data was different from the start, which no penalty cures. Compare the two "
            "splits' sources, labels and preprocessing."
        )
    if points[len(points) * 2 // 3 - 1].validation - last.validation > _FALLING * fall:
        return "The model underfits: both losses are close and still falling. Train for longer."
    return (
        "Both losses are close and level, so a penalty will not help. If they are too high, the model "
        "underfits: try a larger one, a higher learning rate or a weaker penalty."
    )
