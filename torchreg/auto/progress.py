"""What `Auto` has learnt of a run: its state, and its report."""

import copy
import math
import warnings
from dataclasses import asdict, dataclass, field, fields
from itertools import pairwise
from typing import Self

from .._core.checks import State, StoredState, check_state
from .._core.stored import AUTO_FORMAT, upgraded_auto
from .overfitting import Check, Sample
from .search import Search

_PATIENCE = 4  # probes in a row that may fail in silence


@dataclass
class Progress:
    """docs/formats.md lists these fields."""

    terms: dict[str, Search] = field(default_factory=dict)
    history: list[Sample] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    trail: dict[str, list[list[float]]] = field(default_factory=dict)  # each term's [first step, λ] so far
    overfit_at: int | None = None
    is_shifted: bool = False  # whether the validation inputs differ from training's
    next_probe: int = 0
    position: int = 0  # of the next probe's batch
    batch_size: int | None = None  # training's
    is_training_averaged: bool = False  # although the validation loss is a sum over examples
    failures: int = 0
    is_training_at_fault: bool = False  # for the last failure
    loss_scale: float = 1024.0  # keeps small gradients from vanishing in float16, and rounds nothing

    def note_strengths(self, step: int) -> None:
        for name, term in self.terms.items():
            trail = self.trail.setdefault(name, [])
            if term.in_force != (trail[-1][1] if trail else 0):
                trail.append([step, term.in_force])

    def mean_strength(self, name: str, step: int) -> float:
        """Over the steps up to this one."""
        changes = [change for change in self.trail.get(name, []) if change[0] < step]
        changes.append([step, 0])
        spans = pairwise(changes)
        return sum(strength * (end - start) for (start, strength), (end, _) in spans) / max(step, 1)

    def fail(self, sample: Sample, is_training_finite: bool) -> None:
        """Counts a probe that was not finite."""
        self.failures += 1
        self.is_training_at_fault = not is_training_finite
        if math.isfinite(sample.loss):
            self.loss_scale = max(self.loss_scale / 16, 1.0)
        if self.failures == _PATIENCE:
            warnings.warn(self._failure(), stacklevel=2)

    def _failure(self) -> str:
        subject = "The validation loss or its gradient"
        advice = "the validation data, and the loss in eval mode"
        if self.is_training_at_fault:
            subject, advice = "The training gradient", "the training data and its loss"
        return f"{subject} was NaN or infinite, so Auto could not set the strength. Check {advice}."

    def report(self, verdict: str) -> list[str]:
        if self.failures and (self.failures >= _PATIENCE or not self.history):
            return [self._failure()]
        if self.overfit_at is None:
            subject = "The rest of the" if any(term.first for term in self.terms.values()) else "The"
            verdict += f" {subject} penalty waits for clearer signs, and never started."
        shift = "The validation inputs differ from training's, so the penalty needed clearer overfitting."
        return [verdict, shift] if self.is_shifted else [verdict]

    def state_dict(self) -> State:
        lists = {"history": list(map(list, self.history)), "checks": list(map(list, self.checks))}
        return asdict(self) | lists | {"format": AUTO_FORMAT}

    @classmethod
    def loaded(cls, state: StoredState) -> Self:
        state, keys = upgraded_auto(state), tuple(each.name for each in fields(cls))
        check_state("Auto", state, AUTO_FORMAT, keys)
        progress = cls(**{key: state[key] for key in keys})
        progress.terms = {name: Search(**term) for name, term in state["terms"].items()}
        progress.trail = copy.deepcopy(progress.trail)
        progress.history = [Sample(*sample) for sample in state["history"]]
        progress.checks = [Check(*check) for check in state["checks"]]
        return progress
