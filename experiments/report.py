"""What a comparison prints."""

import math
import statistics
from pathlib import Path
from typing import Any

from rich.console import Console

from .arms import Arm
from .events import tensorboard_command

Record = dict[str, Any]


def describe(results: Record) -> str:
    config, sizes = results["config"], results["examples"]
    noise = f", {100 * config['label_noise']:g}% of training labels flipped" if config["label_noise"] else ""
    return (
        f"{config['model']} on {config['data']}: {sizes['train']:,} train, {sizes['val']:,} validation, "
        f"{sizes['test']:,} test{noise}"
    )


def _spread(records: list[Record], key: str, *, percent: bool = False) -> str:
    values = [record[key] * (100 if percent else 1) for record in records if record[key] is not None]
    if not values:
        return "–"
    mean = statistics.fmean(values)
    style = ".1f" if percent else ".3f" if abs(mean) < 100 else ".3g"
    return f"{mean:{style}}" + (f" ± {statistics.stdev(values):{style}}" if len(values) > 1 else "")


def _columns(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows]


def _runs(results: Record, arm: str, status: str = "finished") -> list[Record]:
    return [run for run in results["runs"] if run["arm"] == arm and run["status"] == status]


def _tables(results: Record, arms: list[Arm]) -> list[str]:
    last = [["arm", "strength", "train loss", "test loss", "test accuracy %", "zeros %"]]
    best = [["arm", "epoch", "validation loss", "test loss", "test accuracy %"]]
    for arm in arms:
        runs = _runs(results, arm.name)
        stops = [run["best"] for run in runs]
        losses = [_spread(runs, "train_loss"), _spread(runs, "test_loss")] if runs else ["diverged"] * 2
        shares = [_spread(runs, key, percent=True) for key in ("test_accuracy", "sparsity")]
        last.append([arm.name, f"{arm.strength:g}", *losses, *shares])
        epoch = f"{statistics.fmean(stop['epoch'] for stop in stops):.0f}" if stops else "–"
        losses = [_spread(stops, "val_loss"), _spread(stops, "test_loss")]
        best.append([arm.name, epoch, *losses, _spread(stops, "test_accuracy", percent=True)])
    if results["config"]["task"] == "regression":
        last, best = ([row[:4] + row[5:] for row in table] for table in (last, best))
    seeds = len(results["config"]["seeds"])
    return [
        f"\nAt the last epoch ({f'mean ± sd over {seeds} seeds' if seeds > 1 else 'one seed'})",
        *_columns(last),
        "\nAt the best validation epoch (early stopping)",
        *_columns(best),
    ]


def print_results(console: Console, results: Record, folder: Path, arms: list[Arm]) -> None:
    lines = [*_tables(results, arms), ""]
    for arm in arms:
        if seeds := [run["seed"] for run in _runs(results, arm.name, "diverged")]:
            lines.append(f"{arm.name} diverged on seeds {seeds}, which the tables leave out.")
        if tuned := results["tuned"].get(arm.name):
            edge = ", still at the edge of the search" if tuned["at_edge"] else ""
            lines.append(f"{arm.name}: tuned {tuned['knob']} {tuned['value']:g}{edge}")
    lines += [f"Curves and figures are in {folder}. To explore them:", f"  {tensorboard_command(folder)}"]
    if results["config"]["tune"]:
        lines += ["", *_recommendation(results, arms)]
    console.print("\n".join(lines))


def _recommendation(results: Record, arms: list[Arm]) -> list[str]:
    def validation_loss(arm: Arm, stopped_early: bool = False) -> float:
        runs = _runs(results, arm.name)
        if len(runs) < len(results["config"]["seeds"]):
            return math.inf
        return statistics.fmean((run["best"] if stopped_early else run)["val_loss"] for run in runs)

    best = min((arm for arm in arms if arm.spec), key=validation_loss, default=None)
    if best is None or validation_loss(best) == math.inf:
        return ["# No regularizer finished on every seed, so there is none to recommend."]
    lines = [
        f"# {best.name} has the lowest validation loss of the regularizers: {validation_loss(best):.3g}."
    ]
    for plain in (arm for arm in arms if not arm.spec):
        if validation_loss(plain, stopped_early=True) < validation_loss(best):
            lines.append(
                f"# Early stopping with no regularizer did better: {validation_loss(plain, True):.3g}."
            )
    return lines + best.code()
