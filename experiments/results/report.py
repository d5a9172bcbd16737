"""What a comparison prints."""

import math
import shlex
import statistics
from pathlib import Path

from ..training.arms import Arm
from ..training.measures import MEASURES, names_for
from ..training.models import is_built_in
from . import verdict
from .board import how_to_open
from .snippet import code_of
from .verdict import Candidate, Entry, Record, Score, is_off, ranked_yardsticks, ranking, runs_of
from .winner import WEIGHTS, has_model, read_description


def describe(results: Record) -> str:
    config, sizes = results["config"], results["examples"]
    noise = f", {100 * config['label_noise']:g}% of training labels flipped" if config["label_noise"] else ""
    splits = f"{sizes['train']:,} train, {sizes['val']:,} validation, {sizes['test']:,} test"
    return f"{config['model']} on {config['data']}: {splits}{noise}"


def _spread(records: list[Record], key: str, *, percent: bool = False) -> str:
    values = [record[key] * (100 if percent else 1) for record in records if record.get(key) is not None]
    if not values:
        return "–"
    mean = statistics.fmean(values)
    decimals = 1 if percent else 3
    if mean and not (percent or key.endswith("_r2")):  # three digits or more, in any units
        decimals = max(2 - math.floor(math.log10(abs(mean))), 3 if abs(mean) < 100 else 0)
    style = f",.{decimals}f"
    return f"{mean:{style}}" + (f" ± {statistics.stdev(values):{style}}" if len(values) > 1 else "")


def _columns(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows]


def _tables(results: Record, arms: list[Arm]) -> list[str]:
    config, score = results["config"], Score.of(results["config"])
    extras = [("test accuracy %", "test_accuracy", True)] if config["task"] == "classification" else []
    if config.get("monitor"):
        extras.append((f"{score.label} on test", "test_monitor", False))
    headings = [heading for heading, *_ in extras]
    last = [["arm", "strength", "train loss", "test loss", *headings, "zeros %"]]
    best = [["arm", "epoch", score.label, "test loss", *headings]]

    def cells(records: list[Record]) -> list[str]:
        return [_spread(records, key, percent=percent) for _, key, percent in extras]

    for arm in arms:
        runs = runs_of(results, arm.name)
        stops = [run["best"] for run in runs]
        losses = [_spread(runs, "train_loss"), _spread(runs, "test_loss")] if runs else ["diverged"] * 2
        strength = f"{arm.strength:g}"
        if arm.is_auto and runs:
            found = statistics.median(run["strength"] for run in runs)
            strength = "off" if is_off(results, arm) else f"auto, {found:.2g}"
        last.append([arm.name, strength, *losses, *cells(runs), _spread(runs, "sparsity", percent=True)])
        epoch = f"{statistics.fmean(stop['epoch'] for stop in stops):.0f}" if stops else "–"
        scores = _spread(stops, f"val_{score.kind}"), _spread(stops, "test_loss")
        best.append([arm.name, epoch, *scores, *cells(stops)])
    seeds = len(results["config"]["seeds"])
    spread = f"mean ± sd over {seeds} seeds" if seeds > 1 else "one seed"
    first = [f"\nAt the last epoch, or as keep_best left it ({spread})", *_columns(last)]
    return [*first, "\nAt the best validation epoch (early stopping)", *_columns(best)]


def _ranking_table(entries: list[Entry], score: Score, task: str | None) -> list[str]:
    measures = [(f"test_{name}", MEASURES[name].heading) for name in names_for(task)]
    columns = [(f"val_{score.kind}", score.label), (f"test_{score.kind}", "on test"), *measures]
    rows = [["arm or (yardstick)", *(heading for _, heading in columns)]]
    for entry in sorted(entries, key=lambda entry: score.sign * entry.mean):
        label = entry.label if isinstance(entry, Candidate) else f"({entry.label})"
        cells = [_spread(entry.records, key, percent=heading.endswith("%")) for key, heading in columns]
        rows.append([label, *cells])
    title = "\nRanked on validation data. The other columns are on test data."
    return [title, *_columns(rows)] if entries else []


def _kept_model(folder: Path) -> list[str]:
    if not has_model(folder):
        return []
    stored = read_description(folder)
    lines = [
        f"{folder / WEIGHTS} is {stored['arm']} on seed {stored['seed']} at epoch {stored['epoch']}, with a "
        f"test loss of {stored['scores']['test_loss']:.4g}."
    ]
    if "target" in stored:
        own = "" if is_built_in(stored["model"]) else f" --model {shlex.quote(stored['model'])}"
        new = "new.csv" if "columns" in stored else "new-images/"
        lines.append(f"  torchreg predict {shlex.quote(str(folder))} {new} --out predictions.csv{own}")
    return lines


def text(results: Record, folder: Path, arms: list[Arm]) -> str:
    config, ranked, yardsticks = results["config"], ranking(results, arms), ranked_yardsticks(results)
    score = Score.of(config)
    lines = [*_tables(results, arms), *_ranking_table([*ranked, *yardsticks], score, config["task"]), ""]
    for arm in arms:
        verdicts = [run["verdict"] for run in runs_of(results, arm.name) if "verdict" in run]
        if verdicts and not arm.spec:
            lines.append(f"{arm.name}, on its first seed: {verdicts[0]}")
        if seeds := [run["seed"] for run in runs_of(results, arm.name, "diverged")]:
            lines.append(f"{arm.name} diverged on seeds {seeds}, which the tables leave out.")
        if is_off(results, arm):
            lines.append(f"{arm.name}: its penalty stayed off, since Auto saw no overfitting in time.")
        if tuned := results["tuned"].get(arm.name):
            edge = ", still at the edge of the search" if tuned["at_edge"] else ""
            lines.append(f"{arm.name}: tuned {tuned['knob']} {tuned['value']:g}{edge}")
    has_a_winner, best = verdict.is_useful(ranked, score, yardsticks), verdict.recommended(results, arms)
    lines += [*verdict.verdict(ranked, score, yardsticks), *(_kept_model(folder) if has_a_winner else ())]
    plain = [arm.name for arm in arms if not arm.spec][:1]
    penalised = [c for c in ranked if c.arm.spec and (c.arm.keeps_best or not is_off(results, c.arm))]
    lines += how_to_open(folder, [*plain, *(each.arm.name for each in penalised[:1])] or [arms[0].name])
    for candidate in penalised if has_a_winner else ():
        if candidate is ranked[0]:
            role = "the recommended arm" if best else "which is ranked first"
        elif candidate is penalised[0]:
            role = "the runner-up to early stopping"
        elif candidate.arm.chooses:
            role = "which has no strength to tune"
        else:
            continue
        lines += ["", f"# The code of {candidate.label}, {role}:", *code_of(candidate.arm)]
    return "\n".join(lines)
