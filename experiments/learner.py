"""The built-in training of a plain nn.Module: cross-entropy or mean squared error."""

from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn

from .data.examples import Batch
from .data.splits import Problem, Splits
from .events import with_cosine_decay

MONITORS = {"val_loss": "loss", "loss/val": "loss", "val_accuracy": "accuracy", "accuracy/val": "accuracy"}


def data_loss(problem: Problem, outputs: Tensor, targets: Tensor) -> Tensor:
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if problem.task == "regression":
        return F.mse_loss(outputs, targets.to(outputs).reshape(outputs.shape))
    return F.cross_entropy(outputs, targets.flatten().long())


def make_optimizer(problem: Problem, model: nn.Module) -> torch.optim.Optimizer:
    if problem.settings.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), problem.settings.lr, momentum=0.9)
    return torch.optim.Adam(model.parameters(), problem.settings.lr)


class Learner(LightningModule):
    def __init__(self, model: nn.Module, splits: Splits) -> None:
        super().__init__()
        self.model, self.splits, self.problem = model, splits, splits.problem

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def training_step(self, batch: Batch, index: int) -> Tensor:
        return data_loss(self.problem, self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self.problem, self)
        if self.problem.settings.lr_decay == "none":
            return optimizer
        return with_cosine_decay(optimizer, int(self.trainer.estimated_stepping_batches))

    @torch.no_grad()
    def evaluate(self, splits: list[str]) -> dict[str, float]:
        """The data loss in eval mode, as exact means over all ranks."""
        trainer, modes = self.trainer, {module: module.training for module in self.modules()}
        if trainer.world_size > 1:  # each rank has its own running statistics
            for buffer in self.buffers():
                torch.distributed.broadcast(buffer, 0)
        self.eval()
        trainer.validating = True  # a DataModule's transfer hooks ask this before they augment
        metrics = {}
        with torch.random.fork_rng([]):  # measuring must not move the stream that dropout draws from
            for split in splits:
                loss, correct, count = trainer.strategy.reduce(self._totals(split), reduce_op="sum").tolist()
                metrics[f"loss/{split}"] = loss / count
                if self.problem.task == "classification":
                    metrics[f"accuracy/{split}"] = correct / count
                if monitor := self.problem.settings.monitor:
                    metrics[f"monitor/{split}"] = metrics[f"{MONITORS[monitor]}/{split}"]
        trainer.training = True
        for module, mode in modes.items():
            module.training = mode
        return metrics

    def _totals(self, split: str) -> Tensor:
        precision, totals = self.trainer.precision_plugin, []
        for batch in self.splits.evaluation_batches(split, self.global_rank, self.trainer.world_size):
            batch = self.splits.on_before_batch_transfer(precision.convert_input(batch), 0)
            inputs, targets = self.splits.on_after_batch_transfer([part.to(self.device) for part in batch], 0)
            with precision.forward_context():
                outputs = self(inputs)
            loss = len(inputs) * data_loss(self.problem, outputs, targets).item()
            correct = (
                (outputs.argmax(1) == targets.flatten()).sum().item()
                if self.problem.task == "classification"
                else 0
            )
            totals.append([loss, correct, len(inputs)])
        sums = torch.tensor(totals, dtype=torch.float64).reshape(-1, 3).sum(0)
        return sums.to(self.device) if self.trainer.world_size > 1 else sums
