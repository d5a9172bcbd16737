"""Measuring a LightningModule by its own steps."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch.overrides import TorchFunctionMode

from ..data.examples import listed
from ..errors import UserError
from .events import QUIET, as_in_validation, scratch_logger
from .measures import Evaluation


class OwnSteps:
    """It works on copies, so that the module's metrics and logs see its own training alone."""

    def __init__(self, module: LightningModule, data: Any, monitor: str | None, precision: Any) -> None:
        self._module, self._data, self._monitor, self._precision = module, data, monitor, precision
        if not is_overridden("validation_step", module) and (monitor or not module.automatic_optimization):
            reason = f"--monitor {monitor}" if monitor else "Manual optimisation"
            raise UserError(f"{reason} needs a validation_step, and {type(module).__name__} has none.")

    def evaluate(self, splits: list[str]) -> Evaluation:
        metrics = {}
        for split in splits:
            batches = self._data.evaluation_batches(split)
            # A lambda in the copy still calls the module's own layers.
            with isolate_rng(include_cuda=self._module.device.type == "cuda"), as_in_validation(self._module):
                if self._module.automatic_optimization:
                    metrics[f"loss/{split}"] = self._training_loss(batches)
                if not self._module.automatic_optimization or (self._monitor and split != "train"):
                    for kind, value in self._validated(batches).items():
                        metrics[f"{kind}/{split}"] = value
        return Evaluation(metrics, {})

    def _training_loss(self, batches: Iterable[Any]) -> float:
        """What training_step returns in eval mode, as a mean over the examples."""
        trainer, module, mean = (
            self._module.trainer,
            copy_of(self._module).eval().requires_grad_(False),
            _Mean(),
        )
        module.trainer = trainer
        for part in module.modules():
            if isinstance(part, LightningModule):
                vars(part)["log"] = lambda *args, **kwargs: None
        takes_an_index = len(inspect.signature(module.training_step).parameters) > 1
        for index, batch in enumerate(batches):
            batch = self._module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            batch = trainer.strategy.batch_to_device(batch)
            with trainer.precision_plugin.train_step_context():
                mean.add(module.training_step(*((batch, index) if takes_an_index else (batch,))), batch)
        if not mean.count:
            raise UserError("training_step returned no loss for any batch.")
        return mean.total / mean.count

    def _validated(self, batches: Iterable[Any]) -> dict[str, float]:
        """The monitor, and the loss where training_step cannot give it."""
        mean, data = _Mean(), copy.copy(self._data)
        vars(data)["val_dataloader"] = lambda: batches
        options = {key: value for key, value in QUIET.items() if key.startswith("enable")}
        device = self._module.device
        module = copy_of(self._module)
        # They would build fresh layers.
        vars(module).update(setup=lambda stage: None, configure_model=lambda: None)
        with scratch_logger() as logger:
            trainer = Trainer(
                strategy=SingleDeviceStrategy(device),
                accelerator=device.type,
                devices=1,
                precision=self._precision,
                logger=logger,
                callbacks=mean,
                inference_mode=False,
                **options,
            )
            logged: dict[str, float] = dict(*trainer.validate(module, datamodule=data, verbose=False))
        found = {}
        if self._monitor:
            if self._monitor not in logged:
                names = listed(list(logged)) or "nothing"
                raise UserError(f"validation_step does not log {self._monitor!r}. It logs: {names}.")
            found["monitor"] = logged[self._monitor]
        if not self._module.automatic_optimization:
            losses = [value for name, value in logged.items() if "loss" in name.lower()]
            if not mean.count and len(losses) != 1:
                raise UserError(
                    "Under manual optimisation, validation_step must return its loss, or log one loss."
                )
            found["loss"] = mean.total / mean.count if mean.count else losses[0]
        return found


class _WithoutGraphs(TorchFunctionMode):
    """PyTorch refuses to copy a tensor that has a graph, such as a loss that a module keeps for its logs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copy_of(module: LightningModule) -> LightningModule:
    """An attribute that cannot be copied, such as an open file, is shared."""
    with _WithoutGraphs():
        with suppress(RuntimeError, TypeError):
            return copy.deepcopy(module)
        shared, parts = {}, {id(part): part for part in module.modules()}
        for value in (value for part in parts.values() for value in part.__getstate__().values()):
            try:
                copy.deepcopy(value, dict(parts))
            except (RuntimeError, TypeError):
                shared[id(value)] = value
        return copy.deepcopy(module, shared)


class _Mean(Callback):
    """Of the losses that a step returns."""

    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def add(self, output: object, batch: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            size = extract_batch_size(batch)
            self.total, self.count = self.total + size * loss.item(), self.count + size

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        output: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self.add(output, batch)
