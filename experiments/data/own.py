"""The user's own LightningDataModule."""

from typing import Any

import torch
from lightning import LightningDataModule, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils import data

from ..errors import UserError
from ..importing import build
from .examples import Examples, OneByOne, Source

_CHOICES = (
    "digits, diabetes, fashion-mnist, mnist, cifar10, an existing folder, "
    "or an import path such as my_file.MyDataModule"
)


def own_datamodule(path: str, arguments: dict[str, Any]) -> Source:
    seed_everything(0, verbose=False)  # its own random split must be the same in a continued comparison
    module = build(path, arguments, {}, _CHOICES)
    if not isinstance(module, LightningDataModule) or not is_overridden("train_dataloader", module):
        raise UserError(f"{path} must give a lightning.LightningDataModule that has a train_dataloader.")
    module.prepare_data()
    module.setup("fit")
    train = module.train_dataloader()
    val = module.val_dataloader() if is_overridden("val_dataloader", module) else None
    test = None
    if is_overridden("test_dataloader", module):
        seed_everything(0, verbose=False)
        module.setup("test")
        test = module.test_dataloader()
    return Source(
        _examples(train, "train"),
        None if val is None else _examples(val, "val"),
        None if test is None else _examples(test, "test"),
        batch_size=train.batch_size,
        datamodule=module,
        workers=train.num_workers,
    )


def _examples(loader: Any, split: str) -> Examples:
    """Only the loader's examples are used. Their order is ours, so that all arms see the same batches."""
    plain = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, list, range)
    if not (isinstance(loader, data.DataLoader) and isinstance(loader.sampler, plain) and loader.batch_size):
        raise UserError(
            f"{split}_dataloader must return one DataLoader with a batch_size, over a map-style Dataset, and "
            "with no sampler but a sequential, random or subset one: compare sets the batch order itself."
        )
    rows = torch.tensor(sorted({int(row) for row in loader.sampler}), dtype=torch.long)
    return Examples(OneByOne(loader.dataset, loader.collate_fn), rows)
