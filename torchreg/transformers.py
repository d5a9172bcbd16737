"""Callbacks for the Hugging Face Trainer. `import torchreg` does not import them."""

from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ._core.checks import State, check_choice
from ._core.evaluation import Loss
from ._core.handle import Handle
from ._core.model.selection import Patterns
from .hooks.controller import Schedule
from .penalties.activity import check_on_tensors
from .penalties.base import Penalty
from .trainers import transformers_state as stored
from .trainers.callbacks import Constraining, Keeping, Regularizing
from .trainers.drawing import Drawing
from .trainers.transformers_adapter import Adapter
from .trainers.transformers_host import TrainerHost, running_trainer
from .trainers.transformers_outputs import OutputTerm

__all__ = ["Constrain", "Curves", "KeepBest", "Regularize"]


class Regularize(Regularizing, Adapter):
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
        if self.outputs is None:
            super()._start(trainer, optimizer, saved)
        elif self.penalty is not None:
            if self.keep_best:  # release 0.3 stored the best weights with an idle penalty's state
                saved = {key: own | {"hook": "keep_best"} for key, own in saved.items()}
                self._attach_all([optimizer], saved)
            self._term = self._undo.enter_context(OutputTerm(trainer, self.penalty, self.outputs, self.per))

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


class KeepBest(Keeping, Adapter):
    """Ends `train` on the best of the weights and of their running average, also after Ctrl-C or an error.

    That model is `best_model_checkpoint` too, in a new folder beside the others. `metric_for_best_model`
    chooses it, or else the loss. Of several evaluation sets, that of this metric counts, or the first.

    Args:
        loss: `loss(model, batch)`. By default, the Trainer's.
        verbose: Prints `handle.report()` when training ends.

    Raises:
        ValueError: When training starts: as in `torchreg.keep_best`, or there is no `eval_dataset`.
    """


class Constrain(Constraining, Adapter):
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

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **parts: Any) -> None:
        trainer = running_trainer()[0]
        self._share_host(trainer.callback_handler.callbacks, lambda: TrainerHost(trainer))
        self._saved, self._curves = stored.curves_in(state.log_history), None
        self._start(str(Path(str(args.output_dir), "runs")), is_the_run_s_own=False)
        self._is_training = True

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, *_: object, **parts: Any) -> None:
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

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **parts: Any) -> None:
        self._is_training = False
        self._finish(prints=state.is_world_process_zero)
