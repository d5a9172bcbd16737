"""The pictures of a comparison."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..training.arms import Arm
from .report import describe
from .verdict import Score, ranked_yardsticks, ranking, runs_of, verdict

_LOSSES = {"regression": "mean squared error", "classification": "cross-entropy", None: "loss"}
TRAIN, VALIDATION, TEST = "tab:blue", "tab:green", "tab:orange"


def panels(
    count: int, columns: int, size: tuple[float, float] = (3.6, 2.8), **options: Any
) -> tuple[Figure, list[Any]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    width, height = max(size[0] * columns, 7.5), size[1] * rows + 0.5
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def band(axis: Any, x: Any, by_seed: np.ndarray, colour: str, label: str) -> None:
    """The seeds' mean as a line, within their range."""
    axis.plot(x, by_seed.mean(0), color=colour, label=label, marker="." if len(x) < 10 else "")
    axis.fill_between(x, by_seed.min(0), by_seed.max(0), color=colour, alpha=0.2, linewidth=0)


def _legend_below(figure: Figure, axis: Any) -> None:
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)


def curves(results: dict[str, Any]) -> Figure:
    config = results["config"]
    figure, axes = panels(count := len(config["arms"]), 3 if count % 4 else 4, sharey=True)
    figure.suptitle(describe(results), parse_math=False, fontsize=11)
    unpenalised = [arm for arm, spec in config["arms"].items() if not spec]
    plain = [run["best"]["test_loss"] for arm in unpenalised for run in runs_of(results, arm)]
    for axis, arm in zip(axes, config["arms"], strict=True):
        runs = runs_of(results, arm)
        axis.set(xlabel="epoch", title=f"{arm}: diverged")
        if axis.get_subplotspec().is_first_col():
            axis.set_ylabel(_LOSSES[config["task"]])
        if not runs:
            continue
        epochs = np.arange(1, min(len(run["history"]["loss/test"]) for run in runs) + 1)
        for split, colour in (("train", TRAIN), ("val", VALIDATION), ("test", TEST)):
            losses = np.array([run["history"][f"loss/{split}"][: len(epochs)] for run in runs])
            band(axis, epochs, losses, colour, split)
        if plain:
            axis.axhline(np.mean(plain), color="grey", linestyle=":", label="test, early stopping alone")
        epoch, loss = np.mean([(run["best"]["epoch"], run["best"]["test_loss"]) for run in runs], 0)
        axis.plot(epoch, loss, "k*", markersize=9, label="test, best validation epoch")
        axis.set_title(f"{arm}: best {loss:.3g}, last {losses[:, -1].mean():.3g}", fontsize=10)
    drawn = [axis for axis in axes if axis.lines]
    if drawn:
        drawn[0].set_ylim(bottom=min(0, drawn[0].dataLim.ymin))
        lines = [line.get_ydata() for axis in drawn for line in axis.lines[:3]]
        if (top := max(y[len(y) // 10 :].max() for y in lines)) > 0:  # the start would flatten the rest
            drawn[0].set_ylim(top=min(drawn[0].get_ylim()[1], 1.3 * top))
        _legend_below(figure, drawn[0])
    return figure


def tuning(results: dict[str, Any], arms: list[Arm]) -> Figure:
    score, ranked = Score.of(results["config"]), ranking(results, arms)
    figure, axes = panels(len(results["tuned"]), 3, (3.6, 3.0), sharey=True)
    title = "\n".join(verdict(ranked, score, ranked_yardsticks(results)))
    figure.suptitle(title, parse_math=False, wrap=True, fontsize=11)
    reported = {candidate.arm.name: candidate.mean for candidate in ranked}
    shown = list(reported.values())
    for axis, (arm, chosen) in zip(axes, results["tuned"].items(), strict=True):
        scores = defaultdict(list)
        for trial in results["trials"]:
            if trial["arm"] == arm:
                scores[trial["value"]].append(trial[f"val_{score.kind}"])
        values = sorted(scores)
        means = [np.array(scores[value], dtype=float).mean() for value in values]
        shown += means
        axis.plot(values, means, "o-", color=TRAIN, label="the search, on its own seeds")
        if arm in reported:
            axis.plot(chosen["value"], reported[arm], "*", color=TEST, markersize=14, label="as ranked")
        for baseline in (candidate for candidate in ranked if candidate.is_baseline):
            style = "--" if baseline.arm.spec else ":"
            axis.axhline(baseline.mean, color="grey", linestyle=style, label=baseline.label)
        label = "λ" if chosen["knob"] == "strength" else chosen["knob"]
        axis.set(xscale="log", xlabel=label, title=f"{arm}: {label} = {chosen['value']:g}")
        if axis.get_subplotspec().is_first_col():
            axis.set_ylabel(score.label, parse_math=False)
    finite = [value for value in shown if math.isfinite(value)]
    if score.sign > 0 and finite and 0 < 3 * min(finite) < max(finite):  # a wild trial would squash the rest
        axes[0].set_ylim(0.9 * min(finite), max(3 * min(finite), 1.1 * max(reported.values(), default=0)))
    _legend_below(figure, axes[0])
    return figure


def strengths(results: dict[str, Any]) -> Figure:
    runs = [run for run in results["runs"] if "auto" in run]
    arms = list(dict.fromkeys(run["arm"] for run in runs))
    figure, axes = panels(len(arms), 3, sharex=True)
    figure.suptitle("The λ that Auto found, with a line for each seed", fontsize=11)
    for axis, arm in zip(axes, arms, strict=True):
        for position, run in enumerate(run for run in runs if run["arm"] == arm):
            for colour, (term, values) in enumerate(run["auto"]["strengths"].items()):
                positive, label = [value or math.nan for value in values], None if position else term
                axis.plot(run["auto"]["steps"], positive, color=f"C{colour}", label=label)
        axis.set(yscale="log", xlabel="optimizer step", ylabel="λ", title=arm)
        axis.legend(frameon=False)
    return figure
