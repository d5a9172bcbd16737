"""What a Lightning trainer has declared, and a run of its validation loop that leaves no trace."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities import CombinedLoader

from .._core.batches import copied, examples_in, has_rows, rows_of, tensors_in
from .._core.evaluation import Evaluator, Loss
from .._core.model.preserve import own_attributes, restore_later
from .._core.model.running import own_randomness
from ..validation.reading import batches_of, check_batches, left_as_it_was, reading
from . import lightning_features as features
from . import lightning_loss as losses
from .host import Host, Monitor, TrainerLoss
from .lightning_logger import ScratchLogger
from .lightning_loss import Logged, Place

_START_HOOKS = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
_END_HOOKS = ("on_validation_epoch_end", "on_validation_end")
_TOO_EARLY = (
    "torchreg runs validation_step before the module's on_train_start, as the sanity check does. Set what it "
    "needs in __init__, setup or on_fit_start."
)


class _Loaders(NamedTuple):
    """Loaders that a trainer reads in turn or together, each up to its limit."""

    combined: Any
    limits: list[float]

    @property
    def places(self) -> list[Place]:
        count = len(self.combined.flattened) if self.combined._mode == "sequential" else 1
        return [Place(number, count > 1) for number in range(count)]

    def batches(self, number: int = 0) -> Iterable[object]:
        loaders = self.combined.flattened
        for loader in loaders:
            check_batches("A loader", loader)
        if self.combined._mode == "sequential" or self.combined.iterables is loaders[0]:
            return _limited(loaders[number], self.limits[number])
        return _Together(*self)


class _Together:
    def __init__(self, combined: Any, limits: list[float]) -> None:
        self.loaders, self._combined, self._limits = combined.flattened, combined, limits

    def own(self) -> CombinedLoader:
        """The trainer's own is in the middle of a pass."""
        combined = CombinedLoader(self._combined.iterables, self._combined._mode)
        combined.limits = self._limits
        return combined

    def __iter__(self) -> Iterator[object]:
        return (batch for batch, *_ in self.own())


class _InTurn:
    def __init__(self, loaders: list[Any], limit: int | None = None) -> None:
        self.loaders, self._limit = loaders, limit

    def __iter__(self) -> Iterator[object]:
        return islice(chain.from_iterable(map(batches_of, self.loaders)), self._limit)


def _limited(loader: Any, limit: float) -> Iterable[object]:
    return loader if limit >= (sized_len(loader) or math.inf) else _InTurn([loader], int(limit))


class LightningHost(Host):
    def __init__(self, module: LightningModule) -> None:
        trainer = self._trainer = module.trainer
        super().__init__(trainer.strategy.model or module)
        self._module, self.hints, self._place = module, features.hints(trainer), Place()
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._uses_training_step = False
        self._needs_end_hooks = True  # to read the monitor; they may also plot, upload or write files
        self._loaders: _Loaders | None = None
        self._logged: dict[Place, Logged] = {}
        self.saver: Any = next(filter(features.monitor_of, features.find(trainer, "ModelCheckpoint")), None)
        self.monitor = features.monitor_of(self.saver)
        self.earlier_best: str | None = self.saver and self.saver.best_model_path  # of an earlier run
        self.may_swap_weights = any(map(self.defines, ("on_validation_end", "on_validation_model_train")))

    @property
    def step(self) -> int:
        return self._trainer.global_step

    def best_so_far(self) -> Any:
        return self.saver and self.saver.best_model_score

    def tag(self, name: str) -> str | None:
        return None if (tag := losses.tag_of(name)) == "loss" else tag

    def note_validation(self) -> None:
        if self._loaders is not None and self._loaders.combined is not self._loop._combined_loader:
            self._loaders = None
            self.read_again()
        self.note_results(_results_of(self._loop))
        if self.monitor and self.monitor.name in _results_of(self._loop, "on_validation_epoch_end"):
            self._needs_end_hooks = True

    def _validation_loaders(self) -> _Loaders:
        if self._loaders is not None:
            return self._loaders
        loop, source = self._loop, self._loop._data_source
        with own_randomness(0, self._module.device):
            if loop._combined_loader is None and source.is_defined():  # the trainer has not validated yet
                with self._own_loop() as loop:
                    loop.setup_data()
            if loop._combined_loader is not None:
                self._loaders = _Loaders(loop._combined_loader, loop._max_batches)
            elif source.is_defined() and (given := source.dataloader()):  # it never will
                combined = given if hasattr(given, "flattened") else CombinedLoader(given, "sequential")
                self._loaders = _Loaders(combined, [math.inf] * len(combined.flattened))
            else:
                raise ValueError(
                    "This callback needs validation data. Pass val_dataloaders, or define val_dataloader."
                )
        return self._loaders

    def validation_data(self) -> Iterable[object]:
        return self._validation_loaders().batches(self._place.number)

    def training_data(self) -> Iterable[object]:
        """Of several loaders that training reads together, those whose batches validation can take."""
        combined: Any = self._trainer.fit_loop._combined_loader
        together = _Loaders(combined, combined.limits).batches()
        if not isinstance(together, _Together) or self._uses_training_step:
            return together
        form = self._form(self.validation_data())
        if self._form(together) == form:
            return together
        loaders = map(_limited, combined.flattened, combined.limits)
        alike = [each for each in loaders if self._form(each) == form]
        if not alike:
            raise ValueError("No training loader has batches like validation's, so no one loss fits both.")
        return _InTurn(alike)

    def _first(self, data: Iterable[object]) -> object:
        with own_randomness(0, self._module.device), reading(data) as batches:
            return next(batches, None)

    def _form(self, data: Iterable[object]) -> object:
        return isinstance(batch := self._first(data), Mapping) and sorted(batch), len(tensors_in(batch))

    def loss(self, given: Loss | str | None, needs_gradient: bool) -> TrainerLoss:
        trainer, key = self._trainer, None
        monitors = features.monitors(trainer)
        if isinstance(given, str) and not self.defines("validation_step"):
            raise ValueError(f"loss is {given!r}, but the module has no validation_step to log it.")
        if callable(given):
            return TrainerLoss(partial(losses.own_loss, given, self._place), None)
        if self.defines("validation_step"):
            place = self._place = self._place_of([given] if given else [each.name for each in monitors])
            logged = self._first_values(place)
            lower, higher = ([each.name for each in monitors if each.sign == sign] for sign in (-1, 1))
            if given:
                key = losses.named_loss(given, logged, place, needs_gradient)
            else:
                key = losses.declared_loss(logged, place, lower, higher, needs_gradient)
            self._settle_monitor(logged)
        sign = -1 if any(each.param_groups[0].get("maximize") for each in trainer.optimizers[:1]) else 1
        if key is None:
            losses.check_training_step(self._module)
            self._uses_training_step = True
            return TrainerLoss(partial(losses.training_loss, sign, self._place), "the loss of training_step")
        sign = sign if key == losses.RETURNED else 1
        return TrainerLoss(partial(losses.validation_loss, key, sign, self._place), key)

    def defines(self, method: str) -> bool:
        """By the class that defines it, since pytorch_lightning has its own base class."""
        owner = getattr(getattr(self._module, method), "__qualname__", "")
        return owner != getattr(LightningModule, method).__qualname__

    def _settle_monitor(self, logged: Logged) -> None:
        """With no monitored checkpoint, early stopping tells the user's measure, if a batch logs it."""
        stoppers = filter(None, map(features.monitor_of, features.find(self._trainer, "EarlyStopping")))
        logged_stoppers = (each for each in stoppers if logged.key_of(each.name, self._place))
        if monitor := self.monitor or next(logged_stoppers, None):
            self.monitor = Monitor(logged.key_of(monitor.name, self._place) or monitor.name, monitor.sign)
            # An end hook may have to undo what a start hook did.
            has_start_hooks = any(map(self.defines, _START_HOOKS))
            self._needs_end_hooks = has_start_hooks or self.monitor.name not in logged.values

    def _place_of(self, names: list[str]) -> Place:
        """The loader on which the first of these is logged, or else the first loader."""
        places = self._validation_loaders().places
        found = (place for name in names for place in places if self._first_values(place).key_of(name, place))
        return next(found, places[0])

    def _first_values(self, place: Place) -> Logged:
        """What validation_step logs for a few rows, with a graph to tell what can be differentiated."""
        if place not in self._logged:
            batch = self._first(self._validation_loaders().batches(place.number))
            if batch is None:
                raise ValueError("The validation data is empty. Pass a loader with at least one batch.")
            run = partial(losses.validation_values, place)
            with Evaluator(self.model, run, "The callback").without_trace(), torch.enable_grad():
                try:
                    self._logged[place] = _for_a_few_rows(partial(run, self._module), batch)
                except (AttributeError, LookupError, TypeError) as error:
                    error.add_note(_TOO_EARLY)
                    raise
        return self._logged[place]

    @contextmanager
    def _own_loop(self) -> Iterator[Any]:
        """A validation loop like the trainer's, within which the trainer has no callbacks and no loggers."""
        trainer: Any = self._trainer
        with ExitStack() as undo:
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            parts = trainer, trainer.state, trainer.strategy, trainer.fit_loop.epoch_loop, *schedulers
            undo.enter_context(own_attributes(*parts))
            for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
                restore_later(group, undo)  # under manual optimisation, a hook may step a scheduler
            trainer.callbacks, trainer.loggers = [], list(map(ScratchLogger, trainer.loggers))
            trainer.profiler, trainer.strategy.model = PassThroughProfiler(), self._module  # without DDP
            real, own = trainer._logger_connector, type(trainer._logger_connector)(trainer)
            # A hook may read what training has logged. The public properties would compute more.
            own._callback_metrics.update(real._callback_metrics)
            own._logged_metrics.update(real._logged_metrics)
            trainer._logger_connector = own
            trainer.validating = True
            loop = type(self._loop)(trainer, self._loop._trainer_fn, self._loop._stage, False, False)
            loop._data_source, trainer.fit_loop.epoch_loop.val_loop = self._loop._data_source, loop
            yield loop

    def validate(self) -> Mapping[str, object]:
        combined, limits = self._validation_loaders()
        with left_as_it_was(combined.flattened), self._own_loop() as loop, redirect_stdout(io.StringIO()):
            losses.reset_metrics(self._module)
            if not self._needs_end_hooks:  # the caller puts the module's attributes back
                vars(self._module).update(dict.fromkeys(_END_HOOKS, lambda: None))
            loop._combined_loader = _Together(combined, limits).own()
            loop._max_batches, loop._last_val_dl_reload_epoch = limits, self._trainer.current_epoch
            earlier = dict(self._trainer.callback_metrics)
            loop.run()
            return {k: v for k, v in self._trainer.callback_metrics.items() if v is not earlier.get(k)}


def _results_of(loop: Any, hook: str | None = None) -> dict[str, object]:
    """Those of the trainer's metrics that this loop has logged, or only this hook of it."""
    logged = (result.meta for result in loop._results.values())
    metas = [(meta, meta.dataloader_idx) for meta in logged if hook in (None, meta.fx)]
    keys = {Place(i or 0, meta.add_dataloader_idx and i is not None).key(meta.name) for meta, i in metas}
    return {key: value for key, value in loop.trainer.callback_metrics.items() if key in keys}


def _for_a_few_rows(run: Callable[[object], Logged], batch: object) -> Logged:
    if has_rows(batch) and (examples_in(batch) or 0) > 2:
        with suppress(RuntimeError, ValueError, LookupError, AssertionError):  # a real fault comes again
            return run(rows_of(batch, range(2)))
    return run(copied(batch))
