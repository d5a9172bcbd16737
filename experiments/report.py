"""What a comparison prints."""

import statistics
from pathlib import Path

from .arms import Arm
from .events import tensorboard_command
from .verdict import Candidate, Record, Score, ranking, verdict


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
        runs = _runs(results, arm.name)
        stops = [run["best"] for run in runs]
        losses = [_spread(runs, "train_loss"), _spread(runs, "test_loss")] if runs else ["diverged"] * 2
        strength = (
            f"auto, {statistics.median(r['strength'] for r in runs):.2g}" if arm.is_auto and runs else ""
        )
        last.append(
            [
                arm.name,
                strength or f"{arm.strength:g}",
                *losses,
                *cells(runs),
                _spread(runs, "sparsity", percent=True),
            ]
        )
        epoch = f"{statistics.fmean(stop['epoch'] for stop in stops):.0f}" if stops else "–"
        best.append(
            [arm.name, epoch, _spread(stops, f"val_{score.kind}"), _spread(stops, "test_loss"), *cells(stops)]
        )
    seeds = len(results["config"]["seeds"])
    return [
        f"\nAt the last epoch ({f'mean ± sd over {seeds} seeds' if seeds > 1 else 'one seed'})",
        *_columns(last),
        "\nAt the best validation epoch (early stopping)",
        *_columns(best),
    ]


def _ranking_table(ranked: list[Candidate], score: Score) -> list[str]:
    rows = [["arm", score.label, "on test"]]
    rows += [
        [c.label, *(_spread(c.records, f"{split}_{score.kind}") for split in ("val", "test"))] for c in ranked
    ]
    return ["\nRanked on validation data", *_columns(rows)] if ranked else []


def text(results: Record, folder: Path, arms: list[Arm]) -> str:
    ranked, score = ranking(results, arms), Score.of(results["config"])
    lines = [*_tables(results, arms), *_ranking_table(ranked, score), ""]
    for arm in arms:
        if seeds := [run["seed"] for run in _runs(results, arm.name, "diverged")]:
            lines.append(f"{arm.name} diverged on seeds {seeds}, which the tables leave out.")
        if tuned := results["tuned"].get(arm.name):
            edge = ", still at the edge of the search" if tuned["at_edge"] else ""
            lines.append(f"{arm.name}: tuned {tuned['knob']} {tuned['value']:g}{edge}")
    lines += verdict(ranked, score)
    lines += [f"Curves and figures are in {folder}. To explore them:", f"  {tensorboard_command(folder)}"]
    penalised = [candidate for candidate in ranked if candidate.arm.spec]
    if penalised and (results["config"]["tune"] or results["config"].get("auto")):
        role = "the recommended arm" if penalised[0] is ranked[0] else "the runner-up to early stopping"
        lines += ["", f"# The code of {penalised[0].label}, {role}:", *penalised[0].arm.code()]
    return "\n".join(lines)
