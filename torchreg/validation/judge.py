"""Scoring the weights that the model has: by the user's measure, or by the loss at the best temperature."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from .scheduled import Validation
from .temperature import HIGHEST, Head, better_factor, scaled

# A factor this close to the best one, in its logarithm, is not worth another pass: in a run, and at its end.
_NEAR, _SETTLED = 0.25, 0.05
_MOST_PASSES = 6
ROUNDING = 1e-5  # relative; two sums of the same losses differ by no more


class Score(NamedTuple):
    """Of a whole pass, with the last layer times `factor`. docs/formats.md lists these fields."""

    loss: float | None = None
    score: float | None = None  # by the measure, if there is one
    factor: float = 1.0
    next_factor: float = 1.0  # where the search goes on


class Judge(NamedTuple):
    validation: Validation
    head: Head | None = None
    may_temper: bool = False  # if not, no new factor is sought
    only_shrinks: bool = False  # as under a bound of the user's own, which a larger layer could pass

    def value(self, score: Score) -> float | None:
        return score.loss if self.validation.measure is None else score.score

    def rank(self, score: Score | None) -> float:
        value, measure = score and self.value(score), self.validation.measure
        sign = measure.sign if measure else -1
        return sign * value if value is not None and math.isfinite(value) else -math.inf

    def beats(self, score: Score, rival: Score | None) -> bool:
        """A count such as accuracy often ties, and then the later weights are the safer ones."""
        own, other = self.rank(score), self.rank(rival)
        return own > other or (own == other > -math.inf and self.validation.measure is not None)

    def is_behind(self, score: Score | None, rival: Score | None, share: float = ROUNDING) -> bool:
        """By more than this share of the rival's value."""
        return self.rank(score) < self.rank(rival) - share * abs(self.rank(rival))

    @property
    def tempers_candidates(self) -> bool:
        """Any other measure is read as it is, and only the winner gets a factor."""
        measure = self.validation.measure
        return self.may_temper and (measure is None or measure.is_loss)

    def _scaled(self, factor: float) -> AbstractContextManager[None]:
        return scaled(self.head.layer, factor) if self.head else nullcontext()

    def as_it_is(self, step: int | None = None, factor: float = 1.0) -> Score:
        """With a `step`, the check is shared."""
        if self.validation.measure is not None:
            return self._measured(Score(factor=factor, next_factor=factor))
        with self._scaled(factor):
            scores = self.validation.check() if step is None else self.validation.check_at(step)
        return Score(scores["loss"], None, factor, factor)

    def tempered(self, factor: float, rival: Score | None) -> Score:
        """The search starts at this factor, and ends early if it cannot beat the rival."""
        bar = math.inf if rival is None or rival.loss is None else rival.loss
        return self._measured(self._fitted(factor, bar, 2 * _NEAR if self.validation.is_large else _NEAR))

    def confirmed(self, score: Score) -> Score:
        """What weights that were kept score now, at their best factor unless that harms the measure."""
        fitted = None
        if self.may_temper:
            fitted = self._measured(self._fitted(score.next_factor, math.inf, _SETTLED))
            if self.rank(fitted) >= self.rank(score):
                return fitted
        with self._scaled(score.factor):
            again = self._measured(score._replace(loss=self.validation.check()["loss"]))
        return max(fitted or again, again, key=self.rank)

    def _measured(self, score: Score) -> Score:
        if (measure := self.validation.measure) is None:
            return score
        with self._scaled(score.factor):
            value = measure.read()
        return score if value is None else score._replace(score=value)

    def _fitted(self, factor: float, bar: float, near: float) -> Score:
        assert self.head is not None
        highest = 1.0 if self.only_shrinks else HIGHEST
        tried, factor = [], min(factor, highest)
        for _ in range(_MOST_PASSES):
            with self._scaled(factor):
                scores = self.validation.check(self.head.with_slopes)
            better, expected = better_factor(factor, scores, highest)
            tried.append(Score(scores["loss"], None, factor, better))
            is_near = abs(math.log(better / factor)) < (near if scores["loss"] < bar else _SETTLED)
            if is_near or not expected < bar:
                break
            factor = better
        return min(tried, key=lambda score: score.loss or 0)
