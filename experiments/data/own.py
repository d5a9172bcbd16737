"""The user's own loaders: from a LightningDataModule, a LightningModule or Python."""

import hashlib
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils import data

from ..config import Settings
from ..errors import UserError
from ..importing import build, resolve
from .examples import Examples, OneByOne, Source

_CHOICES = (
    "digits, diabetes, fashion-mnist, mnist, cifar10, an existing folder or CSV file, "
    "or an import path such as my_file.MyDataModule"
)


class OwnData(NamedTuple):
    train: Any
    val: Any = None
    test: Any = None
    datamodule: LightningDataModule | None = None  # for its transfer hooks


def own_data(settings: Settings, given: Any = None) -> OwnData:
    seed_everything(0, verbose=False)  # its own random split must be the same in a continued comparison
    if given is None:
        given = build(settings.data, resolve(settings.data, _CHOICES), settings.data_args, {})
    if isinstance(given, data.DataLoader):
        return OwnData(given)
    if isinstance(given, Mapping) and "train" in given and given.keys() <= {"train", "val", "test"}:
        return OwnData(**given)
    if isinstance(given, tuple | list) and 1 <= len(given) <= 3 and not any(map(torch.is_tensor, given)):
        return OwnData(*given)
    is_a_module = isinstance(given, LightningDataModule | LightningModule)
    if not (is_a_module and is_overridden("train_dataloader", given)):
        raise UserError(
            f"{settings.data} must give a lightning.LightningDataModule that has a train_dataloader, or "
            "DataLoaders as (train, val, test)."
        )
    given.prepare_data()
    given.setup("fit")
    train = given.train_dataloader()
    val = given.val_dataloader() if is_overridden("val_dataloader", given) else None
    test = None
    if is_overridden("test_dataloader", given):
        seed_everything(0, verbose=False)
        given.setup("test")
        test = given.test_dataloader()
    return OwnData(train, val, test, given if isinstance(given, LightningDataModule) else None)


def as_source(own: OwnData, is_hashed: bool = True) -> Source:
    return Source(
        _examples(own.train, "train"),
        None if own.val is None else _examples(own.val, "val"),
        None if own.test is None else _examples(own.test, "test"),
        batch_size=own.train.batch_size,
        datamodule=own.datamodule,
        loader_options=worker_options(own.train),
        content=digest(own) if is_hashed else "",
    )


def worker_options(loader: data.DataLoader[Any]) -> dict[str, Any]:
    return {key: getattr(loader, key) for key in ("num_workers", "worker_init_fn", "multiprocessing_context")}


def digest(own: OwnData) -> str:
    """Of every batch, since the same code may read other data tomorrow."""
    total = hashlib.sha256()
    for loader in own[:3]:
        seed_everything(0, verbose=False)
        loaders = loader if isinstance(loader, list | tuple) else [loader]
        for each in (each for each in loaders if isinstance(each, data.DataLoader)):
            reseed(each, 0)
            for batch in each:
                feed(total.update, batch)
    return total.hexdigest()


def reseed(loader: data.DataLoader[Any], seed: int) -> None:
    for owner in (loader, loader.sampler):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seed)


def feed(update: Callable[[bytes], None], value: Any, depth: int = 8) -> None:
    """Gives a hash all the numbers and texts in a value."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        update(value.tobytes())
    elif isinstance(value, str | bytes | Number):
        update(ascii(value).encode())
    elif depth:
        parts = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for part in parts.items() if isinstance(parts, Mapping) else parts:
            feed(update, part, depth - 1)


def plain_rows(loader: Any) -> list[int] | None:
    """The examples of a loader that does no more than batch and perhaps shuffle them."""
    plain = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, list, range)
    if isinstance(loader, data.DataLoader) and isinstance(loader.sampler, plain) and loader.batch_size:
        return sorted({int(row) for row in loader.sampler})
    return None


def _examples(loader: Any, split: str) -> Examples:
    """Only the loader's examples are used. Their order is ours, so that all arms see the same batches."""
    if (rows := plain_rows(loader)) is None:
        raise UserError(
            f"{split}_dataloader must return one DataLoader with a batch_size, over a map-style Dataset, and "
            "with no sampler but a sequential, random or subset one: compare sets the batch order itself."
        )
    return Examples(OneByOne(loader.dataset, loader.collate_fn), torch.tensor(rows, dtype=torch.long))
