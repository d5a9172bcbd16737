"""Numbers as people write them. A column is read as one text, with a line for each cell."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import UserError

# Not all of NFKC, which would read 10³ as 103.
_ASCII = str.maketrans("０１２３４５６７８９．＋－−–’\u00a0\u202f", "0123456789.+---'  ")
_OTHER = {".": ",", ",": "."}
_AMBIGUOUS = re.compile(r"(?m)^[-+]?[1-9]\d{0,2}[.,]\d{3}$")
# A currency in front, or a unit behind. Other letters in front make a code, such as P017.
_UNIT = re.compile(
    r"(?m)^[-+(]?(?:([A-Z]{0,2}[$€£¥₹₩₽₺]|(?:USD|EUR|GBP|CHF|INR|Rs\.?)(?= )) ?-?\d[\d.,' ]*\)?"
    r"|\d[\d.,' ]*?((?:[^\W\d_]|[%°$€£¥₹₩₽₺])[^\d\n]*[23]?))$"
)
_SAMPLE, _LARGEST = 500, 1e30


class Notation(NamedTuple):
    """How a column's numbers are written. docs/formats.md lists these fields."""

    decimal: str = "."
    unit: str = ""


def with_numbers(
    cells: pd.DataFrame, gaps: Sequence[str] = (), trained: Mapping[str, Notation] | None = None
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, Notation]]:
    """The cells with `gaps` emptied, each as a number or NaN, and how the columns of numbers are written.

    A column's cells, or else the other columns, tell what 11.500 means. With `trained`, they are
    written as they were in training, unless the file shows otherwise.
    """
    known, cells = trained or {}, cells.mask(cells.isin(gaps), "") if gaps else cells
    units = {name: known[name].unit if name in known else _shared_unit(cells[name]) for name in cells.columns}
    texts = {name: _bare(lines_of(cells[name]), units[name]) for name in cells.columns}
    numbers = {name: _parsed(text, ".") for name, text in texts.items()}
    numeric = [name for name in texts if _is_mostly_read(numbers[name], cells[name])]
    told = {name: _marks_told(texts[name]) for name in numeric}
    marks: set[str] = set().union(*told.values())
    is_as_trained = all(told[name] <= {known[name].decimal} for name in told.keys() & known.keys())
    notations = {}
    for name in numeric:
        usual = {known[name].decimal} if name in known and is_as_trained else marks
        own = told[name] or usual or ({"."} if cells.attrs["separator"] == "," else set())
        if len(own) != 1:
            _refuse_a_doubt(cells[name], texts[name], bool(own) or cells.attrs["separator"] == ";")
        notations[name] = Notation("," if own == {","} else ".", units[name])
        numbers[name] = _parsed(texts[name], ",") if own == {","} else numbers[name]
    frame = pd.DataFrame(numbers, cells.index)
    if gaps:  # -200 is also written -200.0
        is_gap = np.isin(frame, _parsed("\n".join(gaps), "."))
        cells, frame = cells.mask(is_gap, ""), frame.mask(is_gap)
    return cells, frame.where(frame.abs() <= _LARGEST), notations


def lines_of(cells: pd.Series) -> str:
    text = "\n".join(cells.tolist())
    return text if text.count("\n") < len(cells) else "\n".join(cells.str.replace("\n", " ").tolist())


def _shared_unit(cells: pd.Series) -> str:
    sample = cells.iloc[:: len(cells) // _SAMPLE + 1].tolist()
    text = "\n".join(sample).translate(_ASCII)
    units = Counter(map("".join, _UNIT.findall(text)) if re.search(r"[^\d.,\n-]", text) else ())
    unit, count = max(units.items(), key=lambda pair: pair[1], default=("", 0))
    return unit if 2 * count > len(re.findall(r"(?m)^.*\d", text)) else ""


def _bare(text: str, unit: str) -> str:
    """Without the unit. Accounts write a negative number as 12- or (12)."""
    text = text if text.isascii() else text.translate(_ASCII)
    if unit:
        text = re.sub(rf"(?mi)(?:^|(?<=^[-+(])){re.escape(unit)} ?| ?{re.escape(unit)}$", "", text)
    if "(" in text or "-\n" in text or text.endswith("-"):
        text = re.sub(r"(?m)^(?:([\d.,]+)-|\(([\d.,]+)\))$", r"-\1\2", text)
    return text


def _parsed(text: str, decimal: str) -> np.ndarray:
    """A cell that has only the other reading gets that one."""
    numbers = _with_mark(text, decimal)
    if _OTHER[decimal] in text and np.isnan(numbers).any():
        return np.where(np.isnan(numbers), _with_mark(text, _OTHER[decimal]), numbers)
    return numbers


def _with_mark(text: str, decimal: str) -> np.ndarray:
    if any(mark in text for mark in f"{_OTHER[decimal]} '"):
        thousands = rf"(?m)[{_OTHER[decimal]} '](?<=\d.)(?<!\d{{4}}.)(?<!^0.)(?<!^[-+]0.)(?=\d{{3}}(?!\d))"
        text = re.sub(thousands, "", text)
    lines = (text if decimal == "." else text.replace(".", "?").replace(",", ".")).split("\n")
    return np.asarray(pd.to_numeric(np.array(lines, dtype=object), errors="coerce"), dtype=float)


def _is_mostly_read(numbers: np.ndarray, cells: pd.Series) -> bool:
    """By its different values, so that gaps do not count."""
    is_read = ~np.isnan(numbers)
    if is_read.mean() >= 0.5:
        return True
    return bool(is_read.any()) and cells[~is_read].nunique() <= cells[is_read].nunique()


def _marks_told(text: str) -> set[str]:
    """The decimal marks with which alone some cell is a number."""

    def written_with(mark: str) -> str:
        return rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{_OTHER[mark]} ']\d{{3}})+|\d*)(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?$"

    return {
        mark
        for mark, other in _OTHER.items()
        if (mark in text or re.search(rf"[{other}]\d{{3}}[{other}]", text))
        and re.search(rf"(?m)^(?={written_with(mark)})(?!{written_with(other)})", text)
    }


def _refuse_a_doubt(cells: pd.Series, text: str, may_be_either: bool) -> None:
    """Between tabs or bars, a point is taken as the decimal mark."""
    if (doubt := _AMBIGUOUS.search(text)) and (may_be_either or "," in doubt[0]):
        position = text.count("\n", 0, doubt.start())
        raise UserError(
            f"Row {cells.index[position]} of the column {cells.name!r} has {cells.iloc[position]!r}, and "
            "nothing in the file tells whether that mark is for decimals or for thousands. Save the numbers "
            "without a thousands mark, or with 1, 2 or 4 decimals."
        )
