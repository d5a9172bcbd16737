"""What `keep_best` has found in a run: its state, and its report."""

from dataclasses import dataclass
from typing import Self

from .._core.checks import State, StoredState
from .judge import Judge, Score
from .scheduled import Validation
from .weights import Snapshot


@dataclass
class Record:
    """docs/formats.md lists these fields."""

    score: Score | None = None  # of the kept weights, as are the next two
    step: int | None = None
    is_average: bool = False
    last: tuple[int, float] | None = None  # the latest step whose weights were scored as they were
    checked_at: int = 0
    factor: float = 1.0  # where the next search for the factor starts
    awaits_trainer: bool = False  # a run that resumes from here skips the validation that comes next
    is_due: bool = False  # a check, before the next step
    is_edited: bool = False  # whether the user's own code limits weights between steps

    def report(self, validation: Validation, is_loaded: bool) -> list[str]:
        if self.score is None:
            reason = "was finite and met the target" if self.last or self.checked_at else "has come yet"
            return [f"keep_best has kept no weights: no check {reason}."]
        measure, figures = validation.measure, []
        if measure is not None and self.score.score is not None:
            figures.append(f"{measure.name} {self.score.score:.4g}")
        if self.score.loss is not None:
            figures.append(f"validation loss {self.score.loss:.4g}")
        if self.last is not None:
            figures[0] += f", against {self.last[1]:.4g} at step {self.last[0]:,}"
        kind = "running average of the weights at" if self.is_average else "weights of"
        by = measure.name if measure else validation.loss_name or "the validation loss"
        then = "The model has them now." if is_loaded else "Call load_best() to put them into the model."
        kept = f"keep_best chose by {by}, and kept the {kind} step {self.step:,}: {', and '.join(figures)}."
        factor = f"Their last layer is times {self.score.factor:.3g}, the best factor on the logits."
        edits = "Other code writes to the weights between steps, so they get no average and no factor over 1."
        return [f"{kept} {then}", *[factor] * (self.score.factor != 1), *[edits] * self.is_edited]

    def state_dict(self, snapshot: Snapshot | None) -> State:
        """The optional keys are left out where they have their defaults."""
        kept: State | None = None
        if self.score is not None and snapshot is not None:
            kept = {"step": self.step, "is_average": self.is_average, "weights": dict(snapshot.weights)}
            kept |= _changed(self.score._asdict(), Score()._asdict())
            kept |= {"extra": snapshot.extra} if snapshot.extra else {}
        return {"kept": kept, "last": self.last} | _changed(vars(self), _optional(self.last))

    @classmethod
    def loaded(cls, state: StoredState) -> tuple[Self, Snapshot | None]:
        last = state["last"] and tuple(state["last"])
        record = cls(last=last, **{key: state.get(key, usual) for key, usual in _optional(last).items()})
        if not (kept := state["kept"]):
            return record, None
        record.score = Score(**{key: kept[key] for key in Score._fields if key in kept})
        record.step, record.is_average = kept["step"], kept["is_average"]
        return record, Snapshot({name: w.cpu() for name, w in kept["weights"].items()}, kept.get("extra", {}))


def doubt(judge: Judge, step: int | None, then: Score | None, now: Score | None) -> str:
    before, after = (score and judge.value(score) for score in (then, now))
    return (
        f"The weights of step {step:,} scored {before:.4g} then, and score {after:.4g} now. So validation "
        "reads something else that has changed, such as a running average. For keep_best to keep that, put "
        "it in the model's state_dict."
    )


def _optional(last: tuple[int, float] | None) -> State:
    flags = dict.fromkeys(("awaits_trainer", "is_due", "is_edited"), False)
    return {"checked_at": last[0] if last else 0, "factor": 1.0} | flags


def _changed(values: State, defaults: State) -> State:
    return {key: values[key] for key in defaults if values[key] != defaults[key]}
