"""The Hugging Face Trainer's hooks, for the callbacks that attach handles."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from .._core.checks import State
from .._core.optimizers.wrappers import unwrap_optimizer
from .._core.tensors import is_sharded
from . import transformers_state as stored
from .callbacks import Core
from .transformers_host import TrainerHost, running_trainer, wrap

_attached: "WeakSet[Adapter]" = WeakSet()


class Adapter(Core, TrainerCallback):
    """Its state travels in the optimizer's, which every way of saving a checkpoint writes.

    The Trainer's own store for callbacks is JSON, which cannot take masks or reference weights.
    """

    _OPTIMIZERS = 1
    _undo: Any = None  # of what it has done to the Trainer

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **parts: Any) -> None:
        trainer, checkpoint = running_trainer()
        callbacks = trainer.callback_handler.callbacks
        # First in line, so that every reporter sees what `on_log` adds.
        trainer.callback_handler.callbacks = sorted(callbacks, key=lambda each: not isinstance(each, Core))
        self._share_host(callbacks, lambda: TrainerHost(trainer))
        self._refuse_two_keepers(callbacks)
        for each in callbacks:
            if isinstance(each, Core):
                each._find_label(callbacks)
        optimizer = unwrap_optimizer(parts["optimizer"]).core
        for other in [other for other in _attached if other is self or other not in callbacks]:
            if other is self or any(hook.optimizer is optimizer for hook in other._hooks()):
                other._remove_all()
        group, in_file = optimizer.param_groups[0], stored.states_in(checkpoint)
        saved = group.pop(self._key, None) or in_file.get(str(self._label))
        if state.global_step and not saved:
            self._refuse_lost_state([*group, *(f"torchreg[{label}]" for label in in_file)], callbacks)
        self._off_target_at, self._undo = -1, ExitStack()
        self._start(trainer, parts["optimizer"], {"0": saved} if saved else {})
        _attached.add(self)
        self._act(False)
        # Such checkpoints have no optimizer state, or one that only keeps what it knows.
        self._needs_file = args.save_only_model or any(map(is_sharded, parts["model"].parameters()))
        if self._handles and not self._needs_file:
            with_state = partial(stored.with_state, self._key, self.handles[0])
            self._undo.callback(optimizer.register_state_dict_post_hook(with_state).remove)
        if self._best():
            wrap(self._undo, trainer, "_run_epoch", partial(self._run_epoch, trainer))

    def _start(self, trainer: Trainer, optimizer: Optimizer, saved: State) -> None:
        self._attach_all([optimizer], saved)

    def _run_epoch(
        self, trainer: Trainer, original: Callable[..., object], *args: object, **kwargs: object
    ) -> None:
        """The Trainer tells no callback of Ctrl-C or an error, and loads its best before `on_train_end`."""
        try:
            original(*args, **kwargs)
            if trainer.control.should_training_stop:
                self._settle()
        except BaseException:
            self._end(trainer.state)
            raise

    def _end(self, state: TrainerState) -> None:
        if self in _attached and (best := self._best()) and best.load():
            best.saved_at = self._host.save_as_best(best.value, best.kept_step)
        self._finish(prints=state.is_world_process_zero)

    def _act(self, is_acting: bool) -> None:
        """Only within the Trainer's own steps, so that an interrupted run leaves nothing at work."""
        for hook in self._hooks():
            hook.skips_batch = not is_acting

    def on_step_begin(self, *_: object, **parts: Any) -> None:
        self._before_a_batch()
        self._act(True)

    def on_step_end(self, *_: object, **parts: Any) -> None:
        self._act(False)

    def on_evaluate(self, *_: object, **parts: Any) -> None:
        if self in _attached and self._best() and self._host.note_evaluation(parts["metrics"]):
            self._take_results()

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, **parts: Any) -> None:
        if self in _attached and "loss" in parts["logs"]:
            parts["logs"].update(values := self._metrics(0))
            state.log_history[-1].update(values)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **parts: Any) -> None:
        folder = Path(self._host.folder, f"checkpoint-{state.global_step}")
        if args.load_best_model_at_end:
            self._forget_a_dense_best(state)
        for own in self._states().values() if self._needs_file else ():  # on every rank
            if args.should_save and folder.is_dir():
                stored.add_state(folder, str(self._label), own)

    def _forget_a_dense_best(self, state: TrainerState) -> None:
        """A checkpoint from before the target was reached must not be loaded at the end."""
        if not all(hook.limits().are_met for hook in self._hooks()):
            self._off_target_at = state.global_step
        if (state.best_global_step or 0) <= self._off_target_at:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **parts: Any) -> None:
        if self in _attached:
            self._settle()
        self._end(state)

    def _remove_all(self) -> None:
        super()._remove_all()
        _attached.discard(self)
        if self._undo is not None:
            self._undo.close()

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_undo": None, "_term": None}
