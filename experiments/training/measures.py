"""The measures that people report, from scikit-learn."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn import metrics


class Predictions(NamedTuple):
    outputs: np.ndarray  # each class's probability, or values in the target's units
    targets: np.ndarray


def _balanced_accuracy(outputs: np.ndarray, targets: np.ndarray) -> float:
    return metrics.recall_score(targets, outputs.argmax(1), labels=np.unique(targets), average="macro")


def _auc(outputs: np.ndarray, targets: np.ndarray) -> float:
    """Each class against the rest, as a mean over the classes that the split has."""
    if len(classes := np.unique(targets)) < 2:
        return math.nan
    return metrics.roc_auc_score(targets[:, None] == classes, outputs[:, classes])


def _r2(outputs: np.ndarray, targets: np.ndarray) -> float:
    return metrics.r2_score(targets, outputs) if np.ptp(targets, axis=0).any() else math.nan


class Measure(NamedTuple):
    task: str
    heading: str
    function: Callable[[np.ndarray, np.ndarray], float]


MEASURES = {
    "accuracy": Measure("classification", "accuracy %", lambda p, y: metrics.accuracy_score(y, p.argmax(1))),
    "balanced_accuracy": Measure("classification", "balanced %", _balanced_accuracy),
    "auc": Measure("classification", "AUC", _auc),
    "rmse": Measure("regression", "RMSE", lambda p, y: math.sqrt(metrics.mean_squared_error(y, p))),
    "r2": Measure("regression", "R²", _r2),
}


def names_for(task: str | None) -> list[str]:
    return [name for name, measure in MEASURES.items() if measure.task == task]


def monitored(monitor: str) -> str:
    """`val_auc`, `auc/val` and `AUC` all name `auc`."""
    return monitor.lower().removeprefix("val_").removesuffix("/val").replace("-", "_").replace("²", "2")


def measure(name: str, predictions: Predictions) -> float:
    """NaN where it is not defined."""
    is_finite = np.isfinite(predictions.outputs).all()
    return float(MEASURES[name].function(*predictions)) if is_finite else math.nan


def measure_all(task: str | None, by_split: dict[str, Predictions]) -> dict[str, float | None]:
    values = {
        f"{split}_{name}": measure(name, by_split[split]) for name in names_for(task) for split in by_split
    }
    return {key: value if math.isfinite(value) else None for key, value in values.items()}
