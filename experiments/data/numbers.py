"""Numbers and dates as people write them."""

import re
import warnings

import pandas as pd

from ..errors import UserError

# Not all of NFKC, which would read 10³ as 103.
_ASCII = str.maketrans("０１２３４５６７８９．＋－−–", "0123456789.+---")
_AMBIGUOUS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"


def _written_with(decimal: str) -> str:
    thousands = f"[{'.' if decimal == ',' else ','} '’\u00a0\u202f]"
    return rf"[-+]?([1-9]\d{{0,2}}({thousands}\d{{3}})+|\d*)([{decimal}]\d+)?([eE][-+]?\d+)?"


def _in_ascii(cells: pd.Series) -> pd.Series:
    """Accounts write a negative number as 12- or (12)."""
    return cells.str.translate(_ASCII).str.replace(r"^(?:([\d.,]+)-|\(([\d.,]+)\))$", r"-\1\2", regex=True)


def as_numbers(cells: pd.Series) -> pd.Series:
    """With NaN for what is no number."""
    return pd.to_numeric(_in_ascii(cells), errors="coerce").astype(float)


def with_decimal_points(cells: pd.DataFrame) -> pd.DataFrame:
    """A column's other cells, or else the other columns, tell what 11.500 means."""
    distinct = {name: pd.Series(cells[name].unique(), dtype=object) for name in cells.columns}
    fits, told = {}, {}
    for name, values in distinct.items():
        plain = _in_ascii(values)
        fits[name] = {
            mark: plain.str.fullmatch(_written_with(mark)) & plain.str.contains(r"\d") for mark in ".,"
        }
        is_numeric = (fits[name]["."] | fits[name][","]).mean() >= 0.5 or len(values) <= 2
        told[name] = {a for a, b in (".,", ",.") if is_numeric and (fits[name][a] & ~fits[name][b]).any()}
    separator, marks = cells.attrs["separator"], set().union(*told.values())
    cells = cells.copy()
    for name, values in distinct.items():
        own = told[name] or marks or ({"."} if separator == "," else set())
        doubtful = values[values.str.fullmatch(_AMBIGUOUS)]
        if len(own) != 1 and len(doubtful) and (own or separator == ";" or "," in "".join(doubtful)):
            row = cells.index[cells[name] == doubtful.iloc[0]][0]
            raise UserError(
                f"Row {row} of the column {name!r} has {doubtful.iloc[0]!r}, and nothing in the file tells "
                "whether that mark is for decimals or for thousands. Save the numbers without a thousands "
                "mark, or with 1, 2 or 4 decimals."
            )
        mark = "," if own == {","} else "."
        numbers = values[fits[name][mark] & values.str.contains(r"[^\d.]" if mark == "." else r"\D")]
        if len(numbers) and fits[name][mark].mean() >= 0.5:
            plain = _in_ascii(numbers).str.replace(rf"[^\d{mark}eE+-]", "", regex=True).str.replace(",", ".")
            cells[name] = cells[name].map(dict(zip(numbers, plain, strict=True))).fillna(cells[name])
    return cells


def order_in_time(cells: pd.Series) -> pd.Series:
    """Equal times get equal ranks."""
    if (numbers := as_numbers(cells)).notna().all():
        return numbers.rank(method="dense")
    is_iso = bool(re.match(r"\d{4}\D", cells.iloc[0]))
    ways = (
        [{"format": "ISO8601"}, {"format": "mixed"}]
        if is_iso
        else [{"dayfirst": True}, {"dayfirst": "." in cells.iloc[0][:3]}]
    )
    with warnings.catch_warnings(action="ignore"):
        readings = [pd.to_datetime(cells, utc=True, errors="coerce", **way) for way in ways]  # type: ignore[call-overload]
        if (
            not (is_iso or any(each.notna().all() for each in readings))
            and cells.str.contains("[A-Za-z]{3}").all()
        ):
            readings = [pd.to_datetime(cells, utc=True, errors="coerce", format="mixed")]
    ranks = [each.rank(method="dense") for each in readings if each.notna().all()]
    if not ranks:
        row = min(readings, key=lambda each: each.isna().sum()).isna().idxmax()
        raise UserError(
            f"Row {row} of {cells.name!r} has {cells.to_dict()[row]!r}, which is no date like the others. "
            "Write it as 2024-12-31."
        )
    if not ranks[0].equals(ranks[-1]):
        row = (readings[0] != readings[1]).idxmax()
        raise UserError(
            f"Row {row} of {cells.name!r} has {cells.to_dict()[row]!r}, whose day may come first or second. "
            "Write dates as 2024-12-31."
        )
    return ranks[0]
