"""One seed's split, label noise and batch order, as a LightningDataModule."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.utils.data import DataLoader

from ..config import Settings
from ..errors import UserError
from .examples import Batch, Examples, Source, listed
from .problem import BaseProblem
from .scaling import Scaling

_HELD_OUT = 0.15


def _shuffled(count: int, *seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).permutation(count))


def _hold_out(pool: Examples, count: int, *seed: int) -> tuple[Examples, Examples]:
    """About `count` examples, and the rest."""
    order = _shuffled(len(pool), *seed)
    if (pool.groups is None and pool.labels is None) or not 0 < count < len(pool):
        return pool.subset(order[:count]), pool.subset(order[count:])
    rows = pool.rows[order].numpy()
    groups = rows if pool.groups is None else pool.groups[rows]
    if pool.is_in_time:
        is_held = groups >= max(np.sort(groups)[-count], groups.min() + 1)
    else:
        names, firsts = np.unique(groups, return_index=True)
        held = min(max(round(count / len(pool) * len(names)), 1), len(names) - 1)
        smaller_side = min(held, len(names) - held)
        strata = None if pool.labels is None else _strata(pool.labels[rows][firsts], smaller_side)
        state = np.random.RandomState(np.random.SeedSequence(seed).generate_state(1))
        split = partial(train_test_split, names, stratify=strata, random_state=state)
        chosen = split(test_size=held)[1] if held else []
        is_held = np.isin(groups, chosen)
    return pool.subset(order[is_held]), pool.subset(order[~is_held])


def _strata(labels: np.ndarray, smaller_side: int) -> np.ndarray | None:
    """scikit-learn needs two of each class, and room for every class on each side."""
    counts = np.bincount(labels)
    labels = np.where(counts[labels] < 2, counts.argmax(), labels)
    return labels if len(np.unique(labels)) <= smaller_side else None


def offered(input_shape: tuple[int, ...], outputs: int) -> dict[str, Any]:
    """For a model's constructor, if it asks."""
    return {"input_shape": input_shape, "num_outputs": outputs, "num_classes": outputs}


class Problem(BaseProblem):
    """What all seeds share. That includes the test set, so no seed tunes on what another is tested on."""

    input_shape: tuple[int, ...]
    task: str
    batch_size: int

    def __init__(self, source: Source, settings: Settings, factory: Callable[..., Any] | None = None) -> None:
        self.source, self.settings, self.pool, self.factory = source, settings, source.train, factory
        self.fingerprint = source.fingerprint
        share = max(1, round(_HELD_OUT * len(self.pool)))
        if source.test is None:
            self.test, self.pool = _hold_out(self.pool, source.test_size or share, 0, 0)
        else:
            self.test = source.test
        self.val_size = settings.val_size or (share if source.val is None else len(source.val))
        available = len(self.pool) - (self.val_size if source.val is None else 0)
        self.train_size = settings.train_size or available
        if source.test_size and self.train_size > available:  # on the digits, it eats into the test set
            count = max(share, len(source.train) - self.val_size - self.train_size)
            self.test, self.pool = _hold_out(source.train, count, 0, 0)
            available = len(self.pool) - self.val_size
        has_val = 0 < self.val_size <= len(source.val or self.pool)
        if not (0 < self.train_size <= available and has_val and self.test):
            raise UserError(
                f"{settings.data} has too few examples for {max(self.train_size, 1):,} to train on, "
                f"{self.val_size:,} to validate on and {len(self.test):,} to test on. Lower --train-size or "
                "--val-size, or add examples."
            )
        self.batch_size = settings.batch_size or source.batch_size
        example = _Split(self.pool, settings.image_size)[torch.arange(min(2, len(self.pool)))]
        inputs, targets = self.example = Scaling.of(example)(example) if source.is_raw else example
        self.input_shape = tuple(inputs.shape[1:])
        self.task = settings.task or ("regression" if targets.is_floating_point() else "classification")
        if self.task == "classification" and targets[0].numel() > 1:
            raise UserError(f"Each example needs one class index, not the shape {tuple(targets.shape[1:])}.")
        if settings.label_noise and (self.task == "regression" or self.outputs < 2):
            raise UserError("label_noise flips class labels, so it needs classification. Leave it at 0.")
        self.offered = offered(self.input_shape, self.outputs)
        self._first = self.splits(settings.seeds[0])
        if not all(self.sizes().values()):
            raise UserError(f"{settings.data} has too few groups or times to fill three splits.")
        self.note = "\n".join(filter(None, [source.note, source.how_split and self._how_split()]))
        self.content = source.content
        if source.encoding:
            groups = None if source.train.groups is None else source.train.groups.tolist()
            described = json.dumps([source.encoding, groups, source.content])
            self.content = hashlib.sha256(described.encode()).hexdigest()

    def _how_split(self) -> str:
        lines, classes = [f"Split {self.source.how_split}."], self.source.encoding["classes"]
        for name, split in self._first._splits.items():
            if (labels := split.examples.labels) is not None:
                counts = np.bincount(labels[split.examples.rows], minlength=len(classes))
                each = [f"{count:,} {label!r}" for count, label in zip(counts, classes, strict=True)]
                lines.append(f"  {name}: {listed(each, 12, str)}")
        if len(lines) > 1 and not self.settings.time:
            lines[0] += " The classes are stratified."
        return "\n".join(lines)

    def for_prediction(self, seed: int) -> dict[str, Any]:
        found = {"input_shape": self.input_shape, "outputs": self.outputs} | self.source.encoding
        if self.test.names:
            found["test_examples"] = [self.test.names[row] for row in sorted(self.test.rows.tolist())]
        if self.source.file:
            found["data_digest"] = hashlib.sha256(self.source.file.read_bytes()).hexdigest()
        if scaling := self.splits(seed).scaling:
            found["scaling"] = {
                part: scale and {key: values.tolist() for key, values in scale._asdict().items()}
                for part, scale in scaling._asdict().items()
            }
        return found

    @cached_property
    def outputs(self) -> int:
        if self.task == "regression":
            return self.example[1][0].numel()
        if self.source.classes:
            return self.source.classes
        parts = [part for part in (self.pool, self.source.val, self.test) if part]
        batches = (part[rows] for part in parts for rows in torch.arange(len(part)).split(256))
        labels = torch.cat([targets.flatten() for _, targets in batches])
        if labels.min() < 0 or (labels != labels.long()).any():
            raise UserError("Class labels must be whole numbers from 0. For others, pass --task regression.")
        return max(int(labels.max()) + 1, 2)

    def splits(self, seed: int) -> "Splits":
        return Splits(self, seed)

    def sizes(self) -> dict[str, int]:
        return {name: len(split.examples) for name, split in self._first._splits.items()}


@dataclass(frozen=True)
class _Split:
    """It goes to the loader's workers, so it holds nothing that pickle refuses."""

    examples: Examples
    image_size: int | None
    scale: Scaling | None = None
    label_shifts: Tensor | None = None
    classes: int = 0

    def __getitem__(self, positions: Tensor) -> Batch:
        (inputs, targets), size = self.examples[positions], self.image_size
        if size and inputs.ndim == 4 and inputs.shape[2:] != (size, size):
            inputs = torch.nn.functional.interpolate(inputs, (size, size), mode="bilinear", antialias=True)
        if self.scale is not None:
            inputs, targets = self.scale((inputs, targets))
        if self.label_shifts is not None:
            targets = (targets.flatten() + self.label_shifts[positions]) % self.classes
        return inputs, targets


@dataclass
class _TrainingOrder:
    """Every rank draws the same batches and takes its share of each, so DDP trains as one process does."""

    count: int
    batch_size: int
    seed: int
    rank: int = 0
    ranks: int = 1
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        full, rest = divmod(self.count, self.batch_size)
        return max(1, full + (rest >= 2 * self.ranks))  # BatchNorm cannot train on one example

    def __iter__(self) -> Iterator[Tensor]:
        batches = _shuffled(self.count, self.seed, 3, self.epoch).split(self.batch_size)
        return (batch[self.rank :: self.ranks] for batch in batches[: len(self)])


class Splits(LightningDataModule):
    def __init__(self, problem: Problem, seed: int) -> None:
        super().__init__()
        self.problem, self._own = problem, problem.source.datamodule or LightningDataModule()
        val, rest = _hold_out(problem.source.val or problem.pool, problem.val_size, seed, 1)
        train = _hold_out(problem.pool, problem.train_size, seed, 2)[0] if problem.source.val else rest
        train = train.subset(torch.arange(len(train))[: problem.settings.train_size])
        scale = self.scaling = Scaling.of(train[torch.arange(len(train))]) if problem.source.is_raw else None
        parts, size = {"train": train, "val": val, "test": problem.test}, problem.settings.image_size
        self._splits = {name: _Split(part, size, scale) for name, part in parts.items()}
        if flipped := round(problem.settings.label_noise * len(train)):
            shifts = np.zeros(len(train), np.int64)
            shifts[:flipped] = np.random.default_rng((seed, 4)).integers(1, problem.outputs, flipped)
            self._splits["train"] = _Split(train, size, scale, torch.from_numpy(shifts), problem.outputs)
        self.order = _TrainingOrder(len(train), problem.batch_size, seed)

    def _loader(self, split: str, batches: Any) -> DataLoader[Batch]:
        examples: Any = self._splits[split]
        return DataLoader(examples, batch_size=None, sampler=batches, **self.problem.source.loader_options)

    def train_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None
        self.order.rank, self.order.ranks = self.trainer.global_rank, self.trainer.world_size
        self._own.trainer = self.trainer
        return self._loader("train", self.order)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self.evaluation_batches("val")

    def evaluation_batches(self, split: str, parts: int = 1) -> DataLoader[Batch]:
        """Each rank reads all of them, since a DistributedSampler would pad its shares with repeats."""
        small = self.problem.source.in_memory and np.prod(self.problem.input_shape) <= 1024
        rows = torch.arange(len(self._splits[split].examples))
        size = max(self.problem.batch_size, min(-(-len(rows) // parts), 512) if small else 0)
        return self._loader(split, rows.split(size))

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self._own.on_before_batch_transfer(batch, dataloader_idx)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self._own.on_after_batch_transfer(batch, dataloader_idx)
