"""One run of one arm, through Lightning."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from torchreg.lightning import Regularize

from ..data.problem import BaseProblem
from ..data.splits import Problem, Splits
from ..results.verdict import Score
from ..results.winner import Weights
from .arms import Arm
from .events import QUIET, EpochLogger, fit, logger_in, scratch_logger
from .learner import Learner
from .models import add_dropout, build_model, has_own_steps
from .own_steps import OwnSteps
from .records import Recorder, Run, StrengthTrace, record


class Trained(NamedTuple):
    run: Run
    weights: Weights | None  # of the first seed, at the epoch that is ranked


def train(
    problem: BaseProblem,
    arm: Arm,
    seed: int,
    options: dict[str, Any],
    folder: Path | None,
    on_epoch: Callable[[], None],
) -> Trained:
    """Without a folder this is a tuning trial, which keeps nothing and never sees the test set."""
    fitting, settings = _Fitting(problem, arm, seed, options), problem.settings
    curves = Recorder(
        fitting.model,
        fitting.evaluate,
        ["train", "val"] if folder is None else ["train", "val", "test"],
        Score.of(vars(settings)),
        on_epoch,
        keeps=None if seed != settings.seeds[0] else "last" if arm.has_a_goal else "best",
        callback=fitting.callback,
    )
    trace = (
        StrengthTrace(fitting.callback) if arm.is_auto and isinstance(fitting.callback, Regularize) else None
    )
    logger = None if folder is None else logger_in(folder, EpochLogger)
    fitting.fit([trace, curves], logger)
    run = record(arm, seed, curves, trace, problem)
    if logger is not None:
        logger.experiment.add_custom_scalars(
            {
                "Train against test": {
                    kind: ["Multiline", [f"{kind}/train", f"{kind}/test"]]
                    for kind in ("loss", "accuracy")
                    if f"{kind}/test" in run["history"]
                }
            }
        )
        final = {
            f"final/{key}": run[key]
            for key in ("test_loss", "test_accuracy", "sparsity")
            if run[key] is not None
        }
        shared = {key: getattr(settings, key) for key in ("data", "model", "epochs")}
        if fitting.module is not fitting.model:  # the user's own module has its own rate
            shared["lr"] = settings.lr
        hparams = {"arm": arm.name, "seed": seed, "strength": run["strength"], **shared}
        logger.log_hyperparams(hparams, final, step=run["epochs"])
        for tag, value in final.items():
            logger.experiment.add_scalar(tag, value, run["epochs"])
        logger.finalize("success")
    return Trained(run, curves.weights)


def try_a_step(problem: BaseProblem, arm: Arm, options: dict[str, Any]) -> nn.Module:
    """Only training shows what a module's own optimizers and batches allow, and builds all its layers."""
    alone = {key: value for key, value in options.items() if key not in ("strategy", "num_nodes", "devices")}
    fitting = _Fitting(
        problem, arm, 0, alone | {"limit_val_batches": 1, "min_epochs": None, "min_steps": None}
    )
    splits = [] if arm.spec else ["val"]
    fitting.fit(
        [
            LambdaCallback(
                on_train_batch_end=lambda trainer, *others: setattr(trainer, "should_stop", True),
                on_train_epoch_end=lambda *others: fitting.evaluate(splits),
            )
        ]
    )
    fitting.module.trainer = None
    return fitting.model


class _Fitting:
    def __init__(self, problem: BaseProblem, arm: Arm, seed: int, options: dict[str, Any]) -> None:
        model, data, settings = ready_model(problem, seed), problem.splits(seed), problem.settings
        if arm.spec.get("dropout"):
            add_dropout(model, arm.spec["dropout"])
        self.module: LightningModule
        if isinstance(model, LightningModule) and has_own_steps(model):
            self.module = model
            self.evaluate = OwnSteps(model, data, settings.monitor, options.get("precision")).evaluate
        else:
            assert isinstance(data, Splits)
            self.module = learner = Learner(model, data, arm.spec.get("label_smoothing", 0.0))
            self.evaluate = learner.evaluate
        self.model, self._data = model, data
        self.callback = arm.callback(model, prefix="" if self.module is model else "model.")
        self._options: dict[str, Any] = QUIET | {"max_epochs": settings.epochs, "num_sanity_val_steps": 0}
        self._options |= options

    def fit(self, watchers: list[Callback | None], logger: TensorBoardLogger | None = None) -> None:
        defaults: dict[str, Any] = (
            {"log_every_n_steps": 0, "use_distributed_sampler": False}
            if isinstance(self._data, Splits)
            else {}
        )
        callbacks = [each for each in (self.callback, *watchers) if each is not None]
        needs_one = logger is None and self.module is self.model
        with scratch_logger() if needs_one else nullcontext(logger or False) as used:
            trainer = Trainer(logger=used, callbacks=callbacks, **defaults | self._options)
            fit(trainer, self.module, datamodule=self._data)


def ready_model(problem: BaseProblem, seed: int) -> nn.Module:
    model = build_model(problem, seed)
    if isinstance(problem, Problem) and any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            model(problem.example[0])
    return model
