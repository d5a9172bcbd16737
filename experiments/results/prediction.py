"""`torchreg predict`: a comparison's winner, applied to a new table or folder of images."""

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..data.cells import as_csv, folded, read_cells, summary_rows
from ..data.columns import Column, encode, strays
from ..data.folder import all_files, is_image, read_image
from ..data.numbers import Notation, with_numbers
from ..data.scaling import Scale
from ..data.splits import offered
from ..errors import UserError
from ..training.models import is_built_in, make_model, own_factory
from . import winner
from .store import written_whole
from .verdict import Record

_BATCH = 256
_FAR = 10  # standard deviations


def predict(folder: Path, source: Path, out: Path | None, model_path: str | None) -> None:
    """Without `out` it prints the table. Notes go to standard error."""
    stored = winner.read_description(folder)
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if out is not None:
        _check_destination(out, source, folder, stored)
    _check_kind(stored, not source.is_dir(), str(source))
    try:
        model = winner.with_weights(fresh_model(stored, model_path), folder)
        rows, notes = (_for_images if source.is_dir() else _for_table)(model, stored, source)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / winner.DESCRIPTION} does not describe this model: {error!r}") from None
    text = as_csv(rows, "\t" if out is not None and out.suffix.lower() == ".tsv" else ",")
    if out is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())  # UTF-8, whatever the terminal's encoding is
        sys.stdout.flush()
    else:
        with written_whole(out) as draft:
            draft.write_text(text, encoding="utf-8")
        notes.append(f"Wrote {len(rows):,} rows to {out}.")
    print(*notes, sep="\n", end="\n" if notes else "", file=sys.stderr)


def _check_kind(stored: Record, is_table: bool, source: str) -> None:
    if "target" not in stored:
        raise UserError(
            f"This model was trained on {stored.get('data')}, and predict needs one from a CSV file or a "
            "folder of images. In Python, compare(...).model is the trained network."
        )
    if is_table != ("columns" in stored):
        kind = "a CSV file" if "columns" in stored else "a folder of images"
        raise UserError(f"This model reads {kind}, and {source} is none.")


def _check_destination(out: Path, source: Path, folder: Path, stored: Record) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file name.")
    if not out.exists():
        return
    read = [source, Path(str(stored.get("data"))).expanduser()]
    read += [folder / name for name in (winner.WEIGHTS, winner.DESCRIPTION, "results.json")]
    digest = hashlib.sha256(out.read_bytes()).hexdigest() if out.is_file() else ""
    is_read = any(path.exists() and out.samefile(path) for path in read)
    if is_read or is_image(out) or digest == stored.get("data_digest"):
        raise UserError(
            f"{out} is an input or the training data, which predict never overwrites. Choose another --out."
        )


def fresh_model(stored: Record, model_path: Any) -> nn.Module:
    """A folder never chooses which code is imported."""
    if model_path is None and not is_built_in(stored["model"]):
        raise UserError(
            f"These are weights of {stored['model']!r}, which is your own code. Name it with --model and its "
            "import path."
        )
    name = model_path if isinstance(model_path, str) else stored["model"]
    factory = own_factory(name, None if isinstance(model_path, str) else model_path)
    shapes = offered(tuple(stored["input_shape"]), stored["outputs"]) if "outputs" in stored else {}
    return make_model(name, factory, stored["model_args"], shapes)


def _for_table(model: nn.Module, stored: Record, path: Path) -> tuple[pd.DataFrame, list[str]]:
    columns = [Column(**column) for column in stored["columns"]]
    cells = read_cells(path, [column.name for column in columns])
    plain, numbers = _read_as_trained(cells, stored)
    totals = summary_rows(plain, numbers, [each for column in columns for each in column.categories or ()])
    answers, notes = _for_rows(model, stored, plain.drop(index=totals), numbers.drop(index=totals))
    notes += [f"Row {row} sums up the others, so it gets no prediction." for row in totals]
    for name in answers.columns.intersection(list(cells.columns)):
        other = f"{name}_predicted"
        while other in cells.columns:
            other += "_"
        answers = answers.rename(columns={name: other})
        notes.append(f"The table has its own {name!r}, so the predictions are in {other!r}.")
    return cells.join(answers), notes


def for_frame(model: nn.Module, stored: Record, frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Text is read as a file's would be, and a number stays that number."""
    _check_kind(stored, True, "a DataFrame")
    if not isinstance(frame, pd.DataFrame) or frame.empty or frame.columns.has_duplicates:
        raise UserError("predict needs a DataFrame with at least one row, and no two columns of one name.")
    names = {folded(column["name"]): column["name"] for column in stored["columns"]}
    given = frame.reset_index(drop=True).rename(columns=str)
    respelt = {own: names.get(folded(own), own) for own in given.columns}
    given = given.rename(columns={own: name for own, name in respelt.items() if name not in given})
    given = given.loc[:, given.columns.isin(names.values())].astype(object)
    is_number = given.map(type).isin([int, float, np.int64, np.float64, np.float32])
    cells = given.where(given.notna(), "").map(str).map(str.strip).astype(object)
    (text := cells.mask(is_number, "")).attrs["separator"] = ","
    plain, numbers = _read_as_trained(text, stored)
    own = given.where(is_number).astype(float)
    gaps = pd.to_numeric(pd.Series(stored.get("gaps", []), dtype=object), errors="coerce")
    is_real = np.isfinite(own) & ~own.isin(gaps.tolist())
    answers, notes = _for_rows(model, stored, plain.mask(is_real, cells), numbers.mask(is_real, own))
    return answers.set_axis(frame.index), notes


def _read_as_trained(cells: pd.DataFrame, stored: Record) -> tuple[pd.DataFrame, pd.DataFrame]:
    notations = {name: Notation(**own) for name, own in stored.get("notations", {}).items()}
    return with_numbers(cells, stored.get("gaps", ()), notations)[:2]


def _for_rows(
    model: nn.Module, stored: Record, cells: pd.DataFrame, numbers: pd.DataFrame
) -> tuple[pd.DataFrame, list[str]]:
    columns = [Column(**column) for column in stored["columns"]]
    inputs, notes = encode(cells, numbers, columns)
    for name, categories, marks_gaps in columns:
        if categories is None and len(odd := strays(cells[name], numbers[name])):
            found = f"The column {name!r} holds numbers, but row {odd.index[0]} has {odd.iloc[0]!r}"
            if not (marks_gaps or numbers[name].count()):
                raise UserError(f"{found}. Write them as in training, and leave gaps empty.")
            notes += [f"{found}. In all, {len(odd):,} such cells count as gaps."] * marks_gaps
    scaled = _scale(stored, "inputs").apply(inputs)
    for column, values in zip(columns, scaled.split([column.width for column in columns], 1), strict=True):
        if column.categories is None and len(rows := cells.index[(values[:, 0].abs() > _FAR).numpy()]):
            notes.append(
                f"The column {column.name!r} is far outside the training data in {len(rows):,} of its rows, "
                f"such as {cells[column.name][rows[0]]!r} in row {rows[0]}. Do not trust those predictions."
            )
    return _answers(model, stored, scaled.split(_BATCH)).set_axis(cells.index), notes


def _for_images(model: nn.Module, stored: Record, root: Path) -> tuple[pd.DataFrame, list[str]]:
    files = all_files(root)
    if not (images := list(filter(is_image, files))):
        raise UserError(f"{root} has no images.")
    batches = (
        torch.stack([read_image(path, stored["input_shape"][-1]) for path in images[start : start + _BATCH]])
        for start in range(0, len(images), _BATCH)
    )
    answers = _answers(model, stored, batches)
    answers.insert(0, "file", [path.relative_to(root).as_posix() for path in images])
    if others := [path for path in files if not is_image(path)]:
        return answers, [f"Left out {len(others)} files that are not images, such as {others[0]}."]
    return answers, []


def _scale(stored: Record, part: str) -> Scale:
    return Scale(**{key: torch.tensor(v, dtype=torch.float64) for key, v in stored["scaling"][part].items()})


@torch.no_grad()
def _answers(model: nn.Module, stored: Record, batches: Iterable[Tensor]) -> pd.DataFrame:
    target, classes = stored["target"], stored["classes"]
    try:
        outputs = torch.cat([model(batch).reshape(len(batch), -1) for batch in batches]).double()
    except (RuntimeError, AttributeError, NotImplementedError) as error:
        raise UserError(f"predict needs a model whose forward gives one tensor: {error}") from None
    if not outputs.isfinite().all():
        raise UserError("Some values are too far from the training data for the model to give an answer.")
    if not classes:
        mean, spread = _scale(stored, "targets")
        return pd.DataFrame({target: (outputs[:, 0] * spread + mean).numpy()})
    if outputs.shape[1] == 1:  # a module with its own loss may give one logit
        outputs = nn.functional.pad(outputs, (1, 0))
    chances = outputs[:, : len(classes)].softmax(1).numpy()
    columns = {f"probability_{name}": column for name, column in zip(classes, chances.T, strict=True)}
    return pd.DataFrame({target: [classes[best] for best in chances.argmax(1)]} | columns)
