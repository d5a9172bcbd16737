"""A CSV file as text cells, by the row numbers that a spreadsheet shows."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import UserError
from ..text import read_text

_MOST_MEGABYTES = 100
_SEPARATORS, _RARE_SEPARATORS = "\t;,|", " :"
_MOST_TITLE_ROWS = 50
_TOTAL = re.compile(r"(?i)(grand |sub-? ?)?(totals?|sum|average|mean):?")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]\s*\S|[\t\r]")
_SIGNED_NUMBER = re.compile(r"\s*[+-][\d.,]+([eE][+-]?\d+)?\s*")
_stripped = np.frompyfunc(str.strip, 1, 1)


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_cells(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    """The header is the row that names the `wanted` columns. Those get their wanted spelling."""
    text = read_text(path, _MOST_MEGABYTES).replace("\r\n", "\n").replace("\r", "\n")
    separator, skipped = _header(lines := text.split("\n", _MOST_TITLE_ROWS), wanted)
    body = "\n".join(lines[skipped:])
    try:
        # pandas pads a short row in silence, so the fields are counted too.
        rows = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True)
        widths = np.array([len(row) for row in rows] or [0])
        cells = pd.read_csv(
            io.StringIO(body),
            sep=separator,
            names=range(max(widths.max(), 1)),
            dtype=object,
            index_col=False,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (csv.Error, ValueError) as error:
        reason = re.sub(r"row (\d+)", lambda found: f"row {int(found[1]) + skipped + 1}", str(error))
        raise UserError(f"Cannot read {path} as a table: {reason}. Check its quotes.") from None
    if not (stripped := _stripped(cells.to_numpy())).any():
        raise UserError(f"Cannot read {path} as a table: it is empty.")
    cells, is_filled = pd.DataFrame(stripped, cells.index + skipped + 1, dtype=object), stripped != ""
    if '"' in body:
        _check_quotes(path, cells, widths[0], separator)
    _check_rows(path, cells, is_filled, widths, separator)
    names = [unicodedata.normalize("NFC", name) for name in cells.iloc[0]]
    is_blank = (widths <= 1) & ~is_filled[:, 0]
    cells = cells[~is_blank].iloc[1:].set_axis(names, axis=1)
    cells = cells.loc[:, (cells.columns != "") | is_filled[1:].any(0)]
    if cells.empty:
        raise UserError(f"{path} has no rows under its header.")
    if (cells.columns == "").sum() > 1:
        raise UserError(f"The header of {path}, in row {skipped + 1}, does not name every column.")
    if cells.columns.has_duplicates:
        twice = cells.columns[cells.columns.duplicated()][0]
        raise UserError(f"{path} has two columns named {twice!r}. Rename one.")
    for name in set(wanted) - set(names):
        alike = [own for own in cells.columns if folded(own) == folded(name) and own not in wanted]
        if len(alike) == 1:
            cells = cells.rename(columns={alike[0]: name})
    cells.attrs["separator"] = separator
    return cells


def _header(lines: list[str], wanted: Sequence[str]) -> tuple[str, int]:
    """The separator, and the number of lines above the header."""
    names, declared = set(map(folded, wanted)), re.fullmatch(r'(?i)"?sep=(.)"?\s*', lines[0])

    def fit(candidate: tuple[str, int]) -> tuple[int, bool, int]:
        separator, number = candidate
        row = next(csv.reader([lines[number][:100_000]], delimiter=separator, skipinitialspace=True), [])
        found = len(names.intersection(map(folded, row)))
        is_usual = separator in _SEPARATORS and len(row) > 1
        return found, is_usual, len(list(filter(None, row))) if found else 0

    separators = declared[1] if declared else _SEPARATORS + _RARE_SEPARATORS
    numbers = range(bool(declared), max(min(len(lines), _MOST_TITLE_ROWS), 1))
    candidates = ((separator, number) for number in numbers for separator in separators)
    return max(candidates, key=fit, default=(",", 0))


def _check_quotes(path: Path, cells: pd.DataFrame, width: int, separator: str) -> None:
    for _, column in cells.items():
        long = column[column.str.contains("\n", regex=False)]
        for row, cell in long.items():
            if cell.count(separator) == cell.count("\n") * (width - 1):
                raise UserError(
                    f'A lone " in line {row} of {path} swallows the lines after it. Close it, or remove it.'
                )


def _check_rows(
    path: Path, cells: pd.DataFrame, is_filled: np.ndarray, widths: np.ndarray, separator: str
) -> None:
    is_short = is_filled.any(1) & (widths <= np.flatnonzero(is_filled[0]).max(initial=0))
    for position in np.flatnonzero(is_short | is_filled[:, widths[0] :].any(1)).tolist():
        raise UserError(
            f"Row {cells.index[position]} of {path} has {'fewer' if is_short[position] else 'more'} fields "
            f"than the header, with {separator!r} as the separator. Put quotes around a cell that holds the "
            "separator."
        )


def summary_rows(cells: pd.DataFrame, numbers: pd.DataFrame, categories: Collection[str] = ()) -> list[int]:
    """The last rows, where they hold totals and not examples. A word among `categories` marks none."""
    end, values = len(cells), numbers.to_numpy()
    while end > max(1, len(cells) - 3) and _is_summary(cells.iloc[:end], values[:end], categories):
        end -= 1
    return list(cells.index[end:])


def _is_summary(cells: pd.DataFrame, numbers: np.ndarray, categories: Collection[str]) -> bool:
    """Whether the last row is."""
    row, above = cells.iloc[-1], np.nan_to_num(numbers[:-1])
    position, label = next(((position, cell) for position, cell in enumerate(row) if cell), (0, ""))
    is_a_total = _TOTAL.fullmatch(label) and label not in {*categories, *cells.iloc[:-1, position]}
    # A full row with a name in a column of names is somebody called Sum.
    if is_a_total and (not all(row) or above[:, position].any()):
        return True
    # In any language, a total is the sum of what is above it.
    totals = numbers[-1]
    return bool(((abs(totals) > 5 * abs(above).max(0)) & np.isclose(above.sum(0), totals, rtol=1e-3)).any())


def as_csv(cells: pd.DataFrame, separator: str) -> str:
    """What a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell

    safe = cells.map(inert).rename(columns=inert)
    return safe.to_csv(sep=separator, index=False, float_format="%.9g", lineterminator="\n")
