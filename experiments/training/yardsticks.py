"""What a network must beat: a constant and, for a table, scikit-learn's models on the same splits."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits
from torch import Tensor

from ..data.examples import Batch
from ..data.splits import Problem, Splits
from ..errors import UserError
from ..results.verdict import Score
from .learner import data_loss, predictions_of
from .measures import measure_all, monitored
from .records import Run

_STRENGTHS = (1e3, 1e2, 1e1, 1.0, 1e-1, 1e-2)
_RAREST = 1e-7  # the probability of a class that the training rows lack

Predict = Callable[[Tensor], Tensor]  # as a network does: logits, or standardised values


def yardsticks(problem: Problem) -> list[Run]:
    """A record for each yardstick and seed."""
    with threadpool_limits(torch.get_num_threads()), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return [run for seed in problem.settings.seeds for run in _for_seed(problem.splits(seed), seed)]


def _for_seed(splits: Splits, seed: int) -> Iterator[Run]:
    problem, score = splits.problem, Score.of(vars(splits.problem.settings))
    train, val, test = (_whole(splits, split) for split in ("train", "val", "test"))
    candidates = {"constant": [_constant(problem, train[1])]}
    if problem.source.is_table and len(train[1].unique()) > 1:
        candidates["linear model"] = [_linear(problem, train, strength) for strength in _STRENGTHS]
        candidates["boosted trees"] = [_trees(problem, train, val, seed)]
    for name, predictors in candidates.items():
        tried = [(predict, _scores(splits, "val", val, predict)) for predict in predictors]
        best, scores = min(tried, key=lambda trial: score.sign * trial[1][f"val_{score.kind}"])
        yield {"name": name, "seed": seed} | scores | _scores(splits, "test", test, best)


def _whole(splits: Splits, split: str) -> Batch:
    """Only a table's inputs are kept."""
    width = None if splits.problem.source.is_table else 0
    parts = [(x.reshape(len(x), -1)[:, :width].clone(), y) for x, y in splits.evaluation_batches(split)]
    inputs, targets = zip(*parts, strict=True)
    return torch.cat(inputs), torch.cat(targets)


def _scores(splits: Splits, split: str, batch: Batch, predict: Predict) -> Run:
    problem, outputs = splits.problem, predict(batch[0])
    scores: Run = {f"{split}_loss": data_loss(problem, outputs, batch[1]).item()}
    scores |= measure_all(problem.task, {split: predictions_of(splits, outputs, batch[1])})
    if monitor := problem.settings.monitor:
        scores[f"{split}_monitor"] = scores[f"{split}_{monitored(monitor)}"]
        if scores[f"{split}_monitor"] is None:
            raise UserError(f"{monitor} is not defined, since all {split} examples have the same target.")
    return scores


def _constant(problem: Problem, targets: Tensor) -> Predict:
    if problem.task == "regression":
        output = targets.double().reshape(len(targets), -1).mean(0)
    else:
        shares = targets.flatten().long().bincount(minlength=problem.outputs) / len(targets)
        output = shares.clamp_min(_RAREST).log()
    return lambda inputs: output.expand(len(inputs), -1)


def _linear(problem: Problem, train: Batch, strength: float) -> Predict:
    model = Ridge(strength) if problem.task == "regression" else LogisticRegression(C=1 / strength)
    return _as_a_network(problem, model.fit(*_arrays(train)))


def _trees(problem: Problem, train: Batch, val: Batch, seed: int) -> Predict:
    """They stop early on the validation rows, as the network does."""
    is_regression, (x, y) = problem.task == "regression", _arrays(val)
    kind = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    known = np.isin(y, train[1]) | is_regression
    model = kind(max_iter=500, early_stopping=bool(known.any()), random_state=seed)
    stopping = {"X_val": x[known], "y_val": y[known]} if known.any() else {}
    return _as_a_network(problem, model.fit(*_arrays(train), **stopping))


def _arrays(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    return batch[0].double().numpy(), batch[1].numpy()


def _as_a_network(problem: Problem, model: BaseEstimator) -> Predict:
    def predict(inputs: Tensor) -> Tensor:
        rows = inputs.double().numpy()
        if problem.task == "regression":
            return torch.from_numpy(model.predict(rows))[:, None]
        chances = np.zeros((len(rows), problem.outputs))
        chances[:, model.classes_.astype(int)] = model.predict_proba(rows)
        return torch.from_numpy(chances).clamp_min(_RAREST).log()

    return predict
