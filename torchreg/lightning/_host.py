"""`Auto`'s defaults in Lightning: the trainer's validation data and the module's training loss."""

import inspect
import math
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.optim import Optimizer

from ..schedules._validation import Loss, check_validation


class LightningHost:
    def __init__(self, module: LightningModule) -> None:
        self._module = module

    def validation(self) -> Iterable[object]:
        return _validation_data(self._module.trainer)

    def loss(self, own: Loss | None, optimizer: Optimizer) -> Loss:
        module = self._module
        reads_batches = "dataloader_iter" in inspect.signature(module.training_step).parameters
        if own is None and (reads_batches or not module.automatic_optimization):
            raise ValueError(
                "This training_step steps its optimizers or reads its batches itself, so Auto cannot call "
                "it for a loss. Pass Auto(loss=lambda module, batch: ...)."
            )
        sign = -1 if optimizer.param_groups[0].get("maximize") else 1
        return partial(_as_the_trainer_would, own or partial(_training_loss, sign))


def _validation_data(trainer: Trainer) -> Iterable[object]:
    loaders = trainer.val_dataloaders
    # The trainer sets them up only for a validation_step, and only in an epoch that validates.
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if loaders is None and source.is_defined():
        loaders = source.dataloader()
    found = (
        [] if loaders is None else getattr(loaders, "flattened", None) or CombinedLoader(loaders).flattened
    )
    if not found:
        raise ValueError(
            "Auto needs validation data. Pass val_dataloaders to fit, define val_dataloader, or pass "
            "Auto(validation=...)."
        )
    check_validation(found[0])
    return found[0]


def _as_the_trainer_would(loss: Loss, stand_in: LightningModule, batch: object) -> Tensor:
    trainer = stand_in.trainer
    for module in stand_in.modules():
        if isinstance(module, LightningModule):
            vars(module)["log"] = _log_nothing
    stage = trainer.state.stage
    trainer.validating = True  # transfer hooks ask this before they augment
    try:
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch)
        batch = trainer.strategy.batch_to_device(batch)
    finally:
        trainer.state.stage = stage
    with trainer.precision_plugin.train_step_context():
        return loss(stand_in, batch)


def _log_nothing(*args: object, **kwargs: object) -> None: ...


def _training_loss(sign: int, module: LightningModule, batch: object) -> Tensor:
    takes_an_index = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(batch, 0) if takes_an_index else module.training_step(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return torch.tensor(math.nan) if loss is None else sign * loss  # None skips a batch
