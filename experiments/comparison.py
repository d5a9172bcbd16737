"""`torchreg compare`: every arm on every seed, continuing from what the folder already holds."""

import math
import os
import statistics
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from . import plots, preflight, report, tuning
from .arms import Arm
from .data import load_source
from .data.splits import Problem
from .importing import search_current_folder
from .settings import Settings
from .store import Store
from .training import Run, train

_TINY = 5e6  # inputs × parameters; below this, waking a second thread costs more than it saves


def compare(settings: Settings) -> None:
    # Under DDP, Lightning starts this same command again for each further rank.
    first_rank = all(
        os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )
    console = Console(quiet=not first_rank, markup=False, highlight=False, emoji=False, soft_wrap=True)
    search_current_folder()
    problem = Problem(load_source(settings), settings)
    options = preflight.trainer_options(problem)
    model = preflight.checked_model(problem)
    if math.prod(problem.input_shape) * sum(p.numel() for p in model.parameters()) < _TINY:
        torch.set_num_threads(1)
    arms, notes = preflight.checked_arms(problem)
    config = settings.identity() | {
        "arms": {arm.name: arm.spec for arm in arms},
        "task": problem.task,
        "batch_size": problem.batch_size,
    }
    examples = problem.sizes() | {"fingerprint": problem.source.fingerprint}
    store = Store(settings.out, config, examples, writes=first_rank)
    columns = (
        TextColumn("{task.description:<32}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        "runs",
        TimeElapsedColumn(),
    )
    with store.opened():
        for line in filter(None, [report.describe(store.results), problem.source.note, *notes]):
            console.print(line)
        if done := len(store.results["runs"]) + len(store.results["trials"]):
            console.print(f"{store.folder} has {done} finished runs, which are kept.")
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            arms = _Runner(problem, options, store, progress).run_all(arms)
        if first_rank:
            plots.curves(store.results).savefig(store.folder / "curves.png")
            if store.results["trials"]:
                plots.tuning(store.results).savefig(store.folder / "tuning.png")
    report.print_results(console, store.results, store.folder, arms)


class _Runner:
    def __init__(self, problem: Problem, options: dict[str, Any], store: Store, progress: Progress) -> None:
        self.problem, self.options, self.store, self.progress = problem, options, store, progress
        self.settings = problem.settings
        self.task = progress.add_task("")
        self.done = self.planned = 0

    def run_all(self, arms: list[Arm]) -> list[Arm]:
        """Returns the arms as they ran, with their tuned values."""
        tuned = [arm for arm in arms if arm.knob and self.settings.tune]
        self.planned = (
            len(arms) * len(self.settings.seeds)
            + len(tuned) * len(self.settings.tune_seeds) * tuning.FIRST_TRIALS
        )
        arms = [self._tune(arm) if arm in tuned else arm for arm in arms]
        for seed in self.settings.seeds:
            for arm in arms:
                if not self.store.find("runs", arm=arm.name, seed=seed):
                    folder = self.store.fresh_run_folder(arm.name, seed)
                    self.store.add("runs", self._train(arm, seed, f"{arm.name}, seed {seed}", folder))
                self.done += 1
        return arms

    def _tune(self, arm: Arm) -> Arm:
        value, at_edge = tuning.search(partial(self._validation_loss, arm), arm.first_guess)
        outcome = {"knob": arm.knob, "value": value, "at_edge": at_edge}
        if self.store.results["tuned"].get(arm.name) != outcome:
            self.store.results["tuned"][arm.name] = outcome
            self.store.save()
        return arm.tuned(value)

    def _validation_loss(self, arm: Arm, value: float) -> float:
        losses = []
        for seed in self.settings.tune_seeds:
            keys: dict[str, Any] = {"arm": arm.name, "value": value, "seed": seed}
            trial = self.store.find("trials", **keys)
            if trial is None:
                with warnings.catch_warnings():
                    warnings.filterwarnings(
                        "ignore", "The proximal step has zeroed"
                    )  # too strong is part of the search
                    run = self._train(
                        arm.tuned(value), seed, f"{arm.name}, {arm.knob} {value:g}, seed {seed}", None
                    )
                trial = self.store.add("trials", keys | {"val_loss": run["val_loss"]})
            losses.append(math.inf if trial["val_loss"] is None else trial["val_loss"])
            self.done += 1
        return statistics.fmean(losses)

    def _train(self, arm: Arm, seed: int, label: str, folder: Path | None) -> Run:
        self.planned = max(self.planned, self.done + 1)
        self.progress.update(self.task, description=label, completed=self.done, total=self.planned)
        if self.progress.disable:  # in a log file, a line per run stands in for the bar
            self.progress.console.print(f"[{self.done + 1}/{self.planned}] {label}")
        advance = partial(self.progress.advance, self.task, 1 / self.settings.epochs)
        return train(self.problem, arm, seed, self.options, folder, advance)
