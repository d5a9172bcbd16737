"""One run of one arm, through Lightning."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

import torchreg

from .arms import Arm
from .data.examples import Batch
from .data.splits import Problem, Splits
from .events import OVERFITTING_CHARTS, QUIET, fit, log_histograms, logger_in, with_cosine_decay
from .models import build_model

Run = dict[str, Any]

_BLOW_UP = 1e6  # a training loss this many times its start has diverged, finite or not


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
    def __init__(
        self, model: nn.Module, splits: Splits, measured: list[str], on_epoch: Callable[[], None]
    ) -> None:
        super().__init__()
        self.model, self.splits, self.measured, self.on_epoch = model, splits, measured, on_epoch
        self.problem = splits.problem
        self.history: dict[str, list[float]] = {}
        self.diverged = False

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def training_step(self, batch: Batch, index: int) -> Tensor:
        return data_loss(self.problem, self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer(self.problem, self)
        if self.problem.settings.lr_decay == "none":
            return optimizer
        return with_cosine_decay(optimizer, int(self.trainer.estimated_stepping_batches))

    def on_train_start(self) -> None:
        self._first_loss = self._evaluate(["train"])["loss/train"]

    def on_train_epoch_end(self) -> None:
        metrics = self._evaluate(self.measured)
        self.diverged = not (
            all(map(math.isfinite, metrics.values())) and metrics["loss/train"] <= _BLOW_UP * self._first_loss
        )
        if self.diverged:
            self.trainer.should_stop = True
            return
        for tag, value in metrics.items():
            self.history.setdefault(tag, []).append(value)
        if isinstance(self.logger, TensorBoardLogger) and self.trainer.is_global_zero:
            self.logger.log_metrics(metrics, self.current_epoch + 1)
            log_histograms(self.logger, self.model, self.current_epoch + 1)
        self.on_epoch()

    @torch.no_grad()
    def _evaluate(self, splits: list[str]) -> dict[str, float]:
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


def train(
    problem: Problem,
    arm: Arm,
    seed: int,
    options: dict[str, Any],
    folder: Path | None,
    on_epoch: Callable[[], None],
) -> Run:
    """Without a folder this is a tuning trial, which logs nothing and never sees the test set."""
    model, splits = ready_model(problem, seed), Splits(problem, seed)
    learner = Learner(
        model, splits, ["train", "val"] if folder is None else ["train", "val", "test"], on_epoch
    )
    logger = None if folder is None else logger_in(folder)
    callback = arm.callback(model, prefix="model.")
    every_epoch = math.ceil(len(splits.order) / options.get("accumulate_grad_batches", 1))
    defaults: dict[str, Any] = QUIET | {
        "max_epochs": problem.settings.epochs,
        "log_every_n_steps": every_epoch if logger else 0,
    }
    trainer = Trainer(
        logger=logger or False, callbacks=callback, use_distributed_sampler=False, **defaults | options
    )
    fit(trainer, learner, datamodule=splits)
    run = _record(arm, seed, learner)
    if logger is not None:
        logger.experiment.add_custom_scalars(OVERFITTING_CHARTS)
        final = {
            f"final/{key}": run[key]
            for key in ("test_loss", "test_accuracy", "sparsity")
            if run[key] is not None
        }
        shared = {key: getattr(problem.settings, key) for key in ("data", "model", "lr", "epochs")}
        hparams = {"arm": arm.name, "seed": seed, "strength": run["strength"], **shared}
        logger.log_hyperparams(hparams, final, step=run["epochs"])
        logger.finalize("success")
    return run


def ready_model(problem: Problem, seed: int) -> nn.Module:
    model = build_model(problem, seed)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            model(problem.example[0])
    return model


def _record(arm: Arm, seed: int, learner: Learner) -> Run:
    history = learner.history

    def at(index: int | None) -> dict[str, float | None]:
        tags = [(kind, split) for kind in ("loss", "accuracy") for split in ("train", "val", "test")]
        series = {f"{split}_{kind}": history.get(f"{kind}/{split}") for kind, split in tags}
        return {key: None if index is None or not values else values[index] for key, values in series.items()}

    losses = history.get("loss/val", [])
    best = losses.index(min(losses)) if losses else None
    return {
        "arm": arm.name,
        "seed": seed,
        "strength": arm.strength,
        "status": "diverged" if learner.diverged else "finished",
        "epochs": len(losses),
        **at(None if learner.diverged else -1),
        "sparsity": None if learner.diverged else torchreg.sparsity(learner.model),
        "best": None if best is None else {"epoch": best + 1, **at(best)},
        "history": history,
    }
