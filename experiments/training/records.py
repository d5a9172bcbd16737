"""What is kept of a run: its curves, and its record in results.json."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer
from torch import nn

import torchreg
from torchreg.lightning import Constrain, Curves, KeepBest, Regularize

from ..data.examples import listed
from ..errors import UserError
from ..results.winner import Weights, snapshot
from .arms import Arm
from .events import EpochLogger, log_histograms
from .learner import Learner

Run = dict[str, Any]

_BLOW_UP = 1e6  # a training loss this many times its start has diverged, finite or not
_TRACED_STEPS, _HISTOGRAMS = 100, 20
_OURS = ("penalty", "constraint")


class Epoch(NamedTuple):
    number: int
    metrics: dict[str, float]  # by "<kind>/<split>"
    weights: Weights
    has_acted: bool  # whether the arm's penalty had


@dataclass(eq=False)
class Recorder(Callback):
    """Notes each epoch's point of the curves, the weights of the best epoch, and the λ that `Auto` finds."""

    arm: Arm
    model: nn.Module
    curves: Curves
    callback: Regularize | Constrain | KeepBest | None
    monitor: str | None
    sign: int  # makes a better score the lower one

    def __post_init__(self) -> None:
        self.history: dict[str, list[float]] = {}
        self.diverged, self._of_training = False, set[str]()
        self.epochs, self._acted_at = 0, math.inf if self.arm.is_auto else 0
        self.best: Epoch | None = None
        self.last: Epoch | None = None
        self._trace: Run = {"steps": [], "strengths": {}}

    def _metrics(self, scores: dict[str, dict[str, float]]) -> dict[str, float]:
        return {
            f"{kind}/{short}": scores[split][kind]
            for kind in ("loss", "accuracy")
            for split, short in (("train", "train"), ("validation", "val"), ("test", "test"))
            if split in scores and kind in scores["train"]
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._limit = _BLOW_UP * abs(self.curves.measure()["train"]["loss"])

    def on_train_batch_end(self, trainer: Trainer, *others: Any) -> None:
        if not (self.arm.is_auto and self.callback and self.callback.handles):  # its weights may be frozen
            return
        handles, steps = self.callback.handles, self._trace["steps"]
        if self._acted_at == math.inf and any(handle.strength for handle in handles):
            self._acted_at = trainer.global_step
        every = max(1, min(trainer.estimated_stepping_batches, 1e4) // _TRACED_STEPS)
        if not steps or handles[0].step >= steps[-1] + every:
            steps.append(handles[0].step)
            for key, value in handles[0].metrics().items():
                if key.endswith("/strength"):
                    self._trace["strengths"].setdefault(key.removesuffix("/strength"), []).append(value)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        points, logged = self.curves.state_dict()["points"], trainer.callback_metrics
        is_validated = bool(points) and points[-1]["step"] == trainer.global_step
        metrics = self._metrics(points[-1]["scores"] if is_validated else self.curves.measure())
        if self.monitor and is_validated:
            if self.monitor not in logged:
                names = [name for name in logged if not (name.startswith(_OURS) or name in self._of_training)]
                logs = listed(names) or "nothing"
                raise UserError(f"validation_step does not log {self.monitor!r}. It logs: {logs}.")
            metrics["monitor/val"] = float(logged[self.monitor])
        self.diverged = not all(map(math.isfinite, metrics.values())) or metrics["loss/train"] > self._limit
        if self.diverged:
            trainer.should_stop, self.last = True, None
            return
        self.epochs += 1
        self.last = Epoch(self.epochs, metrics, {}, self._acted_at < trainer.global_step)
        if self.best is None or self._rank(self.last) < self._rank(self.best):
            self.best = self.last._replace(weights=snapshot(self.model))
        own = {} if isinstance(pl_module, Learner) else logged
        own = {f"logged/{k}": v for k, v in own.items() if v.numel() == 1 and not k.startswith(_OURS)}
        own = {key: value for key, value in own.items() if value.isfinite()}
        for tag, value in (metrics | own).items():
            self.history.setdefault(tag, []).append(float(value))
        if isinstance(trainer.logger, EpochLogger):
            for tag, value in (metrics | own | self._penalty_metrics()).items():
                trainer.logger.experiment.add_scalar(tag.removeprefix("logged/"), value, self.epochs)
            if self.epochs % max(1, (trainer.max_epochs or 0) // _HISTOGRAMS) == 0:
                log_histograms(trainer.logger, self.model, self.epochs)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._of_training = self._of_training or set(trainer.callback_metrics)

    def _rank(self, epoch: Epoch) -> tuple[bool, float]:
        """An epoch before the penalty began is the plain run's, so it counts only if there is no other."""
        value = epoch.metrics.get("monitor/val" if self.monitor else "loss/val")
        return not epoch.has_acted, math.inf if value is None else self.sign * value

    def _penalty_metrics(self) -> dict[str, float]:
        if not (isinstance(self.callback, Regularize | Constrain) and self.callback.handles):
            return {}
        prefix = "constraint" if isinstance(self.callback, Constrain) else "penalty"
        found = self.callback.handles[0].metrics()
        if getattr(self.callback, "mode", "") == "decoupled" or self.callback.penalty is None:
            # Nothing is added to the loss.
            found = {key: value for key, value in found.items() if not key.endswith("/value")}
        found["weight_norm"] = torchreg.L2()([p.detach() for p in self.model.parameters()]).sqrt().item()
        return {f"{prefix}/{key}": value for key, value in found.items()}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """With `keep_best`, the run's result is the model that it leaves."""
        if self.last is None:
            return
        if not (self.callback and self.callback.keep_best and self.callback.handles):
            self.last = self.last._replace(weights=snapshot(self.model))
            return
        (handle := self.callback.handles[0]).load_best()
        step = (handle.state_dict()["best"]["kept"] or {"step": handle.step})["step"]
        number, metrics = math.ceil(self.epochs * step / handle.step), self._metrics(self.curves.measure())
        self.best = self.last = Epoch(number, metrics, snapshot(self.model), self._acted_at < step)

    def record(self, seed: int, scores: Callable[[Epoch | None], Run]) -> Run:
        handles = self.callback.handles if self.callback and self._trace["steps"] else []
        best = self.best and {"epoch": self.best.number, "has_acted": self.best.has_acted} | scores(self.best)
        run = {
            "arm": self.arm.name,
            "seed": seed,
            "strength": handles[0].strength if handles else self.arm.strength,
            "status": "diverged" if self.diverged else "finished",
            "epochs": self.epochs,
            **scores(self.last),
            "sparsity": None if self.diverged else torchreg.sparsity(self.model),
            "best": best,
            "history": self.history,
            "verdict": self.curves.report(),
        }
        return run | {"auto": self._trace} if self.arm.is_auto else run
