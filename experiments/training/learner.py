"""The built-in training of a plain nn.Module: cross-entropy or mean squared error."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn

from ..data.examples import Batch
from ..data.splits import Problem, Splits
from .events import as_in_validation, with_cosine_decay
from .measures import Evaluation, Predictions, measure, monitored

_Measured = tuple[tuple[float, float, int], Tensor, Tensor]  # (loss, correct, count), outputs and targets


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
    return Predictions(
        *(unit * part.double().reshape(len(targets), -1).numpy() for part in (outputs, targets))
    )


def make_optimizer(problem: Problem, model: nn.Module) -> torch.optim.Optimizer:
    if problem.settings.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), problem.settings.lr, momentum=0.9)
    return torch.optim.Adam(model.parameters(), problem.settings.lr)


class Learner(LightningModule):
    def __init__(self, model: nn.Module, splits: Splits, smoothing: float) -> None:
        super().__init__()
        self.model, self.splits, self.problem, self.smoothing = model, splits, splits.problem, smoothing

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def training_step(self, batch: Batch, index: int) -> Tensor:
        # In eval mode this is the validation loss of `Auto` and `keep_best`.
        return data_loss(self.problem, self(batch[0]), batch[1], self.smoothing * self.training)

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self.problem, self)
        if self.problem.settings.lr_decay == "none":
            return optimizer
        return with_cosine_decay(optimizer, int(self.trainer.estimated_stepping_batches))

    @torch.no_grad()
    def evaluate(self, splits: list[str]) -> Evaluation:
        """The data loss in eval mode, as exact means over all ranks."""
        trainer, monitor = self.trainer, monitored(self.problem.settings.monitor or "")
        if trainer.world_size > 1:  # each rank has its own running statistics
            for buffer in self.buffers():
                torch.distributed.broadcast(buffer, 0)
        metrics, predictions = {}, {}
        # Measuring must not move the stream that dropout draws from.
        with torch.random.fork_rng([]), as_in_validation(self):
            for split in splits:
                totals, outputs, targets = zip(*self._on_all_ranks(list(self._batches(split))), strict=True)
                loss, correct, count = map(sum, zip(*totals, strict=True))
                metrics[f"loss/{split}"] = loss / count
                if self.problem.task == "classification":
                    metrics[f"accuracy/{split}"] = correct / count
                if split != "train":
                    predictions[split] = predictions_of(self.splits, torch.cat(outputs), torch.cat(targets))
                if f"{monitor}/{split}" in metrics:
                    metrics[f"monitor/{split}"] = metrics[f"{monitor}/{split}"]
                elif monitor and split != "train":
                    metrics[f"monitor/{split}"] = measure(monitor, predictions[split])
        return Evaluation(metrics, predictions)

    def _batches(self, split: str) -> Iterator[_Measured]:
        precision, kept = self.trainer.precision_plugin, 0 if split == "train" else None
        for batch in self.splits.evaluation_batches(split, self.global_rank, self.trainer.world_size):
            batch = self.splits.on_before_batch_transfer(precision.convert_input(batch), 0)
            inputs, targets = self.splits.on_after_batch_transfer([part.to(self.device) for part in batch], 0)
            with precision.forward_context():
                outputs = self(inputs)
            loss = len(inputs) * data_loss(self.problem, outputs, targets).item()
            is_classifier = self.problem.task == "classification"
            correct = (outputs.argmax(1) == targets.flatten()).sum().item() if is_classifier else 0
            outputs, targets = (part[:kept].to("cpu", copy=True) for part in (outputs, targets))
            yield (loss, correct, len(inputs)), outputs, targets

    def _on_all_ranks(self, own: list[_Measured]) -> list[_Measured]:
        if self.trainer.world_size == 1:
            return own
        shares: list[list[_Measured]] = [[]] * self.trainer.world_size
        torch.distributed.all_gather_object(shares, own)
        return [batch for share in shares for batch in share]
