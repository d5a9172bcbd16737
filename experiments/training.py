"""One run of one arm, through Lightning."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn

from torchreg.lightning import Regularize

from .arms import Arm
from .data.loaders import Loaders
from .data.splits import Problem, Splits
from .events import OVERFITTING_CHARTS, QUIET, fit, logger_in
from .learner import Learner
from .models import build_model, has_own_steps
from .own_steps import OwnSteps
from .records import Curves, Run, StrengthTrace, record


def train(
    problem: Problem | Loaders,
    arm: Arm,
    seed: int,
    options: dict[str, Any],
    folder: Path | None,
    on_epoch: Callable[[], None],
    measures: bool = True,
) -> Run:
    """Without a folder this is a tuning trial, which logs nothing and never sees the test set."""
    model, data, settings = ready_model(problem, seed), problem.splits(seed), problem.settings
    module: LightningModule
    if isinstance(model, LightningModule) and has_own_steps(model):
        module, evaluate = model, OwnSteps(model, data, settings.monitor, options.get("precision")).evaluate
    else:
        assert isinstance(data, Splits)
        module = learner = Learner(model, data)
        evaluate = learner.evaluate
    curves = Curves(
        model, evaluate, ["train", "val"] if folder is None else ["train", "val", "test"], on_epoch
    )
    callback = arm.callback(model, prefix="" if module is model else "model.")
    trace = StrengthTrace(callback) if arm.is_auto and isinstance(callback, Regularize) else None
    logger = None if folder is None else logger_in(folder)
    defaults: dict[str, Any] = QUIET | {"max_epochs": settings.epochs, "num_sanity_val_steps": 0}
    if isinstance(data, Splits):
        every_epoch = math.ceil(len(data.order) / options.get("accumulate_grad_batches", 1))
        defaults |= {"log_every_n_steps": every_epoch if logger else 0, "use_distributed_sampler": False}
    else:
        defaults["log_every_n_steps"] = 10
    callbacks: list[Callback] = [
        each for each in (callback, trace, curves if measures else None) if each is not None
    ]
    fit(Trainer(logger=logger or False, callbacks=callbacks, **defaults | options), module, datamodule=data)
    run = record(arm, seed, curves, trace, settings)
    if logger is not None:
        logger.experiment.add_custom_scalars(OVERFITTING_CHARTS)
        final = {
            f"final/{key}": run[key]
            for key in ("test_loss", "test_accuracy", "sparsity")
            if run[key] is not None
        }
        shared = {key: getattr(settings, key) for key in ("data", "model", "lr", "epochs")}
        hparams = {"arm": arm.name, "seed": seed, "strength": run["strength"], **shared}
        logger.log_hyperparams(hparams, final, step=run["epochs"])
        logger.finalize("success")
    return run


def ready_model(problem: Problem | Loaders, seed: int) -> nn.Module:
    model = build_model(problem, seed)
    if isinstance(problem, Problem) and any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            model(problem.example[0])
    return model
