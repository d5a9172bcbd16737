"""Callbacks for the Hugging Face Trainer. Only this module needs transformers."""

import copy
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ._checks import check_state
from ._hooks import constraint, regularizer
from ._hooks.handle import Handle
from ._penalties.base import Penalty
from .schedules import Auto, Controller
from .schedules._validation import Loss

__all__ = ["Constrain", "Regularize"]

_FORMAT = 1
_FILE = "torchreg.pt"


class _Hook(TrainerCallback):
    _DEFAULT_NAME: str

    def __init__(self, penalty: Penalty, optimizer_index: int | None, name: str | None) -> None:
        if optimizer_index not in (None, 0):
            raise ValueError(
                f"optimizer_index is {optimizer_index}, but the Trainer has one optimizer. Leave it out."
            )
        self.penalty, self.name, self._label = penalty, name, name or self._DEFAULT_NAME
        self._handle: Handle | None = None

    @property
    def handles(self) -> list[Handle]:
        """The callback's one handle, during and after `train`."""
        return [] if self._handle is None else [self._handle]

    def _attach(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> Handle:
        raise NotImplementedError

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        trainer, checkpoint = _running_trainer()
        callbacks = trainer.callback_handler.callbacks
        ours = [callback for callback in callbacks if isinstance(callback, _Hook)]
        # First in line, so that every reporter sees what `on_log` adds.
        trainer.callback_handler.callbacks = ours + [other for other in callbacks if other not in ours]
        if self.name is None:
            position = [c for c in ours if c.name is None and c._DEFAULT_NAME == self._DEFAULT_NAME].index(
                self
            )
            self._label = f"{self._DEFAULT_NAME}-{position + 1}" if position else self._DEFAULT_NAME
        self.on_train_end(args, state, control)
        self._handle = self._attach(trainer, parts["model"], parts["optimizer"])
        if checkpoint and self._label in (saved := _saved(Path(checkpoint))):
            self._handle.load_state_dict(saved[self._label])

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._handle is not None and "loss" in parts["logs"]:
            values = {f"{self._label}/{key}": value for key, value in self._handle.metrics().items()}
            parts["logs"].update(values)
            state.log_history[-1].update(values)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        folder = Path(args.output_dir or "", f"checkpoint-{state.global_step}")
        for handle in self.handles:
            own = handle.state_dict()  # on every rank
            if args.should_save and folder.is_dir():
                torch.save(
                    {"format": _FORMAT, "handles": _saved(folder) | {self._label: own}}, folder / _FILE
                )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        for handle in self.handles:
            handle.remove()


def _running_trainer() -> tuple[Trainer, str | None]:
    """With the checkpoint that it resumes from. A callback gets neither, so its callers are asked."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
        frame = frame.f_back
    raise RuntimeError("This callback runs only within Trainer.train(). Elsewhere, use torchreg.attach.")


def _saved(folder: Path) -> dict[str, Any]:
    if not (folder / _FILE).exists():
        return {}
    state = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
    check_state("callback", state, _FORMAT, ("handles",))
    return state["handles"]


def _evaluation_batches(trainer: Trainer) -> Iterable[Any]:
    if trainer.eval_dataset is None:
        raise ValueError(
            "Auto needs validation data. Give the Trainer an eval_dataset, or pass Auto(validation=...)."
        )
    loader = trainer.get_eval_dataloader(
        next(iter(trainer.eval_dataset)) if isinstance(trainer.eval_dataset, dict) else None
    )
    # Reading Accelerate's own loader would disturb its count of accumulation steps.
    return getattr(loader, "base_dataloader", loader)


def _as_the_trainer_would(trainer: Trainer, loss: Loss | None, model: nn.Module, batch: Any) -> Tensor:
    with trainer.compute_loss_context_manager():
        compute: Callable[..., Any] = loss or trainer.compute_loss
        return compute(model, trainer._prepare_inputs(batch))


class Regularize(_Hook):
    """`torchreg.attach` as a callback. It logs beside the loss, and its state is part of each checkpoint.

    Args:
        penalty: What to add to the loss.
        mode: "gradient", "decoupled" or "proximal", as in `attach`.
        schedule: Multiplies the strength. `Auto()` takes the first evaluation set and the Trainer's loss.
        precondition: As in `attach`.
        compile: As in `attach`.
        optimizer_index: As in Lightning. The Trainer has only optimizer 0.
        name: The prefix of the logged values and the key in checkpoints; "penalty" by default.

    Raises:
        ValueError: When training starts: as in `attach`.
    """

    _DEFAULT_NAME = "penalty"

    def __init__(
        self,
        penalty: Penalty,
        *,
        mode: str = "gradient",
        schedule: regularizer.Schedule | None = None,
        precondition: bool = True,
        compile: bool = False,
        optimizer_index: int | None = None,
        name: str | None = None,
    ) -> None:
        regularizer.check_options(penalty, mode, schedule)
        super().__init__(penalty, optimizer_index, name)
        self.schedule = schedule
        self._attach_to = partial(regularizer.attach, mode=mode, precondition=precondition, compile=compile)

    def _attach(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> Handle:
        schedule = copy.deepcopy(self.schedule) if isinstance(self.schedule, Controller) else self.schedule
        if isinstance(schedule, Auto):
            if schedule.validation is None:
                schedule.validation = _evaluation_batches(trainer)
            schedule.loss = partial(_as_the_trainer_would, trainer, schedule.loss)
        return self._attach_to(self.penalty, model, optimizer, schedule=schedule)


class Constrain(_Hook):
    """`torchreg.constrain` as a callback. It logs beside the loss, and its state is part of each checkpoint.

    Args:
        penalty: What to keep under the bound.
        bound: The most that `penalty(model)` may be.
        per: As in `constrain`.
        equal: As in `constrain`.
        optimizer_index: As in Lightning. The Trainer has only optimizer 0.
        name: The prefix of the logged values and the key in checkpoints; "constraint" by default.

    Raises:
        ValueError: When training starts: as in `constrain`.
    """

    _DEFAULT_NAME = "constraint"

    def __init__(
        self,
        penalty: Penalty,
        *,
        bound: float,
        per: str = "model",
        equal: bool = False,
        optimizer_index: int | None = None,
        name: str | None = None,
    ) -> None:
        constraint.check_options(penalty, bound, per, equal)
        super().__init__(penalty, optimizer_index, name)
        self._attach_to = partial(constraint.constrain, bound=bound, per=per, equal=equal)

    def _attach(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> Handle:
        return self._attach_to(self.penalty, model, optimizer)
