"""What the comparison and the studies share of Lightning and TensorBoard."""

import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from ..errors import UserError

QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "devices": 1,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}
_FINAL = ("test_loss", "test_accuracy", "sparsity")
_BINS = 30  # as many as TensorBoard draws


class Logger(TensorBoardLogger):
    def __init__(self, folder: Path) -> None:
        """With a long queue, so that training never waits for the writer's thread."""
        super().__init__(folder, name="", version="", default_hp_metric=False, max_queue=1000)


class EpochLogger(Logger):
    """It leaves the scalars to `Recorder`, which draws them all by epoch."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None: ...

    def log_outcome(self, run: Mapping[str, Any], settings: dict[str, Any]) -> None:
        kinds = [kind for kind in ("loss", "accuracy") if f"{kind}/test" in run["history"]]
        charts = {kind: ["Multiline", [f"{kind}/train", f"{kind}/test"]] for kind in kinds}
        self.experiment.add_custom_scalars({"Train against test": charts})
        final = {f"final/{key}": run[key] for key in _FINAL if run[key] is not None}
        hparams = {key: run[key] for key in ("arm", "seed", "strength")} | settings
        self.log_hyperparams(hparams, final, step=run["epochs"])
        for tag, value in final.items():
            self.experiment.add_scalar(tag, value, run["epochs"])
        self.finalize("success")


def with_cosine_decay(optimizer: torch.optim.Optimizer, steps: int) -> dict[str, Any]:
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def fit(trainer: Trainer, module: LightningModule, **data: Any) -> None:
    try:
        trainer.fit(module, **data)
    except SystemExit:
        if trainer.interrupted:  # Lightning turns Ctrl-C into a silent exit
            raise KeyboardInterrupt from None
        raise
    except MisconfigurationException as error:
        raise UserError(f"Lightning refuses this set-up: {error}") from None


def log_histograms(logger: TensorBoardLogger, model: nn.Module, epoch: int) -> None:
    # Not add_histogram: it wakes NumPy's threads, which then fight PyTorch's for the cores.
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            values = weight.detach().flatten().cpu().double().nan_to_num(0.0, 0.0, 0.0)
            counts, edges = torch.histogram(values, _BINS)
            moments = [t.item() for t in (*values.aminmax(), counts.sum(), values.sum(), values @ values)]
            buckets = edges.tolist(), [0, *counts.tolist()]  # TensorBoard stores right edges only
            logger.experiment.add_histogram_raw(f"weights/{name}", *moments, *buckets, epoch)


def tensorboard_command(folder: Path) -> str:
    """With the path of this environment's own, which need not be activated."""
    program = Path(sys.executable).with_name("tensorboard")
    if shutil.which("tensorboard") or not program.exists():
        program = Path("tensorboard")
    elif program.is_relative_to(Path.cwd()):
        program = program.relative_to(Path.cwd())
    return f"{shlex.quote(str(program))} --logdir {shlex.quote(str(folder))}"
