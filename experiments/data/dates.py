"""Dates as people write them."""

import re
import warnings

import pandas as pd

from ..errors import UserError


def order_in_time(cells: pd.Series, numbers: pd.Series) -> pd.Series:
    """Equal times get equal ranks."""
    if numbers.notna().all():
        return numbers.rank(method="dense")
    # pandas guesses the order anew in each cell that has a year of two digits.
    written, short = cells, r"^(\d\d?[./-]\d\d?[./-])(?=%s\d(?!\d))"
    cells = cells.str.replace(short % "[0-6]", r"\g<1>20", regex=True).str.replace(
        short % "[7-9]", r"\g<1>19", regex=True
    )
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
            f"Row {row} of {cells.name!r} has {written.to_dict()[row]!r}, which is no date like the others. "
            "Write it as 2024-12-31."
        )
    if not ranks[0].equals(ranks[-1]):
        row = (readings[0] != readings[1]).idxmax()
        raise UserError(
            f"Row {row} of {cells.name!r} has {written.to_dict()[row]!r}, whose day may come first or "
            "second. Write dates as 2024-12-31."
        )
    return ranks[0]
