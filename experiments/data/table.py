"""A CSV file with a header line, as examples."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ..config import Settings
from ..errors import UserError
from .cells import read_cells, summary_rows
from .columns import MOST_NUMBERED_CLASSES, TEXT_GAPS, encode, numbers_in, read_columns, spelling
from .examples import Source, in_memory, listed
from .leaks import leaks
from .numbers import order_in_time, with_decimal_points

_FEWEST_GROUPS = 20


def table(path: Path, settings: Settings) -> Source:
    named = [name.strip() for name in (settings.target, settings.group or settings.time) if name]
    kept, dropped = settings.keep_columns or [], settings.drop or []
    cells = read_cells(path, [*named, *kept, *dropped])
    _check_names(path, list(cells.columns), settings.target, [*named, *kept, *dropped])
    target, cells = named[0], with_decimal_points(cells[(cells != "").any(axis=1)].drop(columns=dropped))
    count, totals = len(cells), summary_rows(cells)
    notes = [f"Left out row {row}, which sums up the others." for row in totals]
    cells, task = cells.drop(index=totals), settings.task
    labels = cells.pop(target)
    numbers = numbers_in(labels, may_mix=task == "classification")
    is_known = ~labels.str.lower().isin(TEXT_GAPS) if numbers is None else numbers.notna()
    if len(gaps := labels[~is_known]):
        notes.append(
            f"Left out {len(gaps):,} rows with no {target!r}, from row {gaps.index[0]} on. They have "
            f"{listed(list(gaps.unique()))}."
        )
    targets, classes = _targets((labels if numbers is None else numbers)[is_known], task)
    cells = cells[is_known]
    key = cells.pop(named[1]) if named[1:] else None
    columns, readings = read_columns(cells, kept)
    inputs = encode(cells, columns)[0]
    groups, how = _groups(inputs.numpy(), key, settings)
    warnings = leaks(cells, columns, inputs.numpy(), targets.numpy(), key is not None)
    kind = f"Classes: {listed(classes)}." if classes else "Regression: losses are in units of its variance."
    lines = [
        f"Kept {len(cells):,} of {count:,} rows.",
        *notes,
        *readings,
        f"Target: {target!r}. {kind}",
        *warnings,
    ]
    return Source(
        replace(
            in_memory(inputs, targets),
            names=list(cells.index),
            groups=groups,
            labels=targets.numpy() if classes else None,
            is_in_time=bool(settings.time),
        ),
        how_split=how,
        classes=len(classes) or None,
        note="\n".join(lines),
        fingerprint=hashlib.sha256(inputs.numpy().tobytes() + targets.numpy().tobytes()).hexdigest(),
        in_memory=True,
        is_table=True,
        is_raw=True,
        encoding={"target": target, "classes": classes, "columns": [c._asdict() for c in columns]},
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


def _groups(inputs: np.ndarray, key: pd.Series | None, settings: Settings) -> tuple[np.ndarray | None, str]:
    """For each row, a number that it shares with those that stay in its split. And that in words."""
    if key is not None and (gaps := key.str.lower().isin(TEXT_GAPS)).any():
        raise UserError(
            f"Row {gaps.idxmax()} has no {key.name!r}, so its split is not known. Fill it in, or remove the "
            "row."
        )
    if key is not None and settings.time:
        return order_in_time(key).to_numpy(int), f"by {key.name!r}, with the latest rows for test"
    if key is not None:
        return pd.factorize(key.map(spelling))[0], f"at random, with each {key.name!r} in one split"
    groups = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(inputs + 0.0), index=False))[0]
    if groups.max() + 1 < _FEWEST_GROUPS < len(groups) / 2:
        return None, f"at random, since there are only {groups.max() + 1} different inputs"
    repeats = len(groups) - groups.max() - 1
    return (
        groups,
        f"at random, with equal rows in one split ({repeats:,} are repeats)" if repeats else "at random",
    )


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
        column = column.map(
            {c: names.setdefault(spelling(c).rstrip("."), c) for c in column.value_counts().index}
        )
    if not 2 <= (distinct := column.nunique()) <= max(len(column) / 2, 2):
        raise UserError(
            f"The column {column.name!r} has {distinct:,} classes in {len(column):,} rows. Choose another."
        )
    classes = sorted(column.unique(), key=None if is_numeric else spelling)
    codes = pd.Index(classes).get_indexer(column)
    return torch.tensor(codes), [f"{name:.15g}" if is_numeric else name for name in classes]
