"""What is kept of a run: its curves, and its record in results.json."""

import math
from collections.abc import Callable
from typing import Any, Literal

from lightning import Callback, LightningModule, Trainer
from torch import nn

import torchreg
from torchreg.lightning import Constrain, KeepBest, Regularize

from ..data.problem import BaseProblem
from ..results.verdict import Score
from ..results.winner import Weights, snapshot
from .arms import Arm
from .events import EpochLogger, log_histograms
from .measures import Evaluation, measure_all

Run = dict[str, Any]

_BLOW_UP = 1e6  # a training loss this many times its start has diverged, finite or not
_TRACED_STEPS, _HISTOGRAMS = 100, 20
_OURS = ("penalty", "constraint")


class Recorder(Callback):
    """Measures each epoch. If it `keeps` "best" or "last", it has the weights of that epoch."""

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[list[str]], Evaluation],
        splits: list[str],
        score: Score,
        on_epoch: Callable[[], None],
        keeps: Literal["best", "last"] | None,
        callback: Regularize | Constrain | KeepBest | None,
    ) -> None:
        self.model, self._evaluate, self._splits, self._on_epoch = model, evaluate, splits, on_epoch
        self._score, self._keeps, self._callback = score, keeps, callback
        self.history: dict[str, list[float]] = {}
        self.diverged = False
        self.epochs = self.best_epoch = 0
        self.best = self.last = Evaluation({}, {})
        self.weights: Weights | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._limit = _BLOW_UP * abs(self._evaluate(["train"]).metrics["loss/train"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = (evaluation := self._evaluate(self._splits)).metrics
        self.diverged = not (
            all(map(math.isfinite, metrics.values())) and metrics["loss/train"] <= self._limit
        )
        if self.diverged:
            trainer.should_stop, self.last = True, Evaluation({}, {})
            return
        self.epochs, self.last, tag = self.epochs + 1, evaluation, f"{self._score.kind}/val"
        if self.epochs == 1 or self._score.sign * (metrics[tag] - self.best.metrics[tag]) < 0:
            self.best_epoch, self.best = self.epochs, evaluation
        if self._keeps == "last" or (self._keeps == "best" and self.best is evaluation):
            self.weights = snapshot(self.model)
        own = {key: value for key, value in trainer.callback_metrics.items() if not key.startswith(_OURS)}
        own = {
            f"logged/{key}": value for key, value in own.items() if value.numel() == 1 and value.isfinite()
        }
        for tag, value in (metrics | own).items():
            self.history.setdefault(tag, []).append(float(value))
        if isinstance(trainer.logger, EpochLogger):
            for tag, value in (metrics | own | self._penalty_metrics()).items():
                trainer.logger.experiment.add_scalar(tag.removeprefix("logged/"), value, self.epochs)
            if self.epochs % max(1, (trainer.max_epochs or 0) // _HISTOGRAMS) == 0:
                log_histograms(trainer.logger, self.model, self.epochs)
        self._on_epoch()

    def _penalty_metrics(self) -> dict[str, float]:
        if not (isinstance(self._callback, Regularize | Constrain) and self._callback.handles):
            return {}
        prefix = "constraint" if isinstance(self._callback, Constrain) else "penalty"
        found = self._callback.handles[0].metrics()
        if getattr(self._callback, "mode", "") == "decoupled" or self._callback.penalty is None:
            # Nothing is added to the loss.
            found = {key: value for key, value in found.items() if not key.endswith("/value")}
        found["weight_norm"] = torchreg.L2()([p.detach() for p in self.model.parameters()]).sqrt().item()
        return {f"{prefix}/{key}": value for key, value in found.items()}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """With `keep_best`, the run's result is the model that it leaves."""
        if (
            self._callback is not None
            and self._callback.keep_best
            and self._callback.handles
            and not self.diverged
        ):
            (handle := self._callback.handles[0]).load_best()
            kept = handle.state_dict()["best"]["kept"]
            self.best = self.last = self._evaluate(self._splits)
            self.best_epoch = math.ceil(self.epochs * kept["step"] / handle.step) if kept else self.epochs
            self.weights = snapshot(self.model) if self._keeps else None


class StrengthTrace(Callback):
    """Each term's λ by step, as `Auto` finds it."""

    def __init__(self, regularizer: Regularize) -> None:
        self.regularizer = regularizer
        self.steps: list[int] = []
        self.strengths: dict[str, list[float]] = {}

    def on_train_batch_end(self, trainer: Trainer, *others: Any) -> None:
        if not self.regularizer.handles:  # its weights are still frozen
            return
        handle = self.regularizer.handles[0]
        every = max(1, min(trainer.estimated_stepping_batches, 1e4) // _TRACED_STEPS)
        if not self.steps or handle.step >= self.steps[-1] + every:
            self.steps.append(handle.step)
            for key, value in handle.metrics().items():
                if key.endswith("/strength"):
                    self.strengths.setdefault(key.removesuffix("/strength"), []).append(value)


def record(arm: Arm, seed: int, curves: Recorder, trace: StrengthTrace | None, problem: BaseProblem) -> Run:
    def scores(evaluation: Evaluation) -> dict[str, float | None]:
        kinds = ("loss", "accuracy", "monitor") if problem.settings.monitor else ("loss", "accuracy")
        tags = [(kind, split) for kind in kinds for split in ("train", "val", "test")]
        found = {f"{split}_{kind}": evaluation.metrics.get(f"{kind}/{split}") for kind, split in tags}
        return found | measure_all(problem.task, evaluation.predictions)

    run = {
        "arm": arm.name,
        "seed": seed,
        "strength": trace.regularizer.handles[0].strength if trace and trace.steps else arm.strength,
        "status": "diverged" if curves.diverged else "finished",
        "epochs": curves.epochs,
        **scores(curves.last),
        "sparsity": None if curves.diverged else torchreg.sparsity(curves.model),
        "best": {"epoch": curves.best_epoch, **scores(curves.best)} if curves.epochs else None,
        "history": curves.history,
    }
    return run | {"auto": {"steps": trace.steps, "strengths": trace.strengths}} if trace else run
