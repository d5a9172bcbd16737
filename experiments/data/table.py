"""A CSV file with a header line, as examples."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from ..errors import UserError
from .cells import read_cells, summary_rows
from .columns import MOST_NUMBERED_CLASSES, TEXT_GAPS, encode, numbers_in, read_columns, spelling
from .examples import Source, in_memory, listed


def table(path: Path, target: str | None, task: str | None, kept: Sequence[str]) -> Source:
    cells = read_cells(path)
    target, count = _checked_names(path, list(cells.columns), target, kept), len(cells)
    totals = summary_rows(cells)
    notes = [f"Left out row {row}, which sums up the others." for row in totals]
    cells = cells.drop(index=totals)
    labels = cells.pop(target)
    numbers = numbers_in(labels, may_mix=task == "classification")
    is_known = ~labels.str.lower().isin(TEXT_GAPS) if numbers is None else numbers.notna()
    if len(gaps := labels[~is_known]):
        notes.append(
            f"Left out {len(gaps):,} rows with no {target!r}, from row {gaps.index[0]} on. They have "
            f"{listed(list(gaps.unique()))}."
        )
    targets, classes = _targets((labels if numbers is None else numbers)[is_known], task)
    columns, readings = read_columns(cells := cells[is_known], kept)
    inputs = encode(cells, columns)[0]
    kind = f"Classes: {listed(classes)}." if classes else "Regression: losses are in units of its variance."
    lines = [f"Kept {len(cells):,} of {count:,} rows.", *notes, *readings, f"Target: {target!r}. {kind}"]
    return Source(
        replace(in_memory(inputs, targets), names=list(cells.index)),
        classes=len(classes) or None,
        note="\n".join(lines),
        fingerprint=hashlib.sha256(inputs.numpy().tobytes() + targets.numpy().tobytes()).hexdigest(),
        in_memory=True,
        is_table=True,
        is_raw=True,
        encoding={"target": target, "classes": classes, "columns": [c._asdict() for c in columns]},
    )


def _checked_names(path: Path, names: list[str], target: str | None, kept: Sequence[str]) -> str:
    known = f"Its columns are: {listed(names, 100)}."
    if target is None:
        raise UserError(f"Name the column to predict with --target. {known}")
    target = unicodedata.normalize("NFC", target.strip())
    for name in (target, *kept):
        if name not in names:
            raise UserError(f"{path} has no column {name!r}. {known}")
    return target


def _targets(column: pd.Series, task: str | None) -> tuple[torch.Tensor, list[str]]:
    is_numeric, distinct = column.dtype == float, column.nunique()
    if distinct < 2:
        raise UserError(f"The column {column.name!r} has fewer than two different values to predict.")
    if task == "regression" and not is_numeric:
        raise UserError(
            f"The column {column.name!r} holds text, such as {column.iloc[0]!r}, so it is no regression."
        )
    counts_classes = is_numeric and distinct <= MOST_NUMBERED_CLASSES and (column % 1 == 0).all()
    if task == "regression" or (task is None and is_numeric and not counts_classes):
        return torch.tensor(column.to_numpy()), []
    if distinct > max(len(column) / 2, 2):
        raise UserError(
            f"The column {column.name!r} has {distinct:,} classes in {len(column):,} rows. Choose another."
        )
    codes, classes = pd.factorize(column, sort=True)
    spellings: dict[str, str] = {}
    for name in () if is_numeric else classes:
        if (other := spellings.setdefault(spelling(name).rstrip("."), name)) != name:
            raise UserError(f"The column {column.name!r} has both {other!a} and {name!a}. Spell them alike.")
    return torch.tensor(codes), [f"{name:.15g}" if is_numeric else name for name in classes]
