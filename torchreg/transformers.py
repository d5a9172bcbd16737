"""Callbacks for the Hugging Face Trainer. `import torchreg` does not import them."""

from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ._core.checks import State, check_choice
from ._core.model.selection import Patterns
from ._core.optimizers.wrappers import unwrap_optimizer
from ._core.tensors import is_sharded
from .hooks.controller import Schedule
from .penalties.activity import check_on_tensors
from .penalties.base import Penalty
from .penalties.shrinkage import L2
from .trainers import transformers_state as stored
from .trainers.callbacks import Constraining, Core, Drawing, Regularizing
from .trainers.transformers_host import OutputTerm, TrainerHost, running_trainer

__all__ = ["Constrain", "Curves", "Regularize"]

_attached: "WeakSet[_Adapter]" = WeakSet()  # the Trainer tells no callback of Ctrl-C or an error


class _Adapter(Core, TrainerCallback):
    """Its state travels in the optimizer's, which every way of saving a checkpoint writes.

    The Trainer's own store for callbacks is JSON, which cannot take masks or reference weights.
    """

    _OPTIMIZERS = 1

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        trainer, checkpoint = running_trainer()
        callbacks = trainer.callback_handler.callbacks
        # First in line, so that every reporter sees what `on_log` adds.
        trainer.callback_handler.callbacks = sorted(callbacks, key=lambda each: not isinstance(each, Core))
        for each in callbacks:
            if isinstance(each, Core):
                each._find_label(callbacks)
        optimizer = unwrap_optimizer(parts["optimizer"]).core
        for other in [other for other in _attached if other is self or other not in callbacks]:
            if other is self or any(hook.optimizer is optimizer for hook in other._hooks().values()):
                other._remove_all()
        group, in_file = optimizer.param_groups[0], stored.states_in(checkpoint)
        saved = group.pop(self._key, None) or in_file.get(str(self._label))
        if state.global_step and not saved:
            self._refuse_lost_state([*group, *(f"torchreg[{label}]" for label in in_file)], callbacks)
        self._off_target_at = -1
        self._start(trainer, parts["optimizer"], {"0": saved} if saved else {})
        _attached.add(self)
        self._act(False)
        # Such checkpoints have no optimizer state, or one that only keeps what it knows.
        self._needs_file = args.save_only_model or any(map(is_sharded, parts["model"].parameters()))
        self._folder = trainer._get_output_dir(getattr(trainer, "_trial", None))
        if self._handles and not self._needs_file:
            hook = optimizer.register_state_dict_post_hook(
                partial(stored.with_state, self._key, self._hooks()[0])
            )
            self._hooks()[0].on_removal.append(hook.remove)

    def _start(self, trainer: Trainer, optimizer: Optimizer, saved: State) -> None:
        self._attach_all([optimizer], TrainerHost(trainer), saved)

    def _act(self, is_acting: bool) -> None:
        """Only within the Trainer's own steps, so that an interrupted run leaves nothing at work."""
        for hook in self._hooks().values():
            hook.skips_batch = not is_acting

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._act(True)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._act(False)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self in _attached and (best := self._best()):
            best.check()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self in _attached and "loss" in parts["logs"]:
            parts["logs"].update(values := self._metrics(0))
            state.log_history[-1].update(values)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: object
    ) -> None:
        folder = Path(self._folder, f"checkpoint-{state.global_step}")
        if args.load_best_model_at_end:
            self._forget_a_dense_best(state)
        for own in self._states().values() if self._needs_file else ():  # on every rank
            if args.should_save and folder.is_dir():
                stored.add_state(folder, str(self._label), own)

    def _forget_a_dense_best(self, state: TrainerState) -> None:
        """A checkpoint from before the target was reached must not be loaded at the end."""
        if not all(hook.limits().are_met for hook in self._hooks().values()):
            self._off_target_at = state.global_step
        if (state.best_global_step or 0) <= self._off_target_at:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self in _attached and (best := self._best()):
            best.check_last()
            best.load()
        self._finish(prints=state.is_world_process_zero)

    def _remove_all(self) -> None:
        super()._remove_all()
        _attached.discard(self)


class Regularize(Regularizing, _Adapter):
    """`torchreg.attach` as a callback. It logs beside the loss, and its state is part of each checkpoint.

    Args:
        penalty: What to add to the loss. Without one, this is `torchreg.regularize`, which chooses.
        mode: "gradient", "decoupled" or "proximal", as in `attach`.
        schedule: Multiplies the strength. `Auto()` takes the first evaluation set and the Trainer's loss.
        precondition: As in `attach`.
        compile: As in `attach`.
        cautious: As in `attach`.
        keep_best: Ends `train` on the best of the weights and of their running average, as in `regularize`.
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
            optimizer_index=optimizer_index,
            name=name,
            verbose=verbose,
        )
        self.outputs, self.per = outputs, check_choice("per", per, ("example", "token"))

    def _start(self, trainer: Trainer, optimizer: Optimizer, saved: State) -> None:
        if self.outputs is None or self.keep_best:
            super()._start(trainer, optimizer, saved)
        if self.outputs is not None and self.penalty is not None:
            self._term = OutputTerm(trainer, self.penalty, self.outputs, self.per)

    def _on_weights(self) -> Penalty | None:
        return self.penalty if self.outputs is None else L2(0.0)  # a handle for `keep_best` alone

    def _act(self, is_acting: bool) -> None:
        super()._act(is_acting)
        if self._term is not None:
            self._term.is_acting = is_acting

    def _metrics(self, index: int) -> dict[str, float]:
        if self._term is None:
            return super()._metrics(index)
        return {f"{self._label}/{type(self.penalty).__name__}/value": float(self._term.value)}

    def _remove_all(self) -> None:
        super()._remove_all()
        if term := vars(self).pop("_term", None):
            term.close()

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_term": None}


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
        log_dir: "auto" is `runs` in the Trainer's `output_dir`. With None, nothing is written.
        loss: `loss(model, batch)`. By default, the Trainer's.
        test: Batches of a third split.
        verbose: Prints `report()` when training ends.

    Raises:
        ValueError: When training starts: as in `torchreg.Curves`, or there is no `eval_dataset`.
    """

    _is_training = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._saved, self._curves, self._is_training = stored.curves_in(state.log_history), None, True
        self._trainer = running_trainer()[0]

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if trainer := vars(self).pop("_trainer", None):  # now `keep_best` has started
            self._start(
                TrainerHost(trainer), trainer.callback_handler.callbacks, Path(str(args.output_dir), "runs")
            )

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._is_training and self._curves is not None:
            self._log(state.global_step)
            stored.add_point(state.log_history, self._curves._points[-1])

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if args.eval_strategy == "no" or control.should_training_stop:
            self.on_evaluate(args, state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._is_training = False
        self._finish(prints=state.is_world_process_zero)
