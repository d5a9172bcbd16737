"""The one ranking that the table, the recommendation and the picture all show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from ..training.arms import Arm

Record = dict[str, Any]

_WINS = {
    "constant": "The constant predictor beats",
    "linear model": "scikit-learn's regularized linear model beats",
    "boosted trees": "scikit-learn's boosted trees beat",
}


class Score(NamedTuple):
    """What is judged: the validation loss, or the monitored metric."""

    kind: str
    label: str
    sign: int  # makes lower better

    @classmethod
    def of(cls, config: Record) -> "Score":
        if monitor := config.get("monitor"):
            return cls("monitor", monitor, -1 if config["monitor_mode"] == "max" else 1)
        return cls("loss", "validation loss", 1)

    def values(self, records: list[Record]) -> list[float]:
        return [record[f"val_{self.kind}"] for record in records]


def runs_of(results: Record, arm: str, status: str = "finished") -> list[Record]:
    return [run for run in results["runs"] if run["arm"] == arm and run["status"] == status]


@dataclass(frozen=True)
class Entry:
    """A row of the ranking: its record and its validation score for each seed."""

    label: str
    records: list[Record]
    values: list[float]

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def spread(self) -> float:
        return stdev(self.values) if len(self.values) > 1 else 0.0

    def against(self, other: "Entry") -> tuple[float, float]:
        """How far apart their means are, and the spread to judge that by."""
        return abs(self.mean - other.mean), max(self.spread, other.spread)


@dataclass(frozen=True)
class Candidate(Entry):
    """An arm at its best validation epoch. One with no regularizer stands for early stopping."""

    arm: Arm

    @property
    def is_baseline(self) -> bool:
        return not self.arm.spec or self.arm.is_weight_decay


def is_off(results: Record, arm: Arm) -> bool:
    """Whether `Auto` never started its penalty."""
    traces = [run.get("auto") for run in results["runs"] if run["arm"] == arm.name]
    return bool(traces) and all(trace and not any(map(any, trace["strengths"].values())) for trace in traces)


def _has_more(arm: Arm, arms: list[Arm]) -> bool:
    """Whether it is more than another copy of plain training, without its penalty."""
    has_rivals = arm.keeps_best or any(map(arm.spec.get, ("dropout", "label_smoothing")))
    return has_rivals or all(other.spec for other in arms)


def is_useful(ranked: list[Candidate], score: Score, yardsticks: Sequence[Entry]) -> bool:
    """Whether the first arm beats the constant."""
    constants = [each for each in yardsticks if each.label == "constant"]
    return bool(ranked) and all(score.sign * (ranked[0].mean - each.mean) < 0 for each in constants)


def recommended(results: Record, arms: list[Arm]) -> str | None:
    ranked, score = ranking(results, arms), Score.of(results["config"])
    is_clear = is_useful(ranked, score, ranked_yardsticks(results)) and not _tied_with(ranked)
    return ranked[0].arm.name if is_clear else None


def _tied_with(ranked: list[Candidate]) -> Candidate | None:
    """Early stopping alone, or the runner-up to that, if the lead over it is within the seeds' spread."""
    best, *others = ranked
    rival = next((each for each in others if not each.arm.spec), next(iter(others), None))
    is_tied = rival and len(best.values) > 1 and abs(best.mean - rival.mean) <= max(best.spread, rival.spread)
    return rival if is_tied else None


def ranking(results: Record, arms: list[Arm]) -> list[Candidate]:
    """Best first, by validation data alone. An arm that diverged on any seed, or stayed off, is out."""
    score, candidates = Score.of(results["config"]), []
    for arm in arms:
        runs, is_a_copy = runs_of(results, arm.name), is_off(results, arm) and not _has_more(arm, arms)
        if len(runs) == len(results["config"]["seeds"]) and not is_a_copy:
            label = arm.name if arm.has_a_goal or arm.keeps_best else f"{arm.name}, stopped early"
            records = runs if arm.has_a_goal else [run["best"] for run in runs]
            label += "" if all(each.get("has_acted", True) for each in records) else ", before its penalty"
            candidates.append(Candidate(label, records, score.values(records), arm))
    return sorted(candidates, key=lambda candidate: (score.sign * candidate.mean, not candidate.is_baseline))


def ranked_yardsticks(results: Record) -> list[Entry]:
    score, records = Score.of(results["config"]), defaultdict(list)
    for record in results.get("yardsticks", ()):
        records[record["name"]].append(record)
    entries = [Entry(name, own, score.values(own)) for name, own in records.items()]
    return sorted(entries, key=lambda entry: score.sign * entry.mean)


def verdict(ranked: list[Candidate], score: Score, yardsticks: Sequence[Entry] = ()) -> list[str]:
    if not ranked:
        return ["No arm finished on every seed, so there is none to recommend."]
    best, lines = ranked[0], _against_yardsticks(ranked[0], yardsticks, score)
    if not is_useful(ranked, score, yardsticks):
        return [*lines, "No network is recommended."]
    if tied := _tied_with(ranked):
        lead, spread = best.against(tied)
        leads = f"{best.arm.name} leads {tied.arm.name} by {lead:.2g}"
        return [*lines, f"No arm is recommended. {leads}, which is within the seeds' spread of {spread:.2g}."]
    lines.append(f"Recommended: {best.label}, with the best {score.label} of the arms, {best.mean:.3g}.")
    if len(best.values) == 1:
        return [*lines, "But one seed shows no spread, so the order may be chance. Run more with --seeds."]
    rival = next((candidate for candidate in ranked if candidate.is_baseline), None)
    if rival is None or all(candidate.is_baseline for candidate in ranked):
        return lines
    name = "weight decay" if rival.arm.spec else "early stopping"
    lead, spread = best.against(rival)
    if best is rival or lead <= spread:
        return [*lines, f"No arm beats {name} by more than the seeds' spread."]
    return [*lines, f"It beats {name} by {lead:.2g}, more than the seeds' spread of {spread:.2g}."]


def _against_yardsticks(best: Candidate, yardsticks: Sequence[Entry], score: Score) -> list[str]:
    lines = []
    if yardsticks and score.sign * (best.mean - (first := yardsticks[0]).mean) >= 0:
        lead, spread = best.against(first)
        doubt = ", which is within the seeds' spread" if lead < spread else ""
        lines.append(
            f"{_WINS[first.label]} every arm: {score.label} {first.mean:.3g} against {best.mean:.3g}{doubt}."
        )
    for constant in (each for each in yardsticks if each.label == "constant"):
        if score.sign * (constant.mean - best.mean) <= max(best.spread, constant.spread):
            lines.append("No arm is clearly better than a constant, so the networks may have learnt nothing.")
    return lines
