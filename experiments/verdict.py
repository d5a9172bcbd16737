"""The one ranking that the table, the recommendation and the picture all show."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from .arms import Arm

Record = dict[str, Any]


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


@dataclass(frozen=True)
class Candidate:
    """An arm at its last epoch. One with no penalty stands for early stopping, at its best epoch."""

    arm: Arm
    records: list[Record]
    values: list[float]

    @property
    def label(self) -> str:
        return self.arm.name if self.arm.spec else f"{self.arm.name}, stopped early"

    @property
    def is_baseline(self) -> bool:
        return not self.arm.spec or self.arm.is_weight_decay

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def spread(self) -> float:
        return stdev(self.values) if len(self.values) > 1 else 0.0


def ranking(results: Record, arms: list[Arm]) -> list[Candidate]:
    """Best first, by validation data alone. An arm that diverged on any seed is out."""
    score, candidates = Score.of(results["config"]), []
    for arm in arms:
        runs = [run for run in results["runs"] if run["arm"] == arm.name and run["status"] == "finished"]
        if len(runs) == len(results["config"]["seeds"]):
            records = runs if arm.spec else [run["best"] for run in runs]
            candidates.append(Candidate(arm, records, [record[f"val_{score.kind}"] for record in records]))
    return sorted(candidates, key=lambda candidate: (score.sign * candidate.mean, not candidate.is_baseline))


def verdict(ranked: list[Candidate], score: Score) -> list[str]:
    if not ranked:
        return ["No arm finished on every seed, so there is none to recommend."]
    best = ranked[0]
    lines = [f"Recommended: {best.label}, with the best {score.label}, {best.mean:.3g}."]
    rival = next((candidate for candidate in ranked if candidate.is_baseline), None)
    if rival is None or all(candidate.is_baseline for candidate in ranked):
        return lines
    name = "weight decay" if rival.arm.spec else "early stopping"
    lead, spread = abs(best.mean - rival.mean), max(best.spread, rival.spread)
    if best is rival or lead <= spread:
        return [*lines, f"No arm beats {name} by more than the seeds' spread."]
    if len(best.values) == 1:
        return [*lines, f"It leads {name} by {lead:.2g}, but one seed shows no spread. Run more to be sure."]
    return [*lines, f"It beats {name} by {lead:.2g}, more than the seeds' spread of {spread:.2g}."]
