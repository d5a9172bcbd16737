"""Notes on columns that would make a score too good to hold on new data, or a wrong value look real."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from .columns import Column
from .examples import listed, words_of

# It only words a note.
_SUBJECT = re.compile(
    r"(.* )?(u?id|patient|subject|participant|person|customer|user|client|animal|speaker)"
    r"( (no|nr|number|code|name))?"
)
_MOST_ROWS, _FEWEST = 2000, 20


def gap_codes(numbers: pd.DataFrame) -> dict[float, list[str]]:
    """Each value, such as -200, that is common and the only negative one in columns of many values."""
    lowest, count, codes = numbers.min(), (numbers < 0).sum(), dict[float, list[str]]()
    is_alone = (count >= np.maximum(0.02 * len(numbers), 3)) & (numbers.eq(lowest).sum() == count)
    for name in numbers.columns[is_alone]:
        if numbers[name].nunique() > _FEWEST:
            codes.setdefault(lowest[name], []).append(name)
    return codes


def notes_on(
    cells: pd.DataFrame,
    numbers: pd.DataFrame,
    columns: Sequence[Column],
    targets: np.ndarray,
    is_grouped: bool,
) -> Iterator[str]:
    """`numbers` has the target's column too."""
    codes = gap_codes(numbers)
    for code, names in codes.items():
        yield (
            f"Note: {code:g} is the only negative value of {listed(names, 5)}. If it stands for a gap, pass "
            f"--gap={code:g}."
        )
    y = targets[:, None] if targets.dtype.kind == "f" else pd.get_dummies(targets).to_numpy(float)[:, :50]
    is_real = ~np.isin(targets, list(codes))  # shared gaps would look like a leak
    cells, numbers, y = cells[is_real], numbers[is_real], y[is_real]
    for name in () if is_grouped else cells.columns:
        if _names_subjects(cells[name], numbers[name], y):
            yield (
                f"Note: {name!r} looks like a subject's id, with several rows for each. Then the scores "
                f"hold only for known subjects. To score new ones, pass --group {name!r}."
            )
    rows = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    for name, categories, _ in columns if len(rows) >= _FEWEST else ():
        values = numbers[name].to_numpy() if categories is None else pd.factorize(cells[name])[0]
        # Sorted by a column that gives the target away, each row has the target of the one before it.
        steps = np.diff(y[rows[values[rows].argsort(kind="stable")]], axis=0)
        if np.square(steps).mean(0).sum() < 0.05 * y[rows].var(0).sum():
            yield (
                f"Note: {name!r} alone gives the target away. If it is not known in advance, pass "
                f"--drop=[{name!r}]."
            )


def _names_subjects(cells: pd.Series, numbers: pd.Series, y: np.ndarray) -> bool:
    """By its name, or because its rows agree on the target though its values have no order."""
    if np.nan_to_num(numbers.to_numpy() % 1).any():
        return False
    is_number = numbers.count() > len(numbers) / 2
    groups = pd.factorize(numbers if is_number else cells, sort=is_number, use_na_sentinel=False)[0]
    sizes = np.bincount(groups)
    if not _FEWEST / 2 <= len(sizes) <= len(cells) / 1.5:
        return False
    if _SUBJECT.fullmatch(words_of(str(cells.name))):
        return True
    means = np.stack([np.bincount(groups, column) / sizes for column in y.T], axis=1)
    unexplained = np.square(y - means[groups]).sum() / (len(y) - len(sizes)) / y.var(0).sum()
    is_smooth = is_number and np.square(np.diff(means, axis=0)).mean() < means.var(0).mean()
    return bool(len(sizes) >= _FEWEST and unexplained < 0.6 and not is_smooth)
