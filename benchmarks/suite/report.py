"""The suite's tables, in Markdown."""

from statistics import fmean, geometric_mean

from .methods import MODES, Outcome
from .tasks import MADE_UP, TASKS

Results = dict[str, list[Outcome]]
_POINTS = ["Points, the line", "Points, `keep_best`"]


def _ratios(outcomes: list[Outcome], rival: str, own: str = "regularize", key: str = "loss") -> list[float]:
    """Of test losses, paired by seed."""
    return [outcome[own][key] / outcome[rival][key] for outcome in outcomes]


def _spread(ratios: list[float]) -> str:
    return f"{geometric_mean(ratios):.2f} ({max(ratios):.2f})"


def _mean(outcomes: list[Outcome], method: str, key: str) -> float:
    return fmean(outcome[method][key] for outcome in outcomes)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])


def _errors(outcomes: list[Outcome]) -> float:
    return (1 - _mean(outcomes, "regularize", "accuracy")) / (1 - _mean(outcomes, "decay", "accuracy"))


def _points(outcomes: list[Outcome]) -> list[str]:
    """Of accuracy over the last step with no penalty, for the line and for `keep_best` alone."""
    if not (last := _mean(outcomes, "none", "last_accuracy")):
        return ["", ""]
    return [f"{100 * (_mean(outcomes, own, 'accuracy') - last):+.1f}" for own in ("regularize", "keep_best")]


def _overfitting(results: Results) -> str:
    rows = []
    for name, outcomes in results.items():
        losses = [f"{_mean(outcomes, method, 'loss'):.3f}" for method in ("none", "decay", "regularize")]
        errors = f"{_errors(outcomes):.2f}" if "keep_best" in outcomes[0] else ""
        rows.append([name, *losses, _spread(_ratios(outcomes, "decay")), errors, *_points(outcomes)])
    losses = ["Early stopping", "Tuned decay", "The line", "Loss ratio (worst seed)"]
    return _table(["Task", *losses, "Error ratio", *_POINTS], rows)


def _summary(title: str, results: Results) -> list[str]:
    outcomes = [outcome for seeds in results.values() for outcome in seeds]
    by_task = {name: geometric_mean(_ratios(seeds, "decay")) for name, seeds in results.items()}
    worst = max(by_task, key=lambda name: by_task[name])
    means = [f"{geometric_mean(_ratios(outcomes, rival)):.3f}" for rival in ("none", "decay")]
    errors = [_errors(seeds) for seeds in results.values() if "keep_best" in seeds[0]]
    return [
        title,
        *means,
        f"{by_task[worst]:.2f}, {worst}",
        f"{geometric_mean(errors):.3f}" if errors else "",
    ]


def _harmless(results: Results) -> str:
    rows = []
    for name, outcomes in results.items():
        last = [_ratios(outcomes, "none", own, "last") for own in ("regularize", *MODES)]
        rows.append([name, *map(_spread, [_ratios(outcomes, "none"), *last]), *_points(outcomes)])
    return _table(
        ["Task", "The line", "Its last step", *(f"`Auto`, {mode}" for mode in MODES), *_POINTS], rows
    )


def report(results: Results) -> str:
    overfit = {name: outcomes for name, outcomes in results.items() if TASKS[name].overfits}
    kinds: dict[str, Results] = {}
    for name, outcomes in overfit.items():
        kind = "Real classification" if "keep_best" in outcomes[0] else "Real regression"
        kinds.setdefault("Made up" if name in MADE_UP else kind, {})[name] = outcomes
    headings = [
        "Tasks",
        "Loss over early stopping",
        "Loss over tuned decay",
        "Worst task",
        "Errors over tuned decay",
    ]
    tables = [
        _table(headings, [_summary(*kind) for kind in kinds.items()]),
        _overfitting(overfit),
        _harmless({name: outcomes for name, outcomes in results.items() if name not in overfit}),
    ]
    return "\n\n".join(tables)
