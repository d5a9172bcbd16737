"""A CSV file as text cells, by the row numbers that a spreadsheet shows."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import UserError

_MOST_BYTES = 100_000_000
_SEPARATORS = "\t;,| :"  # a tie goes to the one that is rarer in names
_TOTAL = re.compile(r"(?i)(grand |sub-? ?)?(totals?|sum|average|mean):?")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]\s*\S|[\t\r]")
_SIGNED_NUMBER = re.compile(r"\s*[+-][\d.,]+([eE][+-]?\d+)?\s*")


def read_cells(path: Path) -> pd.DataFrame:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over the limit of {_MOST_BYTES // 10**6} MB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    rows = _rows(path, text, separator := _separator(path, text))
    if not rows:
        raise UserError(f"Cannot read {path} as a table: it is empty.")
    names = [unicodedata.normalize("NFC", name) for name in rows.pop(min(rows))]
    if not rows:
        raise UserError(f"{path} has no rows under its header.")
    named = max(position for position, name in enumerate(names, 1) if name)
    for number, row in rows.items():
        if len(row) < named or any(row[len(names) :]):
            raise UserError(
                f"Row {number} of {path} has {'fewer' if len(row) < named else 'more'} fields than the "
                f"header, with {separator!r} as the separator. Remove any title above the header, and put "
                "quotes around a cell that holds the separator."
            )
    padded = [(row + [""] * (len(names) - len(row)))[: len(names)] for row in rows.values()]
    cells = pd.DataFrame(padded, index=list(rows), columns=names, dtype=object)
    cells = cells.loc[:, (cells.columns != "") | (cells != "").any().to_numpy()]
    if (cells.columns == "").sum() > 1:
        raise UserError(
            f"The first line of {path} does not name every column. Remove any title above the header."
        )
    if cells.columns.has_duplicates:
        name = cells.columns[cells.columns.duplicated()][0]
        raise UserError(f"{path} has two columns named {name!r}. Rename one.")
    return cells


def _rows(path: Path, text: str, separator: str) -> dict[int, list[str]]:
    rows, number = {}, 0
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(reader, 1):
            if any(cells := [cell.strip() for cell in row]):
                rows[number] = cells
    except csv.Error as error:
        raise UserError(f"Cannot read row {number + 1} of {path}: {error}. Check its quotes.") from None
    return rows


def _separator(path: Path, text: str) -> str:
    """The one under which most of the first rows are as wide as the header."""

    def agreement(separator: str) -> int:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        header, *widths = [len(row) for row in islice(reader, 100) if row] or [0]
        return widths.count(header) if header > 1 else 0

    if agreement(best := max(_SEPARATORS, key=agreement)):
        return best
    return "\t" if path.suffix.lower() == ".tsv" else ","


def as_numbers(cells: pd.Series) -> pd.Series:
    """With NaN for what is no number."""
    plain = cells.str.normalize("NFKC").str.replace("[−–]", "-", regex=True)
    return pd.to_numeric(plain, errors="coerce").astype(float)


def summary_rows(cells: pd.DataFrame, categories: Collection[str] = ()) -> list[int]:
    """The last rows, where they hold totals and not examples. A word among `categories` marks none."""
    end = len(cells)
    while end > max(1, len(cells) - 3) and _is_summary(
        cells.iloc[end - 1], cells.iloc[: end - 1], categories
    ):
        end -= 1
    return list(cells.index[end:])


def _is_summary(row: pd.Series, above: pd.DataFrame, categories: Collection[str]) -> bool:
    position, label = next((position, cell) for position, cell in enumerate(row) if cell)
    if _TOTAL.fullmatch(label) and label not in {*categories, *above.iloc[:, position]}:
        return True
    # In any language, a total is the sum of what is above it.
    for position, total in enumerate(as_numbers(row)):
        if np.isfinite(total):
            values = as_numbers(above.iloc[:, position])
            if abs(total) > 5 * values.abs().max() and np.isclose(values.sum(), total, rtol=1e-3):
                return True
    return False


def as_csv(cells: pd.DataFrame, separator: str) -> str:
    """What a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell

    safe = cells.map(inert).rename(columns=inert)
    return safe.to_csv(sep=separator, index=False, float_format="%.9g", lineterminator="\n")
