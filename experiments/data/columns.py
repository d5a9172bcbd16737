"""How a table's columns become a network's inputs, in training and in prediction alike."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from ..errors import UserError
from .cells import folded
from .examples import listed, words_of
from .numbers import as_numbers

MOST_NUMBERED_CLASSES = 20
TEXT_GAPS = ["", "na", "n/a", "#n/a", "nan", "null", "?"]  # "None" and "-" can be categories
_NUMBER_GAPS = [*TEXT_GAPS, "none", "-", "–", "—"]
_MOST_CELLS = 200_000_000  # after text columns have become one input per value
_MOST_CATEGORIES = 100
_ID_NAME = re.compile(r"(.* )?(u?id|no|nr|number|key|serial)|id .*|index|idx|row(id|names)?|unnamed|")
_FEWEST_ROWS = 20  # fewer can be consecutive by chance


class Column(NamedTuple):
    """Text has an input for each category. A number has one, and another if it `marks_gaps`."""

    name: str
    categories: list[str] | None = None
    marks_gaps: bool = False

    @property
    def width(self) -> int:
        return 1 + self.marks_gaps if self.categories is None else len(self.categories)


def numbers_in(cells: pd.Series, may_be_text: bool = True, may_mix: bool = False) -> pd.Series | None:
    """With NaN for a gap, or None for a column of text."""
    filled = cells[~cells.str.lower().isin(_NUMBER_GAPS)]
    numbers = as_numbers(filled)
    odd = filled[~np.isfinite(numbers) | (numbers.abs() > 1e30)]
    if may_be_text and filled.str.fullmatch(r"0\d+").any():  # a code, such as the zip code 02134
        return None
    if odd.empty:
        return numbers.reindex(cells.index)
    looks_numeric = np.isfinite(numbers) | filled.str.fullmatch(r"[-−+$€£(]{0,2}\s?\d[\d.,\s']*[%€)]?")
    # One stray word among numbers is a typo, and many are codes, such as tickets.
    is_text = looks_numeric.mean() <= (
        0.95 if odd.nunique() > 2 or filled.nunique() <= MOST_NUMBERED_CLASSES else 0.5
    )
    if may_mix or (may_be_text and is_text):
        return None
    raise UserError(
        f"The column {cells.name!r} holds numbers, but row {odd.index[0]} has {odd.iloc[0]!r}. Write plain, "
        "finite numbers, and leave gaps empty."
    )


def spelling(cell: str) -> str:
    """What the spellings of one category share. Single letters may differ by case on purpose."""
    return (
        ""
        if folded(cell) in TEXT_GAPS
        else cell
        if len(cell) == 1 or re.search("[²³¹⁰-₉]", cell)
        else folded(cell)
    )


def read_columns(cells: pd.DataFrame, kept: Sequence[str]) -> tuple[list[Column], list[str]]:
    """The columns to learn from, and lines that say how each was read."""
    columns: list[Column] = []
    readings: dict[str, list[str]] = {"Numbers": [], "Text": [], "Left out": []}
    for name in cells.columns:
        numbers = numbers_in(cells[name])
        column, remark = _text(cells[name]) if numbers is None else _number(numbers, name in kept)
        if column is None or not name:
            readings["Left out"].append(f"{name!r} ({remark if name else 'it has no name'})")
            continue
        columns.append(column)
        readings["Text" if numbers is None else "Numbers"].append(repr(name) + (remark and f" ({remark})"))
    lines = [f"{kind}: {listed(entries, 200, str)}." for kind, entries in readings.items() if entries]
    if not columns:
        raise UserError(" ".join(["The table has no column to learn from, besides the target.", *lines]))
    return columns, lines


def _number(numbers: pd.Series, is_kept: bool) -> tuple[Column | None, str]:
    name, gaps = str(numbers.name), int(numbers.isna().sum())
    if gaps == len(numbers):
        return None, "it is empty"
    remark, values = f"{gaps:,} gaps" if gaps else "", numbers.dropna()
    if not is_kept and len(values) >= _FEWEST_ROWS and (values % 1 == 0).all():
        is_named = name.isascii() and _ID_NAME.fullmatch(words_of(name))
        is_dense = values.is_unique and values.max() - values.min() < 1.5 * len(values)
        if is_dense or (is_named and values.nunique() > 0.9 * len(values)):
            return None, "it numbers the rows; --keep-columns would use it"
        if values.is_unique and (values.is_monotonic_increasing or values.is_monotonic_decreasing):
            remark = "it follows the rows' order, so remove it if it only names them"
    return Column(name, marks_gaps=gaps > 0), remark


def _text(cells: pd.Series) -> tuple[Column | None, str]:
    """A category goes by its commonest spelling."""
    names, respelt = {"": ""} if cells.str.lower().isin(TEXT_GAPS).any() else {}, []
    for cell in cells.value_counts().index:
        if (name := names.setdefault(spelling(cell), cell)) not in (cell, ""):
            respelt.append(f"{cell!r} is read as {name!r}")
    if len(names) > min(_MOST_CATEGORIES, len(cells) / 2):
        return None, f"text with {len(names):,} different values"
    remarks = [f"{len(names)} values", *respelt]
    return Column(str(cells.name), [names[key] for key in sorted(names)]), listed(remarks, 4, str)


def encode(cells: pd.DataFrame, columns: Sequence[Column]) -> tuple[torch.Tensor, list[str]]:
    """The inputs, with NaN for what is unknown, and a note on each column that has something new."""
    if missing := [column.name for column in columns if column.name not in cells.columns]:
        raise UserError(
            f"The table lacks {listed(missing)}, which the model needs. Its columns are: "
            f"{listed(list(cells.columns), 100)}."
        )
    if len(cells) * sum(column.width for column in columns) > _MOST_CELLS:
        raise UserError(f"The table has more than the limit of {_MOST_CELLS:,} inputs in all.")
    inputs, notes = [], []
    for name, categories, marks_gaps in columns:
        if categories is None:
            numbers = numbers_in(cells[name], may_be_text=False)
            assert numbers is not None
            inputs += [numbers.to_numpy(), *([numbers.isna().to_numpy()] if marks_gaps else [])]
            new = cells[name][numbers.isna() & (not marks_gaps)]
        else:
            positions = {spelling(category): position for position, category in enumerate(categories)}
            codes = cells[name].map({c: positions.get(spelling(c), -1) for c in cells[name].unique()})
            inputs += [np.where(codes < 0, np.nan, codes == code) for code in range(len(categories))]
            new = cells[name][codes < 0]
        if len(new):
            notes.append(
                f"The column {name!r} has {listed(list(new.unique()), 5)} in {len(new):,} of its rows, from "
                f"row {new.index[0]} on. That was not seen in training, so it counts as the average."
            )
    return torch.tensor(np.stack(inputs, axis=1), dtype=torch.float64), notes
