"""What a LightningModule has for a logger while torchreg runs its validation code."""

import shutil
from pathlib import Path

from lightning.pytorch.loggers.logger import DummyLogger, Logger

from .host import scratch_folder


class ScratchLogger(DummyLogger):
    """It logs nothing. What is saved to `trainer.log_dir` is thrown away, and the user's own files stay."""

    def __init__(self, real: Logger) -> None:
        super().__init__()
        self._real = real

    @property
    def log_dir(self) -> str:
        real, scratch = self._real.log_dir, scratch_folder()
        if real is not None and Path(real).is_dir():
            # Only its folders, which the module may have made for its files.
            shutil.copytree(real, scratch, copy_function=lambda source, target: None, dirs_exist_ok=True)
        return scratch

    save_dir = root_dir = log_dir
