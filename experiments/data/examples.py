"""Examples that are fetched a batch at a time, wherever they lie."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import default_collate

from ..errors import UserError

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Examples:
    fetch: Callable[[Tensor], Batch]
    rows: Tensor
    names: Sequence[int | str] = ()  # for each row, its number in a table or its file
    groups: np.ndarray | None = None  # rows with one number stay in one split
    labels: np.ndarray | None = None  # the classes, which each split gets its share of
    is_in_time: bool = False  # the groups are ranks in time

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, positions: Tensor) -> Batch:
        return self.fetch(self.rows[positions])

    def subset(self, positions: Tensor) -> "Examples":
        return replace(self, rows=self.rows[positions])


@dataclass(frozen=True)
class Source:
    """Where `val` or `test` is missing, it is held out of `train`."""

    train: Examples
    val: Examples | None = None
    test: Examples | None = None
    classes: int | None = None
    test_size: int | None = None
    batch_size: int = 64
    note: str = ""
    fingerprint: str = ""  # changes when the files do
    datamodule: LightningDataModule | None = None
    in_memory: bool = False
    loader_options: dict[str, Any] = field(default_factory=dict)
    content: str = ""  # a hash of what the fingerprint leaves out
    how_split: str = ""
    file: Path | None = None
    is_table: bool = False
    is_raw: bool = False  # then each seed standardises it by its training examples
    target_unit: float = 1.0  # where the targets are standardised already
    encoding: dict[str, Any] = field(default_factory=dict)  # what `predict` needs to read new data


@dataclass(frozen=True)
class OneByOne:
    """Fetches from a map-style Dataset."""

    dataset: Any
    collate: Callable[[list[Any]], Any] = default_collate

    def __call__(self, rows: Tensor) -> Batch:
        batch = self.collate([self.dataset[row] for row in rows.tolist()])
        if not (isinstance(batch, Sequence) and list(map(torch.is_tensor, batch)) == [True, True]):
            raise UserError(
                "Each batch must be a pair of tensors, (inputs, targets). Have the collate_fn return that, "
                "or give a LightningModule with a training_step."
            )
        return batch[0], batch[1]


def in_memory(inputs: Tensor, targets: Tensor, prepare: Callable[[Tensor], Tensor] = lambda x: x) -> Examples:
    return Examples(lambda rows: (prepare(inputs[rows]), targets[rows]), torch.arange(len(inputs)))


def listed(names: Sequence[str], most: int = 30, show: Callable[[str], str] = repr) -> str:
    """Quoted, so that a stray space or a control character shows."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(show, names[:most])) + rest


def words_of(name: str) -> str:
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
