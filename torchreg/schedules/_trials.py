"""Trial cuts of the λ that `Auto` has found."""

import math
from dataclasses import dataclass, field

from ._search import Search

_CUT = 10.0
_WINDOW = 9  # the fewest probes whose mean loss is compared
_PATIENCE = 2  # windows before the first trial, and the length of one
_SETBACK, _GAIN_TO_KEEP = 0.04, 0.1  # in ln(validation loss)


@dataclass
class TrialCuts:
    """Finds the way back from a fit that is too simple, where no slope points to it.

    When the validation loss has stayed above its best since λ rose, all λ are cut for a while. If that
    clearly helps, the cut stays as a ceiling. Losses are compared over whole rounds of the validation data.
    """

    total: float = 0.0  # of this window's losses
    count: int = 0
    last: float = math.inf  # ln of the latest window's mean
    best: float = math.inf
    strengths_at_best: list[float] = field(default_factory=list)
    patience: int = _PATIENCE
    windows_left: int = _PATIENCE
    before: list[list[float]] = field(default_factory=list)  # in a trial: each term's λ and ceiling
    loss_before: float = math.inf

    def update(self, searches: list[Search], loss: float, starts_round: bool) -> None:
        if starts_round and self.count >= _WINDOW:
            self._end_window(searches, self.total / self.count)
            self.total, self.count = 0.0, 0
        self.total, self.count = self.total + loss, self.count + 1

    def _end_window(self, searches: list[Search], mean: float) -> None:
        if mean <= 0:  # a loss with an offset has no relative changes
            self._restore(searches)
            return
        now, self.windows_left = math.log(mean), self.windows_left - 1
        if self.before:
            self._judge(searches, now)
        else:
            self._watch(searches, now)
        self.last = now
        if now < self.best and not self.before:
            self.best, self.strengths_at_best = now, [search.strength for search in searches]

    def _watch(self, searches: list[Search], now: float) -> None:
        if now < self.best + _SETBACK:
            return
        for search in searches:
            search.ceiling *= 2
        has_risen = any(s.strength > then for s, then in zip(searches, self.strengths_at_best, strict=True))
        still_overfits = any(search.overconfidence.level >= 0.5 or search.excess > 0.7 for search in searches)
        if has_risen and not still_overfits and self.windows_left <= 0:
            self.before = [[search.strength, search.ceiling] for search in searches]
            self.loss_before, self.windows_left = min(now, self.last), _PATIENCE
            for search in searches:
                search.ceiling = search.strength = search.strength / _CUT

    def _judge(self, searches: list[Search], now: float) -> None:
        if now < self.loss_before - _GAIN_TO_KEEP:
            self.before, self.best, self.windows_left = [], math.inf, self.patience
        elif now > self.loss_before + _SETBACK or self.windows_left <= 0:
            self._restore(searches)
            self.patience *= 2
            self.windows_left = self.patience

    def _restore(self, searches: list[Search]) -> None:
        for search, (strength, ceiling) in zip(searches, self.before, strict=False):
            search.strength, search.ceiling = strength, ceiling
        self.before = []
