"""`Auto`'s defaults in Lightning: the trainer's validation data and the module's loss."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core.evaluation import Loss, check_validation, own_reader
from .._core.model.preserve import preserve_state
from . import _features

_BATCH_INDEX = 1  # a first batch often gets extra work, such as plots


class LightningHost:
    def __init__(self, module: LightningModule) -> None:
        self.model: nn.Module = module
        self.hints, self._data = _features.hints(module.trainer), _ValidationData(module.trainer)

    def validation(self) -> Iterable[object]:
        self._data.check()
        return self._data

    def loss(self, own: Loss | None, optimizer: Optimizer) -> Loss:
        sign = -1 if optimizer.param_groups[0].get("maximize") else 1
        return partial(_as_the_trainer_would, own or _ModuleLoss(sign))


class _ValidationData:
    """The loaders that the trainer has at the time. Of several that it reads in turn, the first."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop.val_loop
        self._own: tuple[int, object] | None = None

    def _loaders(self) -> object:
        if self._loop._combined_loader is not None:
            return self._loop._combined_loader
        # The trainer sets them up only for a validation_step, and only in an epoch that validates.
        every, source = vars(self._trainer)["reload_dataloaders_every_n_epochs"], self._loop._data_source
        reloads = self._trainer.current_epoch // every if every else 0
        if self._own is None or self._own[0] != reloads:
            self._own = reloads, source.dataloader() if source.is_defined() else []
        return self._own[1]

    def _combined(self) -> CombinedLoader:
        loaders = self._loaders()
        return loaders if hasattr(loaders, "flattened") else CombinedLoader(loaders, "sequential")  # type: ignore[return-value]

    def check(self) -> None:
        if not (loaders := self._combined().flattened) or self._loaders() == []:
            raise ValueError(
                "Auto needs validation data. Pass val_dataloaders to fit, define val_dataloader, or pass "
                "Auto(validation=...)."
            )
        check_validation(loaders[0])

    def __iter__(self) -> Iterator[object]:
        current, combined = self._loaders(), self._combined()
        batches: Iterable[object] = own_reader(combined.flattened[0])
        if combined._mode != "sequential":
            together = CombinedLoader(combined.iterables, combined._mode)
            together.flattened = list(map(own_reader, combined.flattened))
            batches = (batch for batch, *_ in together)
        for batch in batches:
            yield batch
            if self._loaders() is not current:
                return


def _as_the_trainer_would(loss: Loss, module: LightningModule, batch: object) -> Tensor:
    """The module's attributes are put back after a probe."""
    trainer = module.trainer
    for part in module.modules():
        if hasattr(type(part), "training_step") and hasattr(type(part), "log"):
            vars(part)["log"] = _log_nothing
    stage, loggers = trainer.state.stage, trainer.loggers
    trainer.validating = True  # transfer hooks ask this before they augment
    trainer.loggers = [DummyLogger() for _ in loggers]
    try:
        batch = trainer.precision_plugin.convert_input(batch)
        batch = module._on_before_batch_transfer(batch)
        batch = trainer.strategy.batch_to_device(batch)
        with trainer.precision_plugin.train_step_context():
            return loss(module, batch)
    finally:
        trainer.state.stage, trainer.loggers = stage, loggers


def _log_nothing(*args: object, **kwargs: object) -> None: ...


class _ModuleLoss:
    """The loss that `validation_step` returns, if the first batch shows that it does."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._validates: bool | None = None

    def __call__(self, module: LightningModule, batch: object) -> Tensor:
        if self._validates is None:
            self._validates = _returns_a_loss(module, batch)
            if not self._validates:
                _check_training_step(module)
        loss = _loss_of(module.validation_step if self._validates else module.training_step, batch)
        return torch.tensor(math.nan) if loss is None else self._sign * loss  # None skips a batch


def _returns_a_loss(module: LightningModule, batch: object) -> bool:
    # It may need what a hook prepares at the start of validation.
    with suppress(Exception), preserve_state(module.modules()):
        loss = _loss_of(module.validation_step, batch)
        return isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad
    return False


def _check_training_step(module: LightningModule) -> None:
    if (
        "dataloader_iter" in inspect.signature(module.training_step).parameters
        or not module.automatic_optimization
    ):
        raise ValueError(
            "This training_step steps its optimizers or reads its batches itself, so Auto cannot call it. "
            "Return the loss from validation_step, or pass schedule=Auto(loss=lambda module, batch: ...)."
        )


def _loss_of(step: Callable[..., object], batch: object) -> Tensor | None:
    parameters = inspect.signature(step).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = len(positional) if len(positional) == len(parameters) else max(len(positional), 2)
    output = step(*(batch, _BATCH_INDEX, 0)[:count])  # the third is the loader's index
    return output.get("loss", output.get("val_loss")) if isinstance(output, Mapping) else output  # type: ignore[return-value]
