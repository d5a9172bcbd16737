"""Dates as people write them."""

import re
import warnings
from functools import partial
from typing import Any

import pandas as pd

from ..errors import UserError


def order_in_time(cells: pd.Series, numbers: pd.Series) -> pd.Series:
    """Equal times get equal ranks."""
    if numbers.notna().all():
        return numbers.rank(method="dense")
    # pandas guesses the order anew in each cell that has a year of two digits.
    written, short = cells.to_dict(), r"^(\d\d?[./-]\d\d?[./-])(?=%s\d(?!\d))"
    for decades, century in (("[0-6]", "20"), ("[7-9]", "19")):
        cells = cells.str.replace(short % decades, rf"\g<1>{century}", regex=True)
    read: Any = partial(pd.to_datetime, cells, utc=True, errors="coerce")
    with warnings.catch_warnings(action="ignore"):
        if re.match(r"\d{4}\D", cells.iloc[0]):
            readings = [read(format="ISO8601"), read(format="mixed")]
        else:
            readings = [read(dayfirst=True), read(dayfirst="." in cells.iloc[0][:3])]
            if all(each.isna().any() for each in readings) and cells.str.contains("[A-Za-z]{3}").all():
                readings = [read(format="mixed")]
    ranks = [each.rank(method="dense") for each in readings if each.notna().all()]
    if not ranks:
        row = min(readings, key=lambda each: each.isna().sum()).isna().idxmax()
        doubt = "which is no date like the others"
    elif not ranks[0].equals(ranks[-1]):
        row, doubt = (readings[0] != readings[1]).idxmax(), "whose day may come first or second"
    else:
        return ranks[0]
    raise UserError(f"Row {row} of {cells.name!r} has {written[row]!r}, {doubt}. Write dates as 2024-12-31.")
