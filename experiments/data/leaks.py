"""Notes on columns that would make a score too good to hold on new data."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.tree import DecisionTreeRegressor

from .columns import Column
from .examples import words_of
from .numbers import as_numbers

_SUBJECT = re.compile(
    r"(.* )?(u?id|patient|subject|participant|person|customer|user|client|animal|speaker)"
    r"( (no|nr|number|code|name))?"
)
_MOST_ROWS, _FEWEST_SUBJECTS = 2000, 20


def leaks(
    cells: pd.DataFrame, columns: Sequence[Column], inputs: np.ndarray, targets: np.ndarray, is_grouped: bool
) -> Iterator[str]:
    y = targets[:, None] if targets.dtype.kind == "f" else pd.get_dummies(targets).to_numpy(float)[:, :50]
    for name in () if is_grouped else cells.columns:
        if _names_subjects(cells[name], y):
            yield (
                f"Note: {name!r} looks like a subject's id, with several rows for each. Then the scores "
                f"hold only for known subjects. To score new ones, pass --group {name!r}."
            )
    rows = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    parts = np.split(
        np.nan_to_num(inputs[rows], nan=-1e30), np.cumsum([column.width for column in columns])[:-1], axis=1
    )
    for column, x in zip(columns, parts, strict=True) if len(rows) >= _FEWEST_SUBJECTS else ():
        guesses = cross_val_predict(
            DecisionTreeRegressor(max_depth=10, random_state=0), x, y[rows], cv=KFold(5)
        )
        if np.square(guesses.reshape(y[rows].shape) - y[rows]).mean(0).sum() < 0.04 * y[rows].var(0).sum():
            yield (
                f"Note: {column.name!r} alone gives the target away. If it is not known in advance, pass "
                f"--drop=[{column.name!r}]."
            )


def _names_subjects(cells: pd.Series, y: np.ndarray) -> bool:
    """By its name, or because its rows agree on the target though its values have no order."""
    count, numbers = cells.nunique(), as_numbers(cells)
    if not _FEWEST_SUBJECTS / 2 <= count <= len(cells) / 1.5 or (numbers.dropna() % 1).any():
        return False
    if _SUBJECT.fullmatch(words_of(str(cells.name))):
        return True
    means = pd.DataFrame(y).groupby(cells.to_numpy()).transform("mean").to_numpy()
    unexplained = np.square(y - means).sum() / (len(y) - count) / y.var(0).sum()
    in_order = pd.DataFrame(y).groupby(numbers.to_numpy()).mean().to_numpy()
    is_smooth = len(in_order) > 1 and np.square(np.diff(in_order, axis=0)).mean() < in_order.var(0).mean()
    return bool(count >= _FEWEST_SUBJECTS and unexplained < 0.6 and not is_smooth)
