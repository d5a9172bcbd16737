"""Making the model in hand and Lightning's best checkpoint one and the same."""

import os
from collections.abc import Callable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from ..validation.board import unused
from .lightning_features import callbacks_of, find, monitor_of


def save_as_best(trainer: Trainer, score: float | None, ranks_are_alive: bool) -> str | None:
    """Writes the model as it is to a new file, and makes that the trainer's best checkpoint."""
    active = [c for c in find(trainer, "ModelCheckpoint") if c.save_top_k != 0 and c.dirpath is not None]
    if not active or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return None
    monitoring = next((saver for saver in active if monitor_of(saver)), None)
    saver, may_talk = monitoring or active[0], ranks_are_alive or trainer.world_size == 1
    path = unused(os.path.join(saver.dirpath, "keep_best"), saver.FILE_EXTENSION)  # noqa: PTH118
    # ckpt_path="best" asks the first one.
    saver.best_model_path = active[0].best_model_path = trainer.strategy.broadcast(path) if may_talk else path
    if monitoring is not None and score is not None:
        monitoring.best_model_score = torch.tensor(score)
    if may_talk:
        trainer.save_checkpoint(saver.best_model_path, saver.save_weights_only)
    elif trainer.is_global_zero:  # a barrier or a sharded optimizer's state would wait for the others
        trainer.strategy.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(True), path)
    return saver.best_model_path


def after_the_other_callbacks(trainer: Trainer, action: Callable[[], None]) -> None:
    """Called in `on_exception`, where a checkpoint may yet be written of the weights that training left."""

    def last(*arguments: object) -> None:
        callbacks_of(trainer).pop()
        action()

    callbacks_of(trainer).append(LambdaCallback(on_exception=last))
