"""The user's own loaders as they are, for a module that has its own steps."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from ..config import Settings
from ..errors import UserError
from .own import OwnData, digest, plain_rows, reseed, worker_options
from .problem import BaseProblem

_HELD_OUT = 0.15
_SPLITS = ("train", "val", "test")


class Loaders(BaseProblem):
    def __init__(
        self, own: OwnData, settings: Settings, factory: Callable[..., Any], offered: dict[str, Any]
    ) -> None:
        self.settings, self.factory, self.offered = settings, factory, offered
        self._datamodule = own.datamodule or LightningDataModule()
        self.loaders: dict[str, Any] = {split: _single(split, getattr(own, split)) for split in _SPLITS}
        for split in ("test", "val"):
            if self.loaders[split] is None:
                self.loaders["train"], self.loaders[split] = _hold_out(self.loaders["train"], split)
                self.note += f"With no {split}_dataloader, {_HELD_OUT:.0%} of the training data stands in. "
        self.content = digest(OwnData(**self.loaders))
        first = next(iter(self.loaders["train"]))
        inputs = first[0] if isinstance(first, tuple | list) else first
        is_one_tensor = isinstance(inputs, torch.Tensor) and inputs.is_floating_point()
        self.input_shape = tuple(inputs.shape[1:]) if is_one_tensor else None

    def sizes(self) -> dict[str, int]:
        return {split: _count(loader) for split, loader in self.loaders.items()}

    def splits(self, seed: int) -> LightningDataModule:
        """The user's DataModule keeps its hooks. Its loaders are already made."""
        for loader in self.loaders.values():
            reseed(loader, seed)
        module = copy.copy(self._datamodule)
        vars(module).update(
            prepare_data=lambda: None,
            setup=lambda stage: None,
            teardown=lambda stage: None,
            train_dataloader=lambda: self.loaders["train"],
            val_dataloader=lambda: self.loaders["val"],
            evaluation_batches=self.loaders.get,
        )
        return module


def _single(split: str, loader: Any) -> DataLoader[Any] | None:
    if isinstance(loader, list | tuple) and loader and (split != "train" or len(loader) == 1):
        loader = loader[0]
    if not isinstance(loader, DataLoader | None):
        raise UserError(f"The {split} data is a {type(loader).__name__}. Give one DataLoader.")
    if loader is not None and next(iter(loader), None) is None:
        raise UserError(f"The {split} data has no batches.")
    return loader


def _hold_out(loader: Any, split: str) -> tuple[DataLoader[Any], DataLoader[Any]]:
    rows = plain_rows(loader)
    if rows is None or len(rows) < 2:
        raise UserError(
            f"There is no {split}_dataloader, and this train_dataloader cannot be split. Add one."
        )
    order, count = np.random.default_rng(0).permutation(rows).tolist(), max(1, round(_HELD_OUT * len(rows)))

    def over(part: list[int], sampler: type[Any], drop_last: bool) -> DataLoader[Any]:
        dataset = Subset(loader.dataset, sorted(part))
        options = {key: getattr(loader, key) for key in ("batch_size", "collate_fn", "pin_memory")}
        options |= worker_options(loader)
        return DataLoader(dataset, sampler=sampler(dataset), drop_last=drop_last, **options)

    own_order = SequentialSampler if isinstance(loader.sampler, SequentialSampler) else RandomSampler
    return over(order[count:], own_order, loader.drop_last), over(order[:count], SequentialSampler, False)


def _count(loader: Any) -> int:
    rows = plain_rows(loader)
    return sum(map(extract_batch_size, loader)) if rows is None else len(rows)
