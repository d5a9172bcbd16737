"""What is kept of a run: its curves, and its record in results.json."""

import math
from collections.abc import Callable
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


class Recorder(Callback):
    """Notes each epoch's point of the curves, and keeps the weights of the best epoch."""

    def __init__(
        self,
        model: nn.Module,
        curves: Curves,
        callback: Regularize | Constrain | KeepBest | None,
        waits: bool,
        monitor: str | None,
        sign: int,
        on_epoch: Callable[[], None],
    ) -> None:
        """`waits` says that the penalty starts late. `sign` makes a better score the lower one."""
        self.model, self._curves, self._callback = model, curves, callback
        self._monitor, self._sign, self._on_epoch = monitor, sign, on_epoch
        self.history: dict[str, list[float]] = {}
        self.diverged, self._of_training = False, set[str]()
        self.epochs, self._acted_at = 0, math.inf if waits else 0
        self.best: Epoch | None = None
        self.last: Epoch | None = None

    def _metrics(self, scores: dict[str, dict[str, float]]) -> dict[str, float]:
        return {
            f"{kind}/{short}": scores[split][kind]
            for kind in ("loss", "accuracy")
            for split, short in (("train", "train"), ("validation", "val"), ("test", "test"))
            if split in scores and kind in scores["train"]
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._limit = _BLOW_UP * abs(self._curves.measure()["train"]["loss"])

    def on_train_batch_end(self, trainer: Trainer, *others: Any) -> None:
        if (
            self._acted_at == math.inf
            and self._callback
            and any(each.strength for each in self._callback.handles)
        ):
            self._acted_at = trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        points, logged = self._curves.state_dict()["points"], trainer.callback_metrics
        is_validated = bool(points) and points[-1]["step"] == trainer.global_step
        metrics = self._metrics(points[-1]["scores"] if is_validated else self._curves.measure())
        if self._monitor and is_validated:
            if self._monitor not in logged:
                names = listed(
                    [name for name in logged if not name.startswith(_OURS) and name not in self._of_training]
                )
                raise UserError(
                    f"validation_step does not log {self._monitor!r}. It logs: {names or 'nothing'}."
                )
            metrics["monitor/val"] = float(logged[self._monitor])
        self.diverged = not (
            all(map(math.isfinite, metrics.values())) and metrics["loss/train"] <= self._limit
        )
        if self.diverged:
            trainer.should_stop, self.last = True, None
            return
        self.epochs += 1
        self.last = Epoch(self.epochs, metrics, {}, self._acted_at < trainer.global_step)
        if self.best is None or self._rank(self.last) < self._rank(self.best):
            self.best = self.last._replace(weights=snapshot(self.model))
        is_own = not isinstance(pl_module, Learner)
        own = {key: value for key, value in logged.items() if is_own and not key.startswith(_OURS)}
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

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._of_training = self._of_training or set(trainer.callback_metrics)

    def _rank(self, epoch: Epoch) -> tuple[bool, float]:
        """An epoch before the penalty began is the plain run's, so it counts only if there is no other."""
        value = epoch.metrics.get("monitor/val" if self._monitor else "loss/val")
        return not epoch.has_acted, math.inf if value is None else self._sign * value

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
        if self.last is None:
            return
        if not (self._callback and self._callback.keep_best and self._callback.handles):
            self.last = self.last._replace(weights=snapshot(self.model))
            return
        (handle := self._callback.handles[0]).load_best()
        step = (handle.state_dict()["best"]["kept"] or {"step": handle.step})["step"]
        number, metrics = math.ceil(self.epochs * step / handle.step), self._metrics(self._curves.measure())
        self.best = self.last = Epoch(number, metrics, snapshot(self.model), self._acted_at < step)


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


def record(
    arm: Arm, seed: int, curves: Recorder, trace: StrengthTrace | None, scores: Callable[[Epoch | None], Run]
) -> Run:
    best = curves.best and {
        "epoch": curves.best.number,
        "has_acted": curves.best.has_acted,
        **scores(curves.best),
    }
    run = {
        "arm": arm.name,
        "seed": seed,
        "strength": trace.regularizer.handles[0].strength if trace and trace.steps else arm.strength,
        "status": "diverged" if curves.diverged else "finished",
        "epochs": curves.epochs,
        **scores(curves.last),
        "sparsity": None if curves.diverged else torchreg.sparsity(curves.model),
        "best": best,
        "history": curves.history,
    }
    return run | {"auto": {"steps": trace.steps, "strengths": trace.strengths}} if trace else run
