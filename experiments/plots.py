"""The pictures of a comparison."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .report import describe

TRAIN, TEST = "tab:blue", "tab:orange"


def panels(
    count: int, columns: int, size: tuple[float, float] = (3.6, 2.8), **options: Any
) -> tuple[Figure, list[Any]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(
        figsize=(max(size[0] * columns, 7.5), size[1] * rows + 0.5), dpi=110, layout="constrained"
    )
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def curves(results: dict[str, Any]) -> Figure:
    config = results["config"]
    figure, axes = panels(len(config["arms"]), 3, sharey=True)
    figure.suptitle(describe(results), parse_math=False, fontsize=11)
    finished = [run for run in results["runs"] if run["status"] == "finished"]
    plain = [run["best"]["test_loss"] for run in finished if not config["arms"][run["arm"]]]
    for axis, arm in zip(axes, config["arms"], strict=True):
        runs = [run["history"] for run in finished if run["arm"] == arm]
        axis.set(xlabel="epoch", title=f"{arm}: diverged")
        if axis.get_subplotspec().is_first_col():
            axis.set_ylabel("mean squared error" if config["task"] == "regression" else "cross-entropy")
        if not runs:
            continue
        epochs = np.arange(1, min(len(run["loss/test"]) for run in runs) + 1)
        for split, colour in (("train", TRAIN), ("test", TEST)):
            losses = np.array([run[f"loss/{split}"][: len(epochs)] for run in runs])
            axis.plot(
                epochs, losses.mean(0), color=colour, label=split, marker="." if len(epochs) < 10 else ""
            )
            axis.fill_between(epochs, losses.min(0), losses.max(0), color=colour, alpha=0.2, linewidth=0)
        if plain:
            axis.axhline(np.mean(plain), color="grey", linestyle=":", label="test, early stopping alone")
        axis.set_title(f"{arm}: test loss {losses[:, -1].mean():.3g}")
    drawn = [axis for axis in axes if axis.lines]
    if drawn:
        drawn[0].set_ylim(bottom=0)
        drawn[0].legend(frameon=False)
    return figure


def tuning(results: dict[str, Any]) -> Figure:
    figure, axes = panels(len(results["tuned"]), 3)
    figure.suptitle("Validation loss at the last epoch; the dotted line marks the choice", fontsize=11)
    for axis, (arm, chosen) in zip(axes, results["tuned"].items(), strict=True):
        losses = defaultdict(list)
        for trial in results["trials"]:
            if trial["arm"] == arm:
                losses[trial["value"]].append(math.nan if trial["val_loss"] is None else trial["val_loss"])
        values = sorted(losses)
        axis.plot(values, [np.mean(losses[value]) for value in values], "o-", color=TRAIN)
        axis.axvline(chosen["value"], color="grey", linestyle=":")
        label = "λ" if chosen["knob"] == "strength" else chosen["knob"]
        axis.set(
            xscale="log",
            xlabel=label,
            ylabel="validation loss",
            title=f"{arm}: {label} = {chosen['value']:g}",
        )
    return figure
