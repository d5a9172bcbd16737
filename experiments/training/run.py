"""One run of one arm, through Lightning."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from torchreg.lightning import Curves

from ..data.problem import BaseProblem
from ..data.splits import Problem, Splits
from ..errors import UserError
from ..results.winner import keep_candidate
from .arms import Arm
from .events import QUIET, EpochLogger, Logger, fit
from .learner import Learner, predictions_of
from .measures import measure_all
from .models import add_dropout, build_model, has_own_steps
from .records import Epoch, Recorder, Run


def train(
    problem: BaseProblem,
    arm: Arm,
    seed: int,
    options: dict[str, Any],
    folder: Path | None,
    on_epoch: Callable[[], None],
) -> Run:
    """Without a folder this is a tuning trial, which keeps nothing and never sees the test set."""
    fitting, settings = _Fitting(problem, arm, seed, options, has_test=folder is not None), problem.settings
    recorder, progress = fitting.recorder, LambdaCallback(on_train_epoch_end=lambda *_: on_epoch())
    logger = None if folder is None else EpochLogger(folder)
    with fitting.fitted(progress, logger):
        run = recorder.record(seed, fitting.scores)
    if logger is not None:
        # The user's own module has its own rate.
        keys = ["data", "model", "epochs"] + ([] if fitting.module is fitting.model else ["lr"])
        logger.log_outcome(run, {key: getattr(settings, key) for key in keys})
    ranked = recorder.last if arm.has_a_goal else recorder.best
    if folder and ranked and seed == settings.seeds[0] and fitting.trainer.is_global_zero:
        keep_candidate(folder, ranked.weights)
    return run


def try_arm(problem: BaseProblem, arm: Arm, options: dict[str, Any]) -> nn.Module:
    """It attaches the arm. A module with its own steps takes one, since only that shows what they allow."""
    alone = {key: value for key, value in options.items() if key not in ("strategy", "num_nodes", "devices")}
    brief = {"limit_val_batches": 1, "check_val_every_n_epoch": 1, "min_epochs": None, "min_steps": None}
    fitting = _Fitting(problem, arm, 0, alone | brief, has_test=False)
    when = "on_train_batch_end" if fitting.module is fitting.model else "on_train_start"
    stop = LambdaCallback(**{when: lambda trainer, *others: setattr(trainer, "should_stop", True)})
    with warnings.catch_warnings(action="ignore"), fitting.fitted(stop):  # the real run will warn
        fitting.module.trainer = None
    return fitting.model


class _Fitting:
    """A module, a data module, callbacks and a fit."""

    def __init__(
        self, problem: BaseProblem, arm: Arm, seed: int, options: dict[str, Any], has_test: bool
    ) -> None:
        model, settings, loss = ready_model(problem, seed), problem.settings, None
        data: Any = problem.splits(seed)
        if arm.spec.get("dropout"):
            add_dropout(model, arm.spec["dropout"])
        self.module: LightningModule
        if isinstance(model, LightningModule) and has_own_steps(model):
            self.module, self._monitor = model, settings.monitor
            loss = _training_loss if model.automatic_optimization else None
            if self._monitor and not is_overridden("validation_step", model):
                raise UserError(f"--monitor needs a validation_step, and {type(model).__name__} has none.")
        else:
            self.module = learner = Learner(model, data, arm.spec.get("label_smoothing", 0.0))
            self._monitor = settings.monitor and learner.monitor
        self.model, self._arm, self._problem, self._data = model, arm, problem, data
        self._splits = ["val", "test"] if has_test else ["val"]
        self.callback = arm.callback(model, prefix="" if self.module is model else "model.")
        test = data.evaluation_batches("test") if has_test else None
        is_plain = isinstance(data, Splits) and "limit_train_batches" not in options
        # In larger batches, but enough of them for Curves to see the spread of their losses.
        train = data.evaluation_batches("train", parts=4) if is_plain else None
        self.curves = Curves(None, loss=loss, train=train, test=test, verbose=False)
        own = {"log_every_n_steps": 0, "use_distributed_sampler": False} if isinstance(data, Splits) else {}
        own |= {"max_epochs": settings.epochs, "num_sanity_val_steps": 0}
        self._options: dict[str, Any] = QUIET | own | options
        sign = -1 if settings.monitor_mode == "max" else 1
        self.recorder = Recorder(arm, model, self.curves, self.callback, self._monitor, sign)

    @contextmanager
    def fitted(self, watcher: Callback, logger: Logger | None = None) -> Iterator[None]:
        callbacks, options = [self.callback, self.curves, watcher, self.recorder], self._options
        if self._monitor and self._arm.keeps_best:  # it writes nothing, and tells keep_best what to choose by
            mode = self._problem.settings.monitor_mode or "min"
            callbacks.append(ModelCheckpoint(monitor=self._monitor, mode=mode, save_top_k=0))
            options = options | {"enable_checkpointing": True}
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            # A module's own callbacks and logging may need one, though this run keeps nothing.
            used = logger or (self.module is self.model and Logger(Path(scratch)))
            self.trainer = Trainer(logger=used, callbacks=list(filter(None, callbacks)), **options)
            fit(self.trainer, self.module, datamodule=self._data)
            built = {"setup": lambda stage: None, "configure_model": lambda: None}  # they add layers
            vars(self.module).update(built)
            yield
            del self.module.setup, self.module.configure_model

    def scores(self, epoch: Epoch | None) -> Run:
        """Those of its curves, and the measures that cost too much to take in each epoch."""
        metrics, predictions = dict(epoch.metrics) if epoch else {}, {}
        for split in self._splits if epoch and epoch.weights else ():
            self.model.load_state_dict(epoch.weights)  # type: ignore[union-attr]
            data = copy.copy(self._data)
            data.val_dataloader = data.predict_dataloader = partial(data.evaluation_batches, split)
            if isinstance(self.module, Learner):
                batches: Any = self.trainer.predict(self.module, datamodule=data)
                predictions[split] = predictions_of(self._data, *map(torch.cat, zip(*batches, strict=True)))
            if self._monitor:
                logged = self.trainer.validate(self.module, datamodule=data, verbose=False)
                metrics[f"monitor/{split}"] = logged[0][self._monitor]
        kinds = ("loss", "accuracy", "monitor") if self._monitor else ("loss", "accuracy")
        pairs = product(kinds, ("train", "val", "test"))
        found = {f"{split}_{kind}": metrics.get(f"{kind}/{split}") for kind, split in pairs}
        return found | measure_all(self._problem.task, predictions)


def _training_loss(module: LightningModule, batch: object) -> object:
    takes_an_index = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(*((batch, 0) if takes_an_index else (batch,)))
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return math.nan if loss is None else loss


def ready_model(problem: BaseProblem, seed: int) -> nn.Module:
    model = build_model(problem, seed)
    if isinstance(problem, Problem) and any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            model(problem.example[0])
    return model
