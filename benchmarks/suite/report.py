"""The suite's tables, in Markdown."""

from statistics import fmean, geometric_mean

from .methods import MODES, Outcome
from .tasks import MADE_UP, TASKS

Results = dict[str, list[Outcome]]


def _ratios(outcomes: list[Outcome], rival: str, own: str = "regularize", key: str = "loss") -> list[float]:
    """Of test losses, paired by seed."""
    return [outcome[own][key] / outcome[rival][key] for outcome in outcomes]


def _spread(ratios: list[float]) -> str:
    return f"{geometric_mean(ratios):.2f} ({max(ratios):.2f})"


def _mean(outcomes: list[Outcome], method: str, key: str) -> float:
    return fmean(outcome[method][key] for outcome in outcomes)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])


def _overfitting(results: Results) -> str:
    rows = []
    for name, outcomes in results.items():
        losses = [f"{_mean(outcomes, method, 'loss'):.3f}" for method in ("none", "decay", "regularize")]
        accuracies = [_mean(outcomes, method, "accuracy") for method in ("decay", "regularize")]
        shown = [f"{accuracy:.1%}" if accuracy else "" for accuracy in accuracies]
        rows.append([name, *losses, _spread(_ratios(outcomes, "decay")), *shown])
    losses = ["Early stopping", "Tuned decay", "`regularize`", "Ratio (worst seed)"]
    return _table(["Task", *losses, "Accuracy, decay", "Accuracy, `regularize`"], rows)


def _summary(title: str, results: Results) -> list[str]:
    outcomes = [outcome for seeds in results.values() for outcome in seeds]
    by_task = {name: geometric_mean(_ratios(seeds, "decay")) for name, seeds in results.items()}
    worst = max(by_task, key=lambda name: by_task[name])
    classified = [outcome for outcome in outcomes if outcome["none"]["accuracy"]]
    gain = (
        _mean(classified, "regularize", "accuracy") - _mean(classified, "decay", "accuracy")
        if classified
        else 0
    )
    last = [outcome["regularize"]["last"] / outcome["decay"]["loss"] for outcome in outcomes]
    ratios = [_ratios(outcomes, "none"), _ratios(outcomes, "decay"), last]
    means = [f"{geometric_mean(each):.3f}" for each in ratios]
    return [title, *means, f"{by_task[worst]:.2f}, {worst}", f"{100 * gain:+.1f}"]


def _harmless(results: Results) -> str:
    rows = []
    for name, outcomes in results.items():
        last = [_ratios(outcomes, "none", own, "last") for own in ("regularize", *MODES)]
        rows.append([name, *map(_spread, [_ratios(outcomes, "none"), *last])])
    return _table(["Task", "`regularize`", "last step", *(f"`Auto`, {mode}" for mode in MODES)], rows)


def report(results: Results) -> str:
    overfit = {name: outcomes for name, outcomes in results.items() if TASKS[name].overfits}
    halves = {
        "Real": {name: outcomes for name, outcomes in overfit.items() if name not in MADE_UP},
        "Made up": {name: outcomes for name, outcomes in overfit.items() if name in MADE_UP},
    }
    headings = ["Tasks", "Over early stopping", "Over tuned decay", "Last step over tuned decay"]
    summary = [_summary(title, half) for title, half in halves.items() if half]
    tables = [
        _table([*headings, "Worst task", "Accuracy, points"], summary),
        _overfitting(overfit),
        _harmless({name: outcomes for name, outcomes in results.items() if name not in overfit}),
    ]
    return "\n\n".join(tables)
