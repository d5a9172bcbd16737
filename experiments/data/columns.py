"""How a table's columns become a network's inputs, in training and in prediction alike."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from ..errors import UserError
from .cells import folded
from .examples import listed, words_of
from .numbers import Notation, lines_of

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


def strays(cells: pd.Series, numbers: pd.Series) -> pd.Series:
    """The cells that are neither a number nor a gap."""
    others = cells[numbers.isna().to_numpy()]
    return others[~others.str.lower().isin(_NUMBER_GAPS)] if len(others) else others


def holds_numbers(cells: pd.Series, numbers: pd.Series) -> bool:
    """A few other cells are errors, unless there are few values in all, or they are codes such as tickets."""
    odd, count = strays(cells, numbers), int(numbers.count())
    if len(odd):
        may_be_text = odd.nunique() > MOST_NUMBERED_CLASSES or numbers.nunique() <= MOST_NUMBERED_CLASSES
        if count <= (0.95 if may_be_text else 0.5) * (count + len(odd)):
            return False
    padded = re.findall(r"\n0\d+(?=\n)", f"\n{lines_of(cells)}\n")  # as the zip code 02134 is
    if len(padded) > max(0.05 * count, 1):
        return False
    return not padded or len(padded[0]) <= 4 or cells[numbers.notna()].str.len().nunique() > 1


def spelling(cell: str) -> str:
    """What the spellings of one category share. Single letters may differ by case on purpose."""
    if folded(cell) in TEXT_GAPS:
        return ""
    return cell if len(cell) == 1 or re.search("[²³¹⁰-₉]", cell) else folded(cell)


def read_columns(
    cells: pd.DataFrame, numbers: pd.DataFrame, notations: Mapping[str, Notation], kept: Sequence[str]
) -> tuple[list[Column], list[str]]:
    """The columns to learn from, and lines that say how each was read."""
    columns: list[Column] = []
    readings: dict[str, list[str]] = {"Numbers": [], "Text": [], "Left out": []}
    for name in cells.columns:
        own, unit = cells[name], notations.get(name, Notation()).unit
        is_numeric = holds_numbers(own, numbers[name])
        column, remark = _number(own, numbers[name], unit, name in kept) if is_numeric else _text(own)
        if column is None or not name:
            readings["Left out"].append(f"{name!r} ({remark if name else 'it has no name'})")
            continue
        columns.append(column)
        readings["Numbers" if is_numeric else "Text"].append(repr(name) + (remark and f" ({remark})"))
    lines = [f"{kind}: {listed(entries, 200, str)}." for kind, entries in readings.items() if entries]
    if not columns:
        raise UserError(" ".join(["The table has no column to learn from, besides the target.", *lines]))
    return columns, lines


def _number(cells: pd.Series, numbers: pd.Series, unit: str, is_kept: bool) -> tuple[Column | None, str]:
    name, gaps = str(numbers.name), int(numbers.isna().sum())
    if gaps == len(numbers):
        return None, "it is empty"
    remarks, values = [f"in {unit!r}"] * bool(unit) + [f"{gaps:,} gaps"] * bool(gaps), numbers.dropna()
    if len(odd := strays(cells, numbers)):
        remarks.append(f"{len(odd):,} of them no number, such as {odd.iloc[0]!r} in row {odd.index[0]}")
    if not (is_kept or unit) and len(values) >= _FEWEST_ROWS and not (values.to_numpy() % 1).any():
        is_named = name.isascii() and _ID_NAME.fullmatch(words_of(name))
        is_dense = values.is_unique and values.max() - values.min() < 1.5 * len(values)
        if is_dense or (is_named and values.nunique() > 0.9 * len(values)):
            return None, "it numbers the rows; --keep-columns would use it"
        if values.is_unique and (values.is_monotonic_increasing or values.is_monotonic_decreasing):
            remarks.append("it follows the rows' order, so remove it if it only names them")
    return Column(name, marks_gaps=gaps > 0), ", ".join(remarks)


def _text(cells: pd.Series) -> tuple[Column | None, str]:
    """A category goes by its commonest spelling."""
    values = cells.value_counts().index
    if len(values) > 10 * _MOST_CATEGORIES:
        return None, f"text with {len(values):,} different values"
    names, respelt = {"": ""} if values.str.lower().isin(TEXT_GAPS).any() else {}, []
    for cell in values:
        if (name := names.setdefault(spelling(cell), cell)) not in (cell, ""):
            respelt.append(f"{cell!r} is read as {name!r}")
    if len(names) > min(_MOST_CATEGORIES, len(cells) / 2):
        return None, f"text with {len(names):,} different values"
    remarks = [f"{len(names)} values", *respelt]
    return Column(str(cells.name), [names[key] for key in sorted(names)]), listed(remarks, 4, str)


def encode(
    cells: pd.DataFrame, numbers: pd.DataFrame, columns: Sequence[Column]
) -> tuple[torch.Tensor, list[str]]:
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
            values = numbers[name].to_numpy()
            inputs += [values, *([np.isnan(values)] if marks_gaps else [])]
            is_new = np.isnan(values) & (not marks_gaps)
        else:
            codes = _codes(cells[name], numbers[name], categories)
            inputs += [np.where(codes < 0, np.nan, codes == code) for code in range(len(categories))]
            is_new = codes < 0
        if is_new.any():
            new = cells[name][is_new]
            notes.append(
                f"The column {name!r} has {listed(list(new.unique()), 5)} in {len(new):,} of its rows, from "
                f"row {new.index[0]} on. That was not seen in training, so it counts as the average."
            )
    return torch.tensor(np.stack(inputs, axis=1), dtype=torch.float64), notes


def _codes(cells: pd.Series, numbers: pd.Series, categories: list[str]) -> np.ndarray:
    """Each cell's category, or -1. A program may have turned the code 02134 into the number 2134."""
    positions = {spelling(category): position for position, category in enumerate(categories)}
    codes = cells.map({cell: positions.get(spelling(cell), -1) for cell in cells.unique()}).to_numpy()
    as_numbers = pd.to_numeric(pd.Series(categories), errors="coerce").dropna().drop_duplicates(keep=False)
    by_number = numbers.map(dict(zip(as_numbers, as_numbers.index, strict=True))).fillna(-1).to_numpy(int)
    return np.where(codes < 0, by_number, codes)


def is_a_gap(labels: pd.Series) -> pd.Series:
    """Among other short codes in capitals, NA is North America or Namibia."""
    is_gap = labels.str.lower().isin(TEXT_GAPS)
    others = labels[~is_gap]
    codes = others.str.fullmatch("[A-Z]{2,5}") & ~others.isin(["YES", "NO", "TRUE", "FALSE"])
    are_codes = 2 * codes.sum() > len(others)
    return is_gap & (labels != "NA") if are_codes else is_gap
