"""Lightning's own callbacks that touch the optimizer or the weights."""

import warnings
from collections.abc import Iterable, Mapping

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from .._core.model.wrappers import parameters_by_name
from ..auto.default_penalties import TrainerHints
from ..hooks.hook import Hook
from ..hooks.regularizer import Regularizer

_AVERAGERS = ("WeightAveraging", "StochasticWeightAveraging")


def _callbacks(trainer: Trainer, *kinds: str) -> list[Callback]:
    """By the names of their classes, since pytorch_lightning has its own."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return [each for each in callbacks if any(cls.__name__ in kinds for cls in type(each).__mro__)]


def hints(trainer: Trainer) -> TrainerHints:
    return TrainerHints(
        bool(_callbacks(trainer, "BaseFinetuning")), bool(_callbacks(trainer, "ModelPruning"))
    )


def warn_of_finders(trainer: Trainer) -> None:
    for finder in _callbacks(trainer, "LearningRateFinder", "BatchSizeFinder"):
        warnings.warn(
            f"{type(finder).__name__} runs without the other callbacks, so a search before training does not "
            "see torchreg's penalty or its memory. The training that follows does.",
            stacklevel=2,
        )


def check(trainer: Trainer, hooks: Iterable[Hook]) -> None:
    """Raises now what the first pruning would."""
    pruned = {
        getattr(layer, name, None)
        for pruning in _callbacks(trainer, "ModelPruning")
        for layer, name in vars(pruning)["_parameters_to_prune"]
    }
    for hook in hooks:
        if pruned & hook.written:
            raise ValueError(
                f"{hook.describe()} writes to weights that ModelPruning is going to compute from a mask. "
                'Use Regularize with mode="gradient", or exclude those weights.'
            )


@torch.no_grad()
def mask_averages(trainer: Trainer, masks: Mapping[str, Tensor]) -> None:
    """An average remembers the weights from before their zeros were held."""
    for averager in _callbacks(trainer, *_AVERAGERS):
        average = vars(averager)["_average_model"]
        is_wrapped = isinstance(average, torch.optim.swa_utils.AveragedModel)
        weights = parameters_by_name(average.module if is_wrapped else average)
        for name, mask in masks.items():
            weights[name].masked_fill_(mask.to(weights[name].device), 0)


def warn_of_averaged_zeros(trainer: Trainer, hooks: Iterable[Hook]) -> None:
    if any(
        isinstance(hook, Regularizer) and any(hook.mode.makes_zeros) and not hook.masks() for hook in hooks
    ):
        for averager in _callbacks(trainer, *_AVERAGERS):
            warnings.warn(
                f"{type(averager).__name__} has averaged the proximal step's exact zeros away. To keep them, "
                "use schedule=TargetSparsity(fraction, hold=True).",
                stacklevel=2,
            )
