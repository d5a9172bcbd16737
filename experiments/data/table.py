"""A CSV file with a header line."""

import csv
import hashlib
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ..errors import UserError
from .examples import Batch, Source, in_memory, listed

_MOST_BYTES = 100_000_000
_MOST_CELLS = 200_000_000  # after text columns have become one input per value
_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20
_GAPS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"]


def table(path: Path, target: str | None, task: str | None) -> Source:
    frame = _read(path)
    if target is None or target.strip() not in frame.columns:
        problem = (
            "Name the column to predict with --target"
            if target is None
            else f"{path} has no column {target!r}"
        )
        raise UserError(f"{problem}. Its columns are: {listed(list(frame.columns), 100)}.")
    labels = frame.pop(target.strip())
    numbers = _numbers(labels, may_mix=task == "classification")
    is_known = labels != "" if numbers is None else numbers.notna()
    notes = [] if is_known.all() else [f"Left out {(~is_known).sum():,} rows with no {target!r}."]
    targets, classes = _targets((labels if numbers is None else numbers)[is_known], task)
    inputs, left_out = _inputs(frame[is_known])
    notes += [f"Left out the columns {listed(left_out)}, which name rows or are empty."] if left_out else []
    notes.append(
        f"Classes: {listed(classes)}."
        if classes
        else f"Regression: losses are in units of {target!r}'s variance."
    )
    return Source(
        in_memory(inputs, targets),
        classes=len(classes) or None,
        note=" ".join(notes),
        fingerprint=hashlib.sha256(inputs.numpy().tobytes() + targets.numpy().tobytes()).hexdigest(),
        in_memory=True,
        scaling=_standardising,
    )


def _read(path: Path) -> pd.DataFrame:
    """Every cell as text, by line number."""
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over the limit of {_MOST_BYTES // 10**6} MB. Use a LightningDataModule.")
    try:
        cells = pd.read_csv(
            path,
            sep=None,
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
            encoding="utf-8-sig",
        )
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (ValueError, csv.Error) as error:
        raise UserError(f"Cannot read {path} as a table with a header on its first line: {error}.") from None
    cells = cells.apply(lambda column: column.str.strip())
    cells.index += 1
    cells = cells[(cells.fillna("") != "").any(axis=1)]
    if len(cells) < 2:
        raise UserError(f"{path} has no rows under its header.")
    cells = cells.loc[:, (cells.fillna("") != "").any()]
    if cells.isna().any(axis=None):
        raise UserError(
            f"Row {cells.isna().any(axis=1).idxmax()} of {path} has fewer fields than the header."
        )
    names = cells.iloc[0]
    if (names == "").sum() > 1:
        raise UserError(
            f"The first line of {path} does not name every column. Remove any title above the header."
        )
    if names.duplicated().any():
        raise UserError(f"{path} has two columns named {names[names.duplicated()].iloc[0]!r}. Rename one.")
    return cells.iloc[1:].set_axis(list(names), axis=1)


def _numbers(column: pd.Series, may_mix: bool = False) -> pd.Series | None:
    """With NaN for a gap, or None for a column of text."""
    filled = column[~column.str.lower().isin(_GAPS)]
    numbers = pd.to_numeric(filled, errors="coerce").astype(float)
    odd = filled[~np.isfinite(numbers) | (numbers.abs() > 1e30)]
    if odd.empty:
        return numbers.reindex(column.index)
    looks_numeric = np.isfinite(numbers) | filled.str.fullmatch(r"[-+$€£]?\s?\d[\d.,\s']*[%€]?")
    is_a_few_codes = filled.nunique() <= _MOST_NUMBERED_CLASSES and len(odd) >= 0.05 * len(filled)
    if may_mix or looks_numeric.mean() <= 0.5 or (is_a_few_codes and not looks_numeric.all()):
        return None
    raise UserError(
        f"The column {column.name!r} holds numbers, but row {odd.index[0]} has {odd.iloc[0]!r}. Write plain, "
        "finite numbers with a decimal point, and leave gaps empty."
    )


def _targets(column: pd.Series, task: str | None) -> tuple[torch.Tensor, list[str]]:
    is_numeric, distinct = column.dtype == float, column.nunique()
    if distinct < 2:
        raise UserError(f"The column {column.name!r} has fewer than two different values to predict.")
    if task == "regression" and not is_numeric:
        raise UserError(
            f"The column {column.name!r} holds text, such as {column.iloc[0]!r}, so it is no regression."
        )
    counts_classes = is_numeric and distinct <= _MOST_NUMBERED_CLASSES and (column % 1 == 0).all()
    if task == "regression" or (task is None and is_numeric and not counts_classes):
        return torch.tensor(column.to_numpy()), []
    if distinct > max(len(column) / 2, 2):
        raise UserError(
            f"The column {column.name!r} has {distinct:,} classes in {len(column):,} rows. Choose another."
        )
    codes, classes = pd.factorize(column, sort=True)
    spellings: dict[str, str] = {}
    for name in () if is_numeric else classes:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        # Single letters may differ by case on purpose.
        if len(folded) > 1 and (other := spellings.setdefault(folded, name)) != name:
            raise UserError(f"The column {column.name!r} has both {other!a} and {name!a}. Spell them alike.")
    return torch.tensor(codes), [f"{name:g}" if is_numeric else name for name in classes]


def _inputs(frame: pd.DataFrame) -> tuple[torch.Tensor, list[str]]:
    """A number stays one input, with another that marks its gaps. Text gets an input for each value."""
    columns, left_out = [], []
    for name in frame.columns:
        numbers = _numbers(frame[name])
        names_rows = numbers is None and frame[name].nunique() > min(_MOST_CATEGORIES, len(frame) / 2)
        if name == "" or names_rows or (numbers is not None and numbers.isna().all()):
            left_out.append(name)
        elif numbers is None:
            columns += list(pd.get_dummies(frame[name]).to_numpy().T)
        else:
            columns += [numbers.to_numpy(), *([numbers.isna().to_numpy()] if numbers.hasnans else [])]
        if len(columns) * len(frame) > _MOST_CELLS:
            raise UserError(f"The table has more than the limit of {_MOST_CELLS:,} inputs in all.")
    if not columns:
        raise UserError("The table has no column to learn from, besides the target.")
    return torch.tensor(np.stack(columns, axis=1), dtype=torch.float64), left_out


def _standardising(training: Batch) -> Callable[[Batch], Batch]:
    """To the training rows' mean and spread. A gap becomes the mean."""

    def fitted(values: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        if not values.is_floating_point():
            return lambda labels: labels
        mean = values.nanmean(0)
        spread = (values - mean).square().nanmean(0).sqrt()
        spread = spread.where(spread > 1e-12 * mean.abs(), torch.inf)  # a constant teaches nothing
        return lambda batch: ((batch - mean) / spread).nan_to_num(0.0).float()

    inputs, targets = map(fitted, training)
    return lambda batch: (inputs(batch[0]), targets(batch[1]))
