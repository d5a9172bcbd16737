"""The ways to regularize a task that the suite compares. Every finished run is kept in a file."""

import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

import torchreg
from torchreg_experiments.store import write_json

from .tasks import TASKS, Task
from .training import Hook, Run, loss, penalty_of, train

_MOST_WIDENINGS = 4


class Outcome(NamedTuple):
    """Test losses."""

    none: float
    early_stopping: float
    weight_decay: float
    grid: float
    auto: float


@dataclass(frozen=True)
class Trial:
    """One task with one seed. Each method returns the run that validation data chose."""

    name: str
    seed: int
    folder: Path
    device: str = "cpu"

    @property
    def task(self) -> Task:
        return TASKS[self.name]

    def outcome(self) -> Outcome:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # dead units decay into numbers that slow a CPU tenfold
        none, decay = self.none(), self.weight_decay()
        losses = (
            none["test"],
            none["stopped_test"],
            decay["stopped_test"],
            self.grid()["test"],
            self.auto()["test"],
        )
        print(f"{self.name}, seed {self.seed}: done", file=sys.stderr)
        return Outcome(*losses)

    def none(self) -> Run:
        return self._run("none", None)

    def auto(self) -> Run:
        return self._run(
            "auto",
            lambda model, optimizer, validation: torchreg.attach(
                penalty_of(self.task, model, 1.0),
                model,
                optimizer,
                mode=self.task.mode,
                schedule=torchreg.schedules.Auto(validation, loss),
            ),
        )

    def grid(self) -> Run:
        return _search(self._penalised, self.task.guess, "val")

    def weight_decay(self) -> Run:
        """Decoupled L2 is AdamW's decay, on the weights alone."""
        is_own = self.task.penalty is torchreg.L2 and self.task.mode == "decoupled"
        guess = self.task.guess if is_own else 0.1 if self.task.sgd else 1.0
        return _search(self._penalised if is_own else self._decayed, guess, "stopped_val")

    def _penalised(self, strength: float) -> Run:
        return self._run(
            f"grid-{strength:g}",
            lambda model, optimizer, _: torchreg.attach(
                penalty_of(self.task, model, strength), model, optimizer, mode=self.task.mode
            ),
        )

    def _decayed(self, strength: float) -> Run:
        return self._run(
            f"decay-{strength:g}",
            lambda model, optimizer, _: torchreg.attach(
                torchreg.L2(strength), model, optimizer, mode="decoupled"
            ),
        )

    def _run(self, label: str, hook: Hook | None) -> Run:
        file = self.folder / self.name / f"seed-{self.seed}" / f"{label}.json"
        if not file.exists():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*has (zeroed|flattened)")  # a grid has such points
                run = train(self.task, self.seed, hook, self.device)
            file.parent.mkdir(parents=True, exist_ok=True)
            write_json(file, {key: min(value, 1e30) for key, value in run.items()})  # JSON has no infinity
        return json.loads(file.read_bytes())


def _search(run_at: Callable[[float], Run], guess: float, key: str) -> Run:
    """Five half decades around the guess, and more while the best lies at an edge."""

    def run(point: int) -> Run:
        return run_at(float(f"{guess * 10 ** (point / 2):.2g}"))

    runs = {point: run(point) for point in range(-2, 3)}
    for _ in range(_MOST_WIDENINGS):
        best = min(runs, key=lambda point: runs[point][key])
        if min(runs) < best < max(runs):
            break
        further = best + (1 if best == max(runs) else -1)
        runs[further] = run(further)
    return min(runs.values(), key=lambda found: found[key])
