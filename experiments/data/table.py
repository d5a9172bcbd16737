"""A CSV file with a header line, as examples."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ..config import Settings
from ..errors import UserError
from .cells import folded, read_cells, summary_rows
from .columns import MOST_NUMBERED_CLASSES, encode, holds_numbers, is_a_gap, read_columns, spelling, strays
from .dates import order_in_time
from .examples import Source, in_memory, listed
from .leaks import notes_on
from .numbers import Notation, with_numbers

_FEWEST_GROUPS = 20


def table(path: Path, settings: Settings) -> Source:
    named = [name.strip() for name in (settings.target, settings.group or settings.time) if name]
    kept, dropped = settings.keep_columns or [], settings.drop or []
    cells = read_cells(path, [*named, *kept, *dropped])
    _check_names(path, list(cells.columns), settings.target, [*named, *kept, *dropped])
    target, cells = named[0], cells[(cells.to_numpy() != "").any(1)].drop(columns=dropped)
    cells, numbers, notations = with_numbers(cells, settings.gap or ())
    count, totals = len(cells), summary_rows(cells, numbers)
    notes = [f"Left out row {row}, which sums up the others." for row in totals]
    labels, values = cells[target].drop(index=totals), numbers[target].drop(index=totals)
    is_numeric = _has_numbers(labels, values, settings.task)
    is_known = values.notna() if is_numeric else ~is_a_gap(labels)
    if len(gaps := labels[~is_known]):
        notes.append(
            f"Left out {len(gaps):,} rows with no {target!r}, from row {gaps.index[0]} on. They have "
            f"{listed(list(gaps.unique()))}."
        )
    targets, classes = _targets((values if is_numeric else labels)[is_known], settings.task)
    cells, numbers = (each.loc[labels.index[is_known]] for each in (cells.drop(columns=target), numbers))
    key = cells.pop(named[1]) if named[1:] else None
    columns, readings = read_columns(cells, numbers, notations, kept)
    inputs = encode(cells, numbers, columns)[0]
    if key is None:
        groups, how = _copies(np.column_stack([inputs, targets]))
    else:
        groups, how = _groups(key, numbers[key.name], settings)
    warnings = notes_on(cells, numbers, columns, targets.numpy(), key is not None)
    kind = f"Classes: {listed(classes)}." if classes else "Regression: losses are in units of its variance."
    lines = [f"Kept {len(cells):,} of {count:,} rows.", *notes, *readings, f"Target: {target!r}. {kind}"]
    examples = replace(in_memory(inputs, targets), names=list(cells.index), groups=groups)
    numeric = [column.name for column in columns if column.categories is None]
    return Source(
        replace(examples, labels=targets.numpy() if classes else None, is_in_time=bool(settings.time)),
        how_split=how,
        classes=len(classes) or None,
        note="\n".join([*lines, *warnings]),
        fingerprint=hashlib.sha256(inputs.numpy().tobytes() + targets.numpy().tobytes()).hexdigest(),
        in_memory=True,
        is_table=True,
        is_raw=True,
        encoding={
            "target": target,
            "classes": classes,
            "columns": [column._asdict() for column in columns],
            "notations": {name: notations.get(name, Notation())._asdict() for name in numeric},
            "gaps": settings.gap or [],
        },
        file=path,
    )


def _check_names(path: Path, names: list[str], target: str | None, wanted: list[str]) -> None:
    known = f"Its columns are: {listed(names, 100)}."
    if not target:
        raise UserError(f"Name the column to predict with --target. {known}")
    for name in wanted:
        if name not in names:
            raise UserError(f"{path} has no column {name!r}. {known}")
        if wanted.count(name) > 1:
            raise UserError(
                f"{name!r} is named twice among target, group, time, drop and keep_columns. Name it once."
            )


def _has_numbers(labels: pd.Series, numbers: pd.Series, task: str | None) -> bool:
    """A stray word among a target's numbers may be a class, so it is not dropped in silence."""
    odd = strays(labels, numbers)
    if not holds_numbers(labels, numbers) or (len(odd) and task == "classification"):
        return False
    if len(odd):
        raise UserError(
            f"The target {labels.name!r} holds numbers, but row {odd.index[0]} has {odd.iloc[0]!r}. "
            f"Correct it, or pass --gap={odd.iloc[0]!r} to leave such rows out."
        )
    return True


def _groups(key: pd.Series, numbers: pd.Series, settings: Settings) -> tuple[np.ndarray | None, str]:
    """For each row, a number that it shares with those that stay in its split. And that in words."""
    if (gaps := is_a_gap(key)).any():
        problem = f"Row {gaps.idxmax()} has no {key.name!r}, so its split is not known."
        raise UserError(f"{problem} Fill it in, or remove the row.")
    if settings.time:
        return order_in_time(key, numbers).to_numpy(int), f"by {key.name!r}, with the latest rows for test"
    spellings = key.map({cell: spelling(cell) for cell in key.unique()})
    return pd.factorize(spellings)[0], f"at random, with each {key.name!r} in one split"


def _copies(rows: np.ndarray) -> tuple[np.ndarray | None, str]:
    """The same, for rows that are equal in their inputs and their target."""
    groups = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(rows + 0.0), index=False))[0]
    if groups.max() + 1 < _FEWEST_GROUPS < len(groups) / 2:
        return None, f"at random, since there are only {groups.max() + 1} different rows"
    repeats = len(groups) - groups.max() - 1
    how = f", with equal rows in one split ({repeats:,} are repeats)" if repeats else ""
    return groups, f"at random{how}"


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
    if not is_numeric:  # a class goes by its commonest spelling
        names: dict[str, str] = {}
        commonest_first = column.value_counts().index
        column = column.map({c: names.setdefault(spelling(c).rstrip("."), c) for c in commonest_first})
    if not 2 <= (distinct := column.nunique()) <= max(len(column) / 2, 2):
        raise UserError(
            f"The column {column.name!r} has {distinct:,} classes in {len(column):,} rows. Choose another."
        )
    classes = sorted(column.unique(), key=None if is_numeric else lambda name: spelling(name) or folded(name))
    codes = pd.Index(classes).get_indexer(column)
    return torch.tensor(codes), [f"{name:.15g}" if is_numeric else name for name in classes]
