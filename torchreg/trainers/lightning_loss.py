"""Running a LightningModule's own step on one batch, and telling which of its values is the loss."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from .._core.batches import first_tensor
from .._core.evaluation import AsWithoutGraph, Loss, is_number
from ..validation.held_out import WEIGHT
from .lightning_logger import ScratchLogger

RETURNED = "the loss that validation_step returns"
_BATCH_INDEX = 1  # a first batch often gets extra work, such as plots
_PREPARED = "_torchreg_prepared"


class Place(NamedTuple):
    """One of the trainer's validation loaders."""

    number: int = 0
    is_one_of_several: bool = False

    def key(self, name: str) -> str:
        """As Lightning names what is logged there."""
        return f"{name}/dataloader_idx_{self.number}" if self.is_one_of_several else name


class Logged(NamedTuple):
    values: dict[str, Any]  # by their keys, with the returned loss
    batch_sizes: dict[str, int]

    def key_of(self, name: str, place: Place) -> str | None:
        """A value that is logged on each step too has a second name for its mean."""
        head, _, tail = name.rpartition("_epoch")
        return next((key for key in (name, place.key(name), head + tail) if key in self.values), None)


def tag_of(key: str) -> str:
    """Without Lightning's usual prefix, since train and validation share a chart."""
    return key.removeprefix("val_").removeprefix("val/")


def reset_metrics(module: LightningModule) -> None:
    """For a module whose attributes are put back afterwards."""
    for part in module.modules():
        if isinstance(part, Metric):
            part.reset()


@contextmanager
def _as_in_validation(module: LightningModule, batch: object, place: Place) -> Iterator[object]:
    """Gives the batch as a step gets it. The module's attributes are put back afterwards."""
    trainer = module.trainer
    if not vars(module).get(_PREPARED):
        vars(module)[_PREPARED] = True
        reset_metrics(module)
    _divert_logs(module, Logged({}, {}), place)
    stage, loggers = trainer.state.stage, trainer.loggers
    trainer.validating = True  # transfer hooks ask this before they augment
    trainer.loggers = [ScratchLogger(logger) for logger in loggers]
    try:
        batch = trainer.precision_plugin.convert_input(batch)
        batch = module._on_before_batch_transfer(batch, place.number)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=place.number)
        with trainer.precision_plugin.train_step_context(), AsWithoutGraph():
            yield batch
    finally:
        trainer.state.stage, trainer.loggers = stage, loggers


def _divert_logs(module: LightningModule, logged: Logged, place: Place) -> None:
    def log(name: str, value: object, *args: object, **options: Any) -> None:
        key = place.key(name) if options.get("add_dataloader_idx", True) else name
        logged.values[key] = value
        if options.get("batch_size"):
            logged.batch_sizes[key] = options["batch_size"]

    for part in module.modules():
        if hasattr(type(part), "training_step") and hasattr(type(part), "log"):
            vars(part)["log"] = log


def _call(step: Callable[..., object], batch: object, place: Place) -> Any:
    parameters = inspect.signature(step).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = len(positional) if len(positional) == len(parameters) else max(len(positional), 2)
    output = step(*(batch, _BATCH_INDEX, place.number)[:count])
    return output.get("loss", output.get("val_loss")) if isinstance(output, Mapping) else output


def validation_values(place: Place, module: LightningModule, batch: object) -> Logged:
    with _as_in_validation(module, batch, place) as ready:
        _divert_logs(module, logged := Logged({}, {}), place)
        try:
            returned = _call(module.validation_step, ready, place)
        except (AttributeError, LookupError, RuntimeError, TypeError):
            # It may need what these prepare. Any other fault comes again.
            module.on_validation_start()
            module.on_validation_epoch_start()
            returned = _call(module.validation_step, ready, place)
    if is_number(returned):
        logged.values[RETURNED] = returned
    return logged


def validation_loss(
    key: str, sign: int, place: Place, module: LightningModule, batch: object
) -> dict[str, Any]:
    values, batch_sizes = validation_values(place, module, batch)
    loss = values.pop(key, None)  # None skips a batch
    scores = {tag_of(name): value for name, value in values.items() if name != RETURNED}
    if key in batch_sizes:
        scores[WEIGHT] = batch_sizes[key]
    elif (first := first_tensor(batch)) is not None:  # as Lightning weighs it, whatever that axis is
        scores[WEIGHT] = first.size(0)
    return scores | {"loss": torch.tensor(math.nan) if loss is None else sign * loss}


def training_loss(sign: int, place: Place, module: LightningModule, batch: object) -> Tensor:
    with _as_in_validation(module, batch, place) as ready:
        loss = _call(module.training_step, ready, Place())
    return torch.tensor(math.nan) if loss is None else sign * loss


def own_loss(loss: Loss, place: Place, module: LightningModule, batch: object) -> object:
    with _as_in_validation(module, batch, place) as ready:
        return loss(module, ready)


def check_training_step(module: LightningModule) -> None:
    reads_itself = "dataloader_iter" in inspect.signature(module.training_step).parameters
    if reads_itself or not module.automatic_optimization:
        raise ValueError(
            "This training_step steps its optimizers or reads its batches itself, so torchreg cannot call "
            "it. Log or return the loss in validation_step, or pass a function of (module, batch) as loss=."
        )


def named_loss(name: str, logged: Logged, place: Place, needs_gradient: bool) -> str:
    usable = [key for key, value in logged.values.items() if _is_usable(value, needs_gradient)]
    if (key := logged.key_of(name, place)) not in usable:
        kind = "with a gradient" if needs_gradient else "for each batch"
        raise ValueError(
            f"loss is {name!r}, but validation_step gives no such number {kind}. {_listed(usable)}"
        )
    return key


def declared_loss(
    logged: Logged, place: Place, minimised: Sequence[str], maximised: Sequence[str], needs_gradient: bool
) -> str | None:
    """None if validation_step has no loss. `minimised` and `maximised` are the trainer's monitors."""
    values = logged.values
    lower = [key for name in minimised if (key := logged.key_of(name, place))]
    higher = [logged.key_of(name, place) for name in maximised]
    smooth = [key for key in values if _is_usable(values[key], True) and key not in higher]
    if monitored := [key for key in lower if key in smooth]:
        return monitored[0]
    if (usual := logged.key_of("val_loss", place)) and _is_usable(values[usual], needs_gradient):
        return usual
    if any(key != RETURNED and values[key] is values.get(RETURNED) for key in values) and RETURNED in smooth:
        smooth.remove(RETURNED)
    if len(smooth) > 1:
        raise ValueError(
            f"It is not clear which value is the loss. {_listed(smooth)} Name it with loss=, log it as "
            '"val_loss", or monitor it in ModelCheckpoint.'
        )
    return next(iter(smooth or [key for key in lower if _is_usable(values[key], needs_gradient)]), None)


def _is_usable(value: object, needs_gradient: bool) -> bool:
    return is_number(value) and (not needs_gradient or (isinstance(value, Tensor) and value.requires_grad))


def _listed(keys: Sequence[str]) -> str:
    return f"It has {', '.join(key if key == RETURNED else repr(key) for key in keys) or 'none'}."
