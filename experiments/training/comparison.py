"""`torchreg compare`: every arm on every seed, continuing from what the folder already holds."""

import math
import os
import statistics
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, starmap
from pathlib import Path
from threading import Thread
from typing import Any

import torch
from joblib import Parallel, delayed
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from torch.nn.parameter import is_lazy

from ..config import Settings
from ..data.problem import BaseProblem
from ..data.splits import Problem
from ..errors import UserError
from ..importing import search_current_folder
from ..quiet import quietly
from ..results import plots, report, winner
from ..results.board import write_means
from ..results.outcome import Comparison
from ..results.store import Store, default_folder, earlier_settings
from ..results.verdict import Score, ranking, recommended
from . import preflight, tuning
from .arms import Arm
from .models import code_digest, has_own_steps
from .problems import make_problem
from .run import train, try_arm
from .yardsticks import yardsticks

_OUR_OPTIMIZER = ("optimizer", "lr", "lr_decay")
_TINY = 5e6  # inputs × parameters; below this, waking a second thread costs more than it saves
_WORTH_WORKERS, _MOST_WORKERS = 15_000, 4  # steps in all, since each process takes seconds to start


def run_comparison(
    settings: Settings, keys: set[str], model: Any = None, data: Any = None, prints: bool = True
) -> Comparison:
    """`keys` are the settings that the user gave. `model` and `data` are objects from Python."""
    # Under DDP, Lightning starts this same command again for each further rank.
    ranks = "RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"
    first_rank = all(os.environ.get(name, "0") == "0" for name in ranks)
    console = Console(quiet=not first_rank, markup=False, highlight=False, emoji=False, soft_wrap=True)
    search_current_folder()
    if settings.out:
        settings = replace(settings, **earlier_settings(Path(settings.out).expanduser(), keys))
    problem = make_problem(settings, keys, model, data)
    settings = problem.settings
    options = preflight.trainer_options(problem)
    sample = preflight.checked_model(problem)
    own_steps, workers = has_own_steps(sample), 1
    size = sum(p.numel() for p in sample.parameters() if not is_lazy(p))
    if math.prod(problem.input_shape or (64,)) * size < _TINY:
        is_ours = not (problem.factory or options or "arms" in keys)  # a worker may lack the user's code
        if is_ours and isinstance(problem, Problem) and problem.source.in_memory:
            workers = min(torch.get_num_threads(), _MOST_WORKERS)
        torch.set_num_threads(1)
    for key in keys & set(_OUR_OPTIMIZER) if own_steps else ():
        raise UserError(f"{settings.model} makes its own optimizers, so {key} has no effect. Leave it out.")
    arms, notes = preflight.checked_arms(problem, options, own_steps)
    code = code_digest(problem, sample, is_named=model is None and data is None)
    store = _open_store(problem, arms, own_steps, code, writes=first_rank)
    label = TextColumn("{task.description:<32}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), "runs", TimeElapsedColumn()
    notes = [report.describe(store.results), problem.note, *_how_it_runs(settings, keys, own_steps), *notes]
    for line in filter(None, notes):
        console.print(line)
    rivals = store.results.get("yardsticks")
    if rivals is None and isinstance(problem, Problem) and not own_steps:
        rivals = yardsticks(problem)
    with store.opened():
        store.results["yardsticks"] = rivals or []
        if store.finished:
            console.print(f"{store.folder} has {store.finished} finished runs, which are kept.")
            if store.is_earlier:
                console.print("They are an earlier release's, of the data and code as they were then.")
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            arms = _Runner(problem, options, store, progress).run_all(arms, workers)
        ranked = ranking(store.results, arms)
        if first_rank:
            winner.crown(store.folder, problem, ranked)
            _draw(store, arms)
            write_means(store.results, store.folder)
    text, trained = report.text(store.results, store.folder, arms), None
    if prints:
        console.print(text)
    elif first_rank and winner.has_model(store.folder):
        fresh = try_arm(problem, Arm("none", {}), options) if own_steps else sample
        trained = winner.with_weights(fresh, store.folder)
    best = recommended(store.results, arms)
    return Comparison(store.results["runs"], best, store.folder, text.lstrip(), trained)


def _how_it_runs(settings: Settings, keys: set[str], own_steps: bool) -> Iterator[str]:
    if own_steps:
        trained = f"{settings.model} is trained by its own steps, loss and optimizers."
        yield f"{trained} No yardstick can be held to that loss, so none is shown."
    if settings.monitor:
        yield f"Runs are judged by the {settings.monitor_mode}imum of {settings.monitor}."
    if settings.auto and "auto" not in keys:
        yield "The arms find their own strengths. Pass --tune for a search, or give strengths in a config."


def _open_store(problem: BaseProblem, arms: list[Arm], own_steps: bool, code: str, writes: bool) -> Store:
    settings = problem.settings
    hashes = {"fingerprint": problem.fingerprint, "content": problem.content, "code": code}
    examples = problem.sizes() | hashes
    specs = {arm.name: arm.spec for arm in arms}
    config = settings.identity() | {"arms": specs, "task": problem.task, "batch_size": problem.batch_size}
    config |= dict.fromkeys(("task", *_OUR_OPTIMIZER)) if own_steps else {}
    folder = Path(settings.out).expanduser() if settings.out else default_folder(config, examples)
    return Store(folder, config, examples, writes=writes)


def _draw(store: Store, arms: list[Arm]) -> None:
    plots.curves(store.results).savefig(store.folder / "curves.png")
    if store.results["trials"]:
        plots.tuning(store.results, arms).savefig(store.folder / "tuning.png")
    if any("auto" in run for run in store.results["runs"]):
        plots.strengths(store.results).savefig(store.folder / "strengths.png")


@dataclass
class _Runner:
    problem: BaseProblem
    options: dict[str, Any]
    store: Store
    progress: Progress

    def run_all(self, arms: list[Arm], workers: int) -> list[Arm]:
        """Returns the arms as they ran, with their tuned values."""
        settings, store, self.task = self.problem.settings, self.store, self.progress.add_task("")
        tuned = [arm for arm in arms if arm.knob and settings.tune]
        trials = len(tuned) * len(settings.tune_seeds) * tuning.FIRST_TRIALS
        self.planned = len(arms) * len(settings.seeds) + trials
        arms = [self._tune(arm) if arm in tuned else arm for arm in arms]
        runs = [
            (arm, seed, store.fresh_run_folder(arm.name, seed).resolve())
            for seed, arm in product(settings.seeds, arms)
            if not store.find("runs", arm=arm.name, seed=seed)
        ]
        results: Iterator[dict[str, Any]] = starmap(self._train, runs)
        steps = len(runs) * settings.epochs * store.examples["train"] / (self.problem.batch_size or 1)
        if workers > 1 and steps > _WORTH_WORKERS:
            jobs = (delayed(_train_alone)(os.getpid(), self.problem, *run) for run in runs)
            results = Parallel(workers, return_as="generator", idle_worker_timeout=5)(jobs)
        for arm, seed, _ in runs:
            self._announce(f"{arm.name}, seed {seed}")
            store.add("runs", next(results))
        return arms

    def _tune(self, arm: Arm) -> Arm:
        value, at_edge = tuning.search(partial(self._validation_loss, arm), arm.first_guess)
        outcome = {"knob": arm.knob, "value": value, "at_edge": at_edge}
        if self.store.results["tuned"].get(arm.name) != outcome:
            self.store.results["tuned"][arm.name] = outcome
            self.store.save()
        return arm.tuned(value)

    def _validation_loss(self, arm: Arm, value: float) -> float:
        losses, score = [], Score.of(self.store.results["config"])
        key = f"val_{score.kind}"
        if arm.knob in ("dropout", "label_smoothing") and value >= 1:
            return math.inf
        for seed in self.problem.settings.tune_seeds:
            keys: dict[str, Any] = {"arm": arm.name, "value": value, "seed": seed}
            trial = self.store.find("trials", **keys)
            if trial is None:
                with warnings.catch_warnings():
                    # Too strong is part of the search.
                    warnings.filterwarnings("ignore", ".*has (zeroed|flattened)")
                    self._announce(f"{arm.name}, {arm.knob} {value:g}, seed {seed}")
                    run = self._train(arm.tuned(value), seed, None)
                run = run if arm.has_a_goal or run["status"] != "finished" else run["best"]
                trial = self.store.add("trials", keys | {"val_loss": run["val_loss"], key: run[key]})
            losses.append(math.inf if trial[key] is None else score.sign * trial[key])
        return statistics.fmean(losses)

    def _announce(self, label: str) -> None:
        done = self.store.finished
        self.planned = max(self.planned, done + 1)
        self.progress.update(self.task, description=label, completed=done, total=self.planned)
        if self.progress.disable:  # in a log file, a line per run stands in for the bar
            self.progress.console.print(f"[{done + 1}/{self.planned}] {label}")

    def _train(self, arm: Arm, seed: int, folder: Path | None) -> dict[str, Any]:
        advance = partial(self.progress.advance, self.task, 1 / self.problem.settings.epochs)
        return train(self.problem, arm, seed, self.options, folder, advance)


def _train_alone(parent: int, problem: BaseProblem, arm: Arm, seed: int, folder: Path) -> dict[str, Any]:
    def end_with_the_parent() -> None:  # a worker would outlive one that is killed
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    Thread(target=end_with_the_parent, daemon=True).start()
    with quietly():
        torch.set_num_threads(1)
        return train(problem, arm, seed, {}, folder, lambda: None)
