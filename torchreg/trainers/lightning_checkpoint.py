"""Making the model in hand and Lightning's best checkpoint one and the same."""

import os
from collections.abc import Callable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from ..validation.best import BestWeights
from ..validation.board import unused
from .lightning_features import callbacks_of, find, monitor_of
from .lightning_host import LightningHost


def end_on_the_best(trainer: Trainer, host: LightningHost, best: BestWeights, ranks_are_alive: bool) -> None:
    may_talk = ranks_are_alive or trainer.world_size == 1
    if _is_its_own_safer(trainer, host, best, may_talk):
        _load_its_own(trainer, host, best)
    elif best.load():
        best.saved_at = _save_as_best(trainer, best.value, may_talk)


def _is_its_own_safer(trainer: Trainer, host: LightningHost, best: BestWeights, may_talk: bool) -> bool:
    """Only a checkpoint has what the module's `on_save_checkpoint` adds, such as an average of its own."""
    if (score := host.best_so_far()) is None or not host.defines("on_load_checkpoint"):
        return False
    is_safer = best.may_be_behind(float(score))
    return trainer.strategy.broadcast(is_safer) if may_talk else is_safer


def _load_its_own(trainer: Trainer, host: LightningHost, best: BestWeights) -> None:
    path = best.saved_at = host.saver.best_model_path
    # Only a file that this fit has written may hold any object.
    checkpoint = trainer.strategy.load_checkpoint(path, weights_only=path == host.earlier_best)
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    trainer.strategy.load_model_state_dict(checkpoint, trainer.lightning_module.strict_loading)
    best.take(float(host.best_so_far()), checkpoint["global_step"])
    best.load()


def _save_as_best(trainer: Trainer, score: float | None, may_talk: bool) -> str | None:
    """Writes the model as it is to a new file, and makes that the trainer's best checkpoint."""
    active = [c for c in find(trainer, "ModelCheckpoint") if c.save_top_k != 0 and c.dirpath is not None]
    if not active or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return None
    monitoring = next((saver for saver in active if monitor_of(saver)), None)
    saver = monitoring or active[0]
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
