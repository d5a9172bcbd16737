"""Callbacks for the Hugging Face Trainer. Only this module needs transformers."""

import inspect
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ._callbacks import FORMAT, Constraining, Core, Regularizing
from ._checks import State, check_state
from .schedules._validation import Loss

__all__ = ["Constrain", "Regularize"]

_FILE = "torchreg.pt"


class _Adapter(Core, TrainerCallback):
    _OPTIMIZERS = 1

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        trainer, checkpoint = _running_trainer()
        callbacks = trainer.callback_handler.callbacks
        # First in line, so that every reporter sees what `on_log` adds.
        trainer.callback_handler.callbacks = sorted(callbacks, key=lambda each: not isinstance(each, Core))
        self._find_label(callbacks)
        saved = _saved(Path(checkpoint)) if checkpoint else {}
        own = {"0": saved[self._label]} if self._label in saved else {}
        self._attach_all(parts["model"], [parts["optimizer"]], _Host(trainer), own)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._handles and "loss" in parts["logs"]:
            parts["logs"].update(values := self._metrics(0))
            state.log_history[-1].update(values)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: object
    ) -> None:
        folder = Path(args.output_dir or "", f"checkpoint-{state.global_step}")
        for own in self._states().values():  # on every rank
            if args.should_save and folder.is_dir():
                torch.save({"format": FORMAT, "handles": _saved(folder) | {self._label: own}}, folder / _FILE)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: object
    ) -> None:
        self._remove_all()


def _running_trainer() -> tuple[Trainer, str | None]:
    """With the checkpoint that it resumes from. A callback gets neither, so its callers are asked."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
        frame = frame.f_back
    raise RuntimeError("This callback runs only within Trainer.train(). Elsewhere, use torchreg.attach.")


def _saved(folder: Path) -> State:
    if not (folder / _FILE).exists():
        return {}
    state = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
    check_state("callback", state, FORMAT, ("handles",))
    return state["handles"]


class _Host:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def validation(self) -> Iterable[object]:
        data = self._trainer.eval_dataset
        if data is None:
            raise ValueError(
                "Auto needs validation data. Give the Trainer an eval_dataset, or pass Auto(validation=...)."
            )
        loader = self._trainer.get_eval_dataloader(next(iter(data)) if isinstance(data, dict) else None)
        # Reading Accelerate's own loader would disturb its count of accumulation steps.
        return getattr(loader, "base_dataloader", loader)

    def loss(self, own: Loss | None, optimizer: Optimizer) -> Loss:
        return partial(_as_the_trainer_would, self._trainer, own)


def _as_the_trainer_would(trainer: Trainer, loss: Loss | None, model: nn.Module, batch: State) -> Tensor:
    with trainer.compute_loss_context_manager():
        compute: Loss = loss or trainer.compute_loss  # type: ignore[assignment]
        return compute(model, trainer._prepare_inputs(batch))


class Regularize(Regularizing, _Adapter):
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


class Constrain(Constraining, _Adapter):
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
