"""What the callbacks need of the Hugging Face Trainer: its data, its loss and its evaluation."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from .._core.checks import State
from .._core.evaluation import Loss
from .._core.model.helpers import helpers_of
from .._core.model.preserve import own_attributes
from ..validation.board import unused
from ..validation.held_out import TOKENS
from ..validation.reading import left_as_it_was
from .host import Host, Monitor, TrainerLoss, scratch_folder

_NO_SCORES = ("loss", "runtime", "samples_per_second", "steps_per_second", "model_preparation_time")


def _callers() -> Iterator[FrameType]:
    """The Trainer's methods that are running. It tells a callback neither who calls nor why."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer):
            yield frame
        frame = frame.f_back


def running_trainer() -> tuple[Trainer, str | None]:
    """With the checkpoint that it resumes from."""
    for frame in _callers():
        if "resume_from_checkpoint" in frame.f_locals:
            return frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
    raise RuntimeError("This callback runs only within Trainer.train(). Elsewhere, use torchreg.attach.")


def wrap(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Until `undo` closes, the method goes through the wrapper, which gets the original first."""
    own = vars(owner)
    undo.callback(own.update, {name: own[name]}) if name in own else undo.callback(own.pop, name, None)
    own[name] = partial(wrapper, getattr(owner, name))


class TrainerHost(Host):
    def __init__(self, trainer: Trainer) -> None:
        assert trainer.model_wrapped is not None
        super().__init__(trainer.model_wrapped)
        self._trainer, self._set = trainer, None
        if name := trainer.args.metric_for_best_model:
            name = name if name.startswith("eval_") else f"eval_{name}"
            self.monitor = Monitor(name, 1 if trainer.args.greater_is_better else -1)
        if isinstance(sets := trainer.eval_dataset, dict):  # the Trainer puts a set's name into its metrics'
            named = [each for each in sets if (name or "").startswith(f"eval_{each}_")]
            self._set = max(named, key=len, default=next(iter(sets)))
        self._prefix = "eval_" if self._set is None else f"eval_{self._set}_"
        self.folder = trainer._get_output_dir(getattr(trainer, "_trial", None))
        # Named now, before any rank writes it. The Trainer deletes and resumes only its "checkpoint-*".
        self._best_folder = unused(str(Path(self.folder, "keep_best")))

    @property
    def step(self) -> int:
        return self._trainer.state.global_step

    def best_so_far(self) -> object:
        return self._trainer.state.best_metric

    def tag(self, name: str) -> str | None:
        tag = name.removeprefix(self._prefix)
        return None if tag == name or tag in _NO_SCORES else tag

    def note_evaluation(self, metrics: Mapping[str, object]) -> bool:
        """False for another of several sets, and for any data that the user's own code evaluates."""
        mark = self._prefix if self._set is None else f"{self._prefix}runtime"
        is_scheduled = any(frame.f_code.co_name == "_evaluate" for frame in _callers())
        is_ours = is_scheduled and any(name.startswith(mark) for name in metrics)
        if is_ours:
            self.note_results(metrics)
        return is_ours

    def validation_data(self) -> Iterable[object]:
        if self._trainer.eval_dataset is None:
            raise ValueError("This callback needs validation data. Give the Trainer an eval_dataset.")
        with own_attributes(self._trainer, self._trainer.accelerator):
            return self._trainer.get_eval_dataloader(self._set)

    def training_data(self) -> Iterable[object]:
        return self._trainer.callback_handler.train_dataloader  # type: ignore[return-value]

    def loss(self, given: Loss | str | None, needs_gradient: bool) -> TrainerLoss:
        if isinstance(given, str):
            raise TypeError("The Trainer has one loss, so loss= takes no name. Pass a function, or none.")
        name = None if given else f"{self._prefix}loss"
        return TrainerLoss(partial(_as_the_trainer_would, self._trainer, given), name)

    def validate(self) -> Mapping[str, object]:
        trainer = self._trainer
        parts = trainer, trainer.args, trainer.state, trainer.accelerator, trainer.callback_handler
        with own_attributes(*parts, *helpers_of(trainer, self.model)):
            vars(trainer).update(log=lambda *args, **kwargs: None, _eval_dataloaders={})
            trainer.callback_handler.callbacks, trainer.control = [], copy.copy(trainer.control)
            for folder in Path(str(trainer.args.output_dir)).glob("*/"):
                Path(scratch_folder(), folder.name).mkdir(exist_ok=True)
            trainer.args.output_dir = scratch_folder()
            with left_as_it_was(trainer.eval_dataset):
                return trainer.evaluate()

    def save_as_best(self, value: float | None, step: int | None) -> str | None:
        """Writes the model as it is to a new folder, and makes that the Trainer's best checkpoint."""
        trainer, state = self._trainer, self._trainer.state
        if trainer.args.save_strategy == "no":
            return None
        state.best_model_checkpoint, state.best_global_step = self._best_folder, step
        state.best_metric = value if self.monitor else state.best_metric
        trainer.save_model(state.best_model_checkpoint, _internal_call=True)
        if trainer.args.should_save:
            state.save_to_json(str(Path(self._best_folder, TRAINER_STATE_NAME)))
        return state.best_model_checkpoint


def _as_the_trainer_would(trainer: Trainer, loss: Loss | None, model: nn.Module, batch: State) -> object:
    with own_attributes(trainer, *helpers_of(trainer, model)), trainer.compute_loss_context_manager():
        vars(trainer)["log"] = lambda *args, **kwargs: None
        # The batch runs on one device, and its loss is its own mean.
        trainer.args = copy.copy(trainer.args)
        vars(trainer.args).update(_n_gpu=min(trainer.args.n_gpu, 1), average_tokens_across_devices=False)
        batch = trainer._prepare_inputs(batch)
        if loss is not None:
            return loss(model, batch)
        compute: Any = trainer.compute_loss
        parameters = inspect.signature(compute).parameters
        if "num_items_in_batch" not in parameters and "kwargs" not in parameters:
            return compute(model, batch)
        items = trainer._get_num_items_in_batch([batch], trainer.args.device)
        tokens = {TOKENS: items} if items is not None and batch["labels"].ndim > 1 else {}
        return {"loss": compute(model, batch, num_items_in_batch=items)} | tokens
