"""Lightning's own features that touch the optimizer, the weights or the checks."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from .._core.hook import Hook
from .._core.libraries import is_instance
from .._core.model.wrappers import parameters_by_name
from ..auto.default_penalties import TrainerHints
from ..hooks.regularizer import Regularizer
from .host import Monitor

_AVERAGERS = ("WeightAveraging", "StochasticWeightAveraging")


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return vars(trainer)["callbacks"]


def find(trainer: Trainer, *kinds: str) -> list[Any]:
    """Those of these classes of Lightning's, or of their twins in pytorch_lightning."""
    packages = "lightning.pytorch", "pytorch_lightning"
    paths = [f"{package}.callbacks.{kind}" for package in packages for kind in kinds]
    return [each for each in callbacks_of(trainer) if is_instance(each, *paths)]


def monitor_of(callback: Any) -> Monitor | None:
    """ModelCheckpoint can also monitor its own counters, to keep the latest files."""
    if callback is None or callback.monitor in (None, "step", "epoch"):
        return None
    return Monitor(callback.monitor, 1 if callback.mode == "max" else -1)


def monitors(trainer: Trainer) -> list[Monitor]:
    """Of the checkpoints, then of early stopping, then of the schedulers."""
    plateaus = [c for c in trainer.lr_scheduler_configs if c.reduce_on_plateau and c.monitor]
    own = [Monitor(str(c.monitor), 1 if getattr(c.scheduler, "mode", "") == "max" else -1) for c in plateaus]
    callbacks = find(trainer, "ModelCheckpoint") + find(trainer, "EarlyStopping")
    return [*filter(None, map(monitor_of, callbacks)), *own]


def hints(trainer: Trainer) -> TrainerHints:
    return TrainerHints(*(bool(find(trainer, kind)) for kind in ("BaseFinetuning", "ModelPruning")))


def warn_of_finders(trainer: Trainer) -> None:
    if find(trainer, "BatchSizeFinder"):
        warnings.warn("BatchSizeFinder runs without callbacks, so it misses torchreg's memory.", stacklevel=2)


def validates_next(trainer: Trainer, batch_idx: int) -> bool:
    """Whether Lightning's count of batches and epochs puts a validation after this batch."""
    epochs, batches = trainer.check_val_every_n_epoch, trainer.val_check_batch
    if not (trainer.enable_validation and batches) or (epochs and (trainer.current_epoch + 1) % epochs):
        return False
    if batches == math.inf:
        return trainer.is_last_batch
    return ((batch_idx if epochs else trainer.fit_loop.total_batch_idx) + 1) % batches == 0


def refuse_beside_keep_best(trainer: Trainer) -> None:
    for callback in find(trainer, "ModelPruning", *_AVERAGERS):
        raise ValueError(
            f"{type(callback).__name__} and keep_best would each choose the last weights. Use one of them."
        )


def check(trainer: Trainer, hooks: Iterable[Hook]) -> None:
    """Raises now if a pruning or an average would undo what a hook does."""
    pruned = {
        getattr(layer, name, None)
        for pruning in find(trainer, "ModelPruning")
        for layer, name in vars(pruning)["_parameters_to_prune"]
    }
    for hook in hooks:
        if pruned & hook.written:
            raise ValueError(
                f"{hook.describe()} writes to weights that ModelPruning is going to compute from a mask. "
                'Use Regularize with mode="gradient", or exclude those weights.'
            )
        is_held = isinstance(hook, Regularizer) and getattr(hook.schedule, "hold", False)
        if isinstance(hook, Regularizer) and any(hook.mode.makes_zeros) and not is_held:
            for averager in find(trainer, *_AVERAGERS):
                raise ValueError(
                    f"{type(averager).__name__} would average the proximal step's exact zeros away. To keep "
                    "them, use schedule=TargetSparsity(fraction, hold=True)."
                )


@torch.no_grad()
def mask_averages(trainer: Trainer, masks: Mapping[str, Tensor]) -> None:
    """An average remembers the weights from before their zeros were held."""
    for averager in find(trainer, *_AVERAGERS):
        average = vars(averager)["_average_model"]
        is_wrapped = isinstance(average, torch.optim.swa_utils.AveragedModel)
        weights = parameters_by_name(average.module if is_wrapped else average)
        for name, mask in masks.items():
            weights[name].masked_fill_(mask.to(weights[name].device), 0)
