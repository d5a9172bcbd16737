"""What the callbacks add to a short fine-tune in Lightning, which validates after each epoch."""

import logging
import statistics
import warnings
from collections.abc import Callable
from functools import partial

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from torchreg.lightning import Curves, Regularize

from .suite.data import Examples, sentences
from .suite.networks import SentenceClassifier
from .suite.training import loss
from .timing import seconds

_EPOCHS, _TRAIN, _BATCH, _ROUNDS = 10, 240, 16, 3
_CALLBACKS: dict[str, Callable[[], list[Callback]]] = {
    "plain": list,
    "the line": lambda: [Regularize(keep_best=True, verbose=False)],
    "with Curves": lambda: [Regularize(keep_best=True, verbose=False), Curves(None, verbose=False)],
}


class _FineTune(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net, self.backward_seconds = SentenceClassifier(), 0.0

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        self.backward_seconds += seconds(loss.backward, self.device)

    def training_step(self, batch: Examples) -> Tensor:
        return loss(self.net, batch)

    def validation_step(self, batch: Examples) -> None:
        self.log("val_loss", loss(self.net, batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 3e-4)


def _fit(parts: list[Examples], callbacks: list[Callback], device: torch.device) -> float:
    """Its time over that of its own backward passes, since a shared machine's speed drifts between runs."""
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = Trainer(accelerator=device.type, devices=1, max_epochs=_EPOCHS, callbacks=callbacks, **quiet)  # type: ignore[arg-type]
    train, val = (DataLoader(TensorDataset(*part), _BATCH) for part in parts[:2])
    module = _FineTune()
    return seconds(partial(trainer.fit, module, train, val), device) / module.backward_seconds


def fine_tune_table(device: torch.device) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    print(f"\n| MiniLM, 150 steps | {' | '.join(list(_CALLBACKS)[1:])} |\n" + "|---" * 3 + "|")
    for count in (100, 240):
        parts = sentences(0, _TRAIN, count)
        rounds = [[_fit(parts, make(), device) for make in _CALLBACKS.values()] for _ in range(_ROUNDS)]
        plain, *ours = map(statistics.median, zip(*rounds, strict=True))
        shares = " | ".join(f"{each / plain - 1:.0%}" for each in ours)
        print(f"| {count} to validate | {shares} |", flush=True)
