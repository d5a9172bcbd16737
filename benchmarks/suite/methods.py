"""The ways to regularize a task that the suite compares. Every finished run is kept in a file."""

import hashlib
import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

import torchreg
from torchreg_experiments.results.store import write_json

from .data import Examples
from .tasks import TASKS
from .training import Hook, Run, loss, train

MODES = ("gradient", "decoupled", "proximal")
_MOST_WIDENINGS = 5
_HERE = Path(__file__).parent
_TRAINING = tuple(_HERE / f"{name}.py" for name in ("data", "networks", "tasks", "training"))
_OURS = (*_TRAINING, Path(__file__), *sorted(Path(torchreg.__file__).parent.rglob("*.py")))

Outcome = dict[str, Run]


@cache
def digest(sources: tuple[Path, ...]) -> str:
    """A stored run is used again only if the code that made it is the same."""
    return hashlib.sha256(b"".join([torch.__version__.encode(), *map(Path.read_bytes, sources)])).hexdigest()[
        :12
    ]


def _regularize(model: nn.Module, optimizer: Optimizer, validation: list[Examples]) -> Callable[[], None]:
    return torchreg.regularize(model, optimizer, validation, loss, keep_best=True).load_best


def _keep_best(model: nn.Module, optimizer: Optimizer, validation: list[Examples]) -> Callable[[], None]:
    return torchreg.keep_best(model, optimizer, validation, loss).load_best


def _auto(mode: str, model: nn.Module, optimizer: Optimizer, validation: list[Examples]) -> None:
    schedule = torchreg.schedules.Auto(validation, loss)
    torchreg.attach(torchreg.L2(), model, optimizer, mode=mode, schedule=schedule)


@dataclass(frozen=True)
class Trial:
    """One task with one seed."""

    name: str
    seed: int
    folder: Path
    device: str = "cpu"

    def outcome(self) -> Outcome:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # dead units decay into numbers that slow a CPU tenfold
        runs = {"none": self.none(), "regularize": self.regularize()}
        if runs["none"]["accuracy"]:
            runs["keep_best"] = self._run("keep_best", _keep_best)
        if TASKS[self.name].overfits:
            runs["decay"] = self.weight_decay()
        else:
            runs |= {mode: self._run(f"auto-{mode}", partial(_auto, mode)) for mode in MODES}
        print(f"{self.name}, seed {self.seed}: done", file=sys.stderr)
        return runs

    def none(self) -> Run:
        return self._run("none")

    def regularize(self) -> Run:
        return self._run("regularize", _regularize)

    def weight_decay(self) -> Run:
        """The optimizer's own, at the half decade that validation data chooses. An edge widens the range."""

        def run(point: int) -> Run:
            decay = float(f"{TASKS[self.name].decay * 10 ** (point / 2):.2g}")
            return self._run(f"decay-{decay:g}", decay=decay)

        runs = {point: run(point) for point in (-1, 0, 1)}
        for _ in range(_MOST_WIDENINGS):
            best = min(runs, key=lambda point: runs[point]["val"])
            if min(runs) < best < max(runs):
                break
            further = best + (1 if best == max(runs) else -1)
            runs[further] = run(further)
        return min([self.none(), *runs.values()], key=lambda found: found["val"])

    def _run(self, label: str, hook: Hook | None = None, decay: float = 0.0) -> Run:
        code = digest(_OURS if hook else _TRAINING)
        file = self.folder / self.name / f"seed-{self.seed}" / f"{label}-{self.device}-{code}.json"
        if not file.exists():
            with warnings.catch_warnings(action="ignore"):
                run = train(TASKS[self.name], self.seed, hook, decay, self.device)
            file.parent.mkdir(parents=True, exist_ok=True)
            write_json(file, run)
        return json.loads(file.read_bytes())
