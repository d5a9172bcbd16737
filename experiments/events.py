"""What the comparison and the studies share of Lightning and TensorBoard."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "devices": 1,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}
OVERFITTING_CHARTS = {
    "Train against test": {
        kind: ["Multiline", [f"{kind}/train", f"{kind}/test"]] for kind in ("loss", "accuracy")
    }
}
_HISTOGRAM_SAMPLE = 100_000


def fit(trainer: Trainer, module: LightningModule, **data: Any) -> None:
    try:
        trainer.fit(module, **data)
    except SystemExit:
        if trainer.interrupted:  # Lightning turns Ctrl-C into a silent exit
            raise KeyboardInterrupt from None
        raise


def log_histograms(logger: TensorBoardLogger, model: nn.Module, epoch: int) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            sample = weight.detach().flatten()[:: 1 + 2 * (weight.numel() // _HISTOGRAM_SAMPLE)].float()
            logger.experiment.add_histogram(f"weights/{name}", sample[sample.isfinite()], epoch, bins=60)


def tensorboard_command(folder: Path) -> str:
    """With the path of this environment's own, which need not be activated."""
    program = Path(sys.executable).with_name("tensorboard")
    if shutil.which("tensorboard") or not program.exists():
        program = Path("tensorboard")
    elif program.is_relative_to(Path.cwd()):
        program = program.relative_to(Path.cwd())
    return f"{shlex.quote(str(program))} --logdir {shlex.quote(str(folder))}"
