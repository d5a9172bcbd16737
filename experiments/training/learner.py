"""The built-in training of a plain nn.Module: cross-entropy or mean squared error."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from ..data.examples import Batch
from ..data.splits import Problem, Splits
from .events import with_cosine_decay
from .measures import Predictions, measure, monitored


def data_loss(problem: Problem, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if problem.task == "regression":
        return F.mse_loss(outputs, targets.to(outputs).reshape(outputs.shape))
    return F.cross_entropy(outputs, targets.flatten().long(), label_smoothing=smoothing)


def predictions_of(splits: Splits, outputs: Tensor, targets: Tensor) -> Predictions:
    outputs, targets = outputs.cpu().double(), targets.cpu()
    if splits.problem.task == "classification":
        return Predictions(outputs.softmax(1).numpy(), targets.flatten().long().numpy())
    scale = splits.scaling and splits.scaling.targets
    unit = float(scale.spread) if scale else splits.problem.source.target_unit
    outputs, targets = (unit * part.double().reshape(len(targets), -1) for part in (outputs, targets))
    return Predictions(outputs.numpy(), targets.numpy())


class Monitored(Metric):
    """One of scikit-learn's measures, over all batches."""

    outputs: list[Tensor]
    targets: list[Tensor]

    def __init__(self, name: str, splits: Splits) -> None:
        super().__init__(sync_on_compute=False)  # each rank reads all validation rows
        self._name, self._splits = name, splits
        self.add_state("outputs", [])
        self.add_state("targets", [])

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        self.outputs.append(outputs.detach())
        self.targets.append(targets)

    def compute(self) -> Tensor:
        predictions = predictions_of(self._splits, torch.cat(self.outputs), torch.cat(self.targets))
        return torch.tensor(measure(self._name, predictions), dtype=torch.float64, device="cpu")


class Learner(LightningModule):
    def __init__(self, model: nn.Module, splits: Splits, smoothing: float) -> None:
        super().__init__()
        self.model, self.problem, self.smoothing = model, splits.problem, smoothing
        name = monitored(self.problem.settings.monitor or "loss")
        self.monitor = f"val_{name}"
        self.measure = None if name in ("loss", "accuracy") else Monitored(name, splits)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def training_step(self, batch: Batch) -> Tensor:
        return data_loss(self.problem, self(batch[0]), batch[1], self.smoothing)

    def validation_step(self, batch: Batch) -> None:
        outputs, targets = self(batch[0]), batch[1]
        self.log("val_loss", data_loss(self.problem, outputs, targets))
        if self.problem.task == "classification":
            self.log("val_accuracy", (outputs.argmax(1) == targets.flatten()).float().mean())
        if self.measure is not None:
            self.measure.update(outputs, targets)
            self.log(self.monitor, self.measure)

    def predict_step(self, batch: Batch) -> Batch:
        return self(batch[0]), batch[1]

    def configure_optimizers(self) -> Any:
        settings = self.problem.settings
        kind = partial(torch.optim.SGD, momentum=0.9) if settings.optimizer == "sgd" else torch.optim.Adam
        optimizer = kind(self.parameters(), settings.lr)
        if settings.lr_decay == "none":
            return optimizer
        return with_cosine_decay(optimizer, int(self.trainer.estimated_stepping_batches))
