"""The callbacks' defaults in Lightning: the trainer's data and the module's loss."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core.batches import Batch, check_batches, own_reader
from .._core.evaluation import Loss
from .._core.model.preserve import preserve_state
from .._core.model.running import own_randomness
from . import lightning_features as _features

_BATCH_INDEX = 1  # a first batch often gets extra work, such as plots
_SPLIT = re.compile(r"(?i)^val(id(ation)?)?[_/ .-]|[_/ .-]val(id(ation)?)?$")
_ERROR = re.compile(r"(?i)mse|mae|nll|entropy|(^|[_/])b?ce$")
_SCORE = re.compile(r"(?i)acc|auc|auroc|f1|precision|recall|r2|iou|dice|score|corr|psnr|ssim")


class LightningHost:
    def __init__(self, module: LightningModule) -> None:
        self.model: nn.Module = module
        self._trainer, self.hints = module.trainer, _features.hints(module.trainer)

    def validation(self) -> Iterable[object]:
        loop = self._trainer.fit_loop.epoch_loop.val_loop
        # The trainer sets its loaders up only once it validates, and then gives each rank another share.
        loaders: Any = loop._combined_loader if self._trainer.world_size == 1 else None
        if loaders is None:
            with own_randomness(0, torch.device("cpu")):
                loaders = loop._data_source.dataloader() if loop._data_source.is_defined() else []
        if loaders is None or loaders == []:
            raise ValueError(
                "This callback needs validation data. Pass val_dataloaders to fit, or define val_dataloader."
            )
        return _batches(loaders if hasattr(loaders, "flattened") else CombinedLoader(loaders, "sequential"))

    def training(self) -> Iterable[object]:
        return _batches(self._trainer.fit_loop._combined_loader)

    def loss(self, own: Loss | None, needs_gradient: bool) -> Loss:
        maximises = any(
            optimizer.param_groups[0].get("maximize") for optimizer in self._trainer.optimizers[:1]
        )
        return partial(_as_the_trainer_would, own or _ModuleLoss(-1 if maximises else 1, needs_gradient))


def _batches(combined: Any) -> Iterable[object]:
    """Of several loaders that the trainer reads in turn, the first."""
    for loader in combined.flattened:
        check_batches("A loader", loader)
    if combined._mode == "sequential" or combined.iterables is combined.flattened[0]:
        return combined.flattened[0]
    return _Together(combined)


class _Together:
    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[object]:
        together = CombinedLoader(self._combined.iterables, self._combined._mode)
        together.flattened = list(map(own_reader, self._combined.flattened))
        return (batch for batch, *_ in together)


def _as_the_trainer_would(loss: Loss, module: LightningModule, batch: object) -> object:
    """The module's attributes are put back afterwards."""
    trainer = module.trainer
    _divert_logs(module, {})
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


def _divert_logs(module: LightningModule, logged: dict[str, Any]) -> None:
    def log(name: str, value: object, *args: object, **kwargs: object) -> None:
        logged[_SPLIT.sub("", name)] = value

    for part in module.modules():
        if hasattr(type(part), "training_step") and hasattr(type(part), "log"):
            vars(part)["log"] = log


class _AsWithoutGraph(TorchFunctionMode):
    """A validation_step counts on running with no gradient when it converts its outputs."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__):
            args = (args[0].detach(), *args[1:])
        return func(*args, **kwargs or {})


class _ModuleLoss:
    """The loss that `validation_step` logs or returns, or else `training_step`'s. The first batch decides."""

    def __init__(self, sign: int, needs_gradient: bool) -> None:
        self._sign, self._needs_gradient = sign, needs_gradient
        self._name: str | None = None  # of the logged loss, or "" for the returned one
        self._validates: bool | None = None

    def __call__(self, module: LightningModule, batch: object) -> dict[str, Any]:
        if self._validates is None:
            # It may need what a hook prepares at the start of validation.
            with (
                suppress(Exception),
                preserve_state(module.modules()),
                torch.set_grad_enabled(self._needs_gradient),
            ):
                self._name = self._chosen(
                    _run(module, module.validation_step, Batch.of(batch, 1, None).copy())
                )
            self._validates = self._name is not None
            if not self._validates:
                _check_training_step(module)
        values = _run(module, module.validation_step if self._validates else module.training_step, batch)
        loss = values.pop(self._name or "", None)  # None skips a batch
        sign = 1 if self._name else self._sign
        others = {name: value for name, value in values.items() if name and self._validates}
        return others | {"loss": torch.tensor(math.nan) if loss is None else sign * loss}

    def _chosen(self, values: dict[str, Any]) -> str | None:
        def is_usable(value: object) -> bool:
            if not isinstance(value, Tensor):
                return isinstance(value, float) and not self._needs_gradient
            return value.numel() == 1 and (value.requires_grad or not self._needs_gradient)

        losses = [name for name in values if "loss" in name.lower()]
        is_logged_as = [name for name in values if name and values[name] is values[""]]
        whole = [name for name in losses if name in ("loss", "total_loss") or name in is_logged_as]
        # With one logged loss, a returned number that differs from it is something else, such as R².
        is_other = any(_SCORE.search(name) for name in is_logged_as) or (
            len(losses) == 1 and not _are_equal(values[losses[0]], values[""])
        )
        only = losses if len(losses) == 1 else []
        returned = [] if is_other else [""]
        candidates = [*whole, *only, *returned, *losses, *filter(_ERROR.search, values)]
        return next((name for name in candidates if is_usable(values[name])), None)


def _are_equal(first: Any, second: Any) -> bool:
    with suppress(TypeError, ValueError, RuntimeError):
        return math.isclose(*(torch.as_tensor(each).item() for each in (first, second)), rel_tol=1e-5)
    return False


def _check_training_step(module: LightningModule) -> None:
    if (
        "dataloader_iter" in inspect.signature(module.training_step).parameters
        or not module.automatic_optimization
    ):
        raise ValueError(
            "This training_step steps its optimizers or reads its batches itself, so torchreg cannot call "
            "it. Log or return the loss in validation_step, or pass schedule=Auto(loss=lambda module, "
            "batch: ...)."
        )


def _run(module: LightningModule, step: Callable[..., object], batch: object) -> dict[str, Any]:
    """What the step logs, and under "" the loss that it returns."""
    logged: dict[str, Any] = {}
    _divert_logs(module, logged)
    parameters = inspect.signature(step).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = len(positional) if len(positional) == len(parameters) else max(len(positional), 2)
    with _AsWithoutGraph():
        output = step(*(batch, _BATCH_INDEX, 0)[:count])  # the third is the loader's index
    return logged | {
        "": output.get("loss", output.get("val_loss")) if isinstance(output, Mapping) else output
    }
