"""What is kept of a run: its curves, and its record in results.json."""

import math
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import torchreg
from torchreg.lightning import Regularize

from .arms import Arm
from .events import log_histograms
from .settings import Settings

Run = dict[str, Any]

_BLOW_UP = 1e6  # a training loss this many times its start has diverged, finite or not
_TRACED_STEPS = 100


class Curves(Callback):
    """Measures each epoch. `evaluate` gives "<kind>/<split>" for the splits that it is asked for."""

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[list[str]], dict[str, float]],
        splits: list[str],
        on_epoch: Callable[[], None],
    ) -> None:
        self.model, self._evaluate, self._splits, self._on_epoch = model, evaluate, splits, on_epoch
        self.history: dict[str, list[float]] = {}
        self.diverged = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._limit = _BLOW_UP * abs(self._evaluate(["train"])["loss/train"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics, epoch = self._evaluate(self._splits), trainer.current_epoch + 1
        self.diverged = not (
            all(map(math.isfinite, metrics.values())) and metrics["loss/train"] <= self._limit
        )
        if self.diverged:
            trainer.should_stop = True
            return
        for tag, value in metrics.items():
            self.history.setdefault(tag, []).append(value)
        if isinstance(trainer.logger, TensorBoardLogger) and trainer.is_global_zero:
            trainer.logger.log_metrics(metrics, epoch)
            log_histograms(trainer.logger, self.model, epoch)
        self._on_epoch()


class StrengthTrace(Callback):
    """Each term's λ by step, as `Auto` finds it."""

    def __init__(self, regularizer: Regularize) -> None:
        self.regularizer = regularizer
        self.steps: list[int] = []
        self.strengths: dict[str, list[float]] = {}

    def on_train_batch_end(self, trainer: Trainer, *others: Any) -> None:
        handle = self.regularizer.handles[0]
        every = max(1, min(trainer.estimated_stepping_batches, 1e4) // _TRACED_STEPS)
        if not self.steps or handle.step >= self.steps[-1] + every:
            self.steps.append(handle.step)
            for key, value in handle.metrics().items():
                if key.endswith("/strength"):
                    self.strengths.setdefault(key.removesuffix("/strength"), []).append(value)


def record(arm: Arm, seed: int, curves: Curves, trace: StrengthTrace | None, settings: Settings) -> Run:
    history = curves.history

    def at(index: int | None) -> dict[str, float | None]:
        kinds = ("loss", "accuracy", "monitor") if settings.monitor else ("loss", "accuracy")
        tags = [(kind, split) for kind in kinds for split in ("train", "val", "test")]
        series = {f"{split}_{kind}": history.get(f"{kind}/{split}") for kind, split in tags}
        return {key: None if index is None or not values else values[index] for key, values in series.items()}

    scores = history.get("monitor/val" if settings.monitor else "loss/val", [])
    best = scores.index((max if settings.monitor_mode == "max" else min)(scores)) if scores else None
    run = {
        "arm": arm.name,
        "seed": seed,
        "strength": trace.regularizer.handles[0].strength if trace else arm.strength,
        "status": "diverged" if curves.diverged else "finished",
        "epochs": len(scores),
        **at(None if curves.diverged else -1),
        "sparsity": None if curves.diverged else torchreg.sparsity(curves.model),
        "best": None if best is None else {"epoch": best + 1, **at(best)},
        "history": history,
    }
    return run | {"auto": {"steps": trace.steps, "strengths": trace.strengths}} if trace else run
