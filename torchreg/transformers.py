"""Callbacks for the Hugging Face Trainer. `import torchreg` does not import them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ._core.checks import State, check_choice
from ._core.evaluation import Loss
from ._core.handle import Handle
from ._core.model.selection import Patterns
from ._core.optimizers.wrappers import unwrap_optimizer
from ._core.tensors import is_sharded
from .hooks.controller import Schedule
from .penalties.activity import check_on_tensors
from .penalties.base import Penalty
from .trainers import transformers_state as stored
from .trainers.callbacks import Constraining, Core, Keeping, Regularizing
from .trainers.drawing import Drawing
from .trainers.transformers_host import TrainerHost, running_trainer, wrap
from .trainers.transformers_outputs import OutputTerm

__all__ = ["Constrain", "Curves", "KeepBest", "Regularize"]

_attached: "WeakSet[_Adapter]" = WeakSet()


class _Adapter(Core, TrainerCallback):
    """Its state travels in the optimizer's, which every way of saving a checkpoint writes.

    The Trainer's own store for callbacks is JSON, which cannot take masks or reference weights.
    """

    _OPTIMIZERS = 1
    _undo: Any = None  # of what it has done to the Trainer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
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
        if self in _attached and (best := self._best()) and best.score is not None:
            best.load()
            best.saved_at = self._host.save_as_best(best.value, best.kept_step)
        self._finish(prints=state.is_world_process_zero)

    def _act(self, is_acting: bool) -> None:
        """Only within the Trainer's own steps, so that an interrupted run leaves nothing at work."""
        for hook in self._hooks():
            hook.skips_batch = not is_acting

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._take_the_trainer_s_best()
        self._act(True)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._act(False)
        if best := self._best():
            best.check_if_due()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self in _attached and self._best() and self._host.note_evaluation(parts["metrics"]):
            self._take_results()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self in _attached and "loss" in parts["logs"]:
            parts["logs"].update(values := self._metrics(0))
            state.log_history[-1].update(values)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: object
    ) -> None:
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

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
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


class Regularize(Regularizing, _Adapter):
    """`torchreg.attach` as a callback. It logs beside the loss, and its state is part of each checkpoint.

    Args:
        penalty: What to add to the loss. Without one, this is `torchreg.regularize`, which chooses.
        mode: "gradient", "decoupled" or "proximal", as in `attach`.
        schedule: Multiplies the strength. `Auto()` takes the Trainer's evaluation set and `loss`.
        precondition: As in `attach`.
        compile: As in `attach`.
        cautious: As in `attach`.
        keep_best: Also does what `KeepBest` does.
        loss: As in `KeepBest`.
        outputs: Puts the penalty on these modules' outputs, as `Activity` does, with the batch's
            `attention_mask`. It is a mean over the whole step, however that is split.
        per: With `outputs`: "token" or "example".
        optimizer_index: As in Lightning. The Trainer has only optimizer 0.
        name: The prefix of the logged values and the key in checkpoints; "penalty" by default.
        verbose: Prints `handle.report()` when training ends.

    Raises:
        ValueError: When training starts: as in `attach`.
    """

    _term: OutputTerm | None = None

    def __init__(
        self,
        penalty: Penalty | None = None,
        *,
        mode: str = "gradient",
        schedule: Schedule | None = None,
        precondition: bool = True,
        compile: bool = False,
        cautious: bool = False,
        keep_best: bool = False,
        loss: Loss | None = None,
        outputs: Patterns = None,
        per: str = "example",
        optimizer_index: int | None = None,
        name: str | None = None,
        verbose: bool = True,
    ) -> None:
        if outputs is not None:
            if penalty is None or mode != "gradient" or schedule is not None or compile:
                raise ValueError(
                    "outputs= adds a term to the loss. Pass a penalty, and no mode, schedule or compile."
                )
            check_on_tensors(penalty)
        super().__init__(
            penalty,
            mode=mode,
            schedule=schedule,
            precondition=precondition,
            compile=compile,
            cautious=cautious,
            keep_best=keep_best,
            loss=loss,
            optimizer_index=optimizer_index,
            name=name,
            verbose=verbose,
        )
        self.outputs, self.per = outputs, check_choice("per", per, ("example", "token"))

    def _start(self, trainer: Trainer, optimizer: Optimizer, saved: State) -> None:
        if self.outputs is None or self.penalty is None:
            return super()._start(trainer, optimizer, saved)
        if self.keep_best:  # release 0.3 stored the best weights with an idle penalty's state
            super()._start(
                trainer, optimizer, {key: own | {"hook": "keep_best"} for key, own in saved.items()}
            )
        self._term = self._undo.enter_context(OutputTerm(trainer, self.penalty, self.outputs, self.per))
        return None

    def _attach(self, optimizer: Optimizer) -> Handle:
        if self.outputs is None:
            return super()._attach(optimizer)
        return Handle(self._keeper(optimizer, self._host.validation(self.loss)))

    def _act(self, is_acting: bool) -> None:
        super()._act(is_acting)
        if self._term is not None:
            self._term.is_acting = is_acting

    def _metrics(self, index: int) -> dict[str, float]:
        if self._term is None:
            return super()._metrics(index)
        return {f"{self._label}/{type(self.penalty).__name__}/value": float(self._term.value)}


class KeepBest(Keeping, _Adapter):
    """Ends `train` on the best of the weights and of their running average, also after Ctrl-C or an error.

    That model is `best_model_checkpoint` too, in a new folder beside the others. `metric_for_best_model`
    chooses it, or else the loss. Of several evaluation sets, that of this metric counts, or the first.

    Args:
        loss: `loss(model, batch)`. By default, the Trainer's.
        verbose: Prints `handle.report()` when training ends.

    Raises:
        ValueError: When training starts: as in `torchreg.keep_best`, or there is no `eval_dataset`.
    """


class Constrain(Constraining, _Adapter):
    """`torchreg.constrain` as a callback. It logs beside the loss, and its state is part of each checkpoint.

    Args:
        penalty: What to keep under the bound.
        bound: The most that `penalty(model)` may be.
        per: As in `constrain`.
        equal: As in `constrain`.
        optimizer_index: As in Lightning. The Trainer has only optimizer 0.
        name: The prefix of the logged values and the key in checkpoints; "constraint" by default.
        verbose: Prints `handle.report()` when training ends.

    Raises:
        ValueError: When training starts: as in `constrain`.
    """


class Curves(Drawing, TrainerCallback):
    """`torchreg.Curves` on the Trainer's data and loss. It logs after each evaluation, or else each epoch.

    Args:
        log_dir: "auto" is `runs` in the Trainer's `output_dir`, then `runs-2`. With None, nothing is written.
        loss: `loss(model, batch)`. By default, the Trainer's.
        train: Batches for the train curve, such as some with no augmentation. By default, the trainer's.
        test: Batches of a third split.
        verbose: Prints `report()` when training ends.

    Raises:
        ValueError: When training starts: as in `torchreg.Curves`, or there is no `eval_dataset`.
    """

    _is_training = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        trainer = running_trainer()[0]
        self._share_host(trainer.callback_handler.callbacks, lambda: TrainerHost(trainer))
        self._saved, self._curves = stored.curves_in(state.log_history), None
        self._start(str(Path(str(args.output_dir), "runs")), is_the_run_s_own=False)
        self._is_training = True

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._is_training and self._host.note_evaluation(parts["metrics"]):
            self._store_a_point(state)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if args.eval_strategy == "no" or (control.should_training_stop and not control.should_evaluate):
            self._store_a_point(state)

    def _store_a_point(self, state: TrainerState) -> None:
        if self._log():
            stored.add_point(state.log_history, self._points()["points"][-1])

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._is_training = False
        self._finish(prints=state.is_world_process_zero)
