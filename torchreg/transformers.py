"""Callbacks for the Hugging Face Trainer. Only this module needs transformers."""

import inspect
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ._callbacks import Constraining, Core, Regularizing
from ._core.checks import State, check_state
from ._core.evaluation import Loss
from ._core.model.preserve import own_attributes
from ._core.model.wrappers import as_model, parameters_by_name
from ._core.optimizers.wrappers import unwrap_optimizer
from ._core.stored import CALLBACK_FORMAT
from ._core.tensors import gather, is_sharded
from .auto.default_penalties import TrainerHints
from .hooks.hook import Hook

__all__ = ["Constrain", "Regularize"]

_FILE = "torchreg.pt"


class _Adapter(Core, TrainerCallback):
    """Its state travels in the optimizer's, which every way of saving a checkpoint writes.

    The Trainer's own store for callbacks is JSON, which cannot take masks or reference weights.
    """

    _OPTIMIZERS = 1

    @property
    def _key(self) -> str:
        return f"torchreg[{self._label}]"

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        trainer, checkpoint = _running_trainer()
        callbacks = trainer.callback_handler.callbacks
        # First in line, so that every reporter sees what `on_log` adds.
        trainer.callback_handler.callbacks = sorted(callbacks, key=lambda each: not isinstance(each, Core))
        self._find_label(callbacks)
        optimizer = unwrap_optimizer(parts["optimizer"]).core
        saved = optimizer.param_groups[0].pop(self._key, None) or _in_file(checkpoint).get(str(self._label))
        if state.global_step and not saved:
            self._warn_of_lost_state(state.global_step)
        self._attach_all([parts["optimizer"]], _Host(trainer), {"0": saved} if saved else {})
        # Such checkpoints have no optimizer state, or one that only keeps what it knows.
        self._needs_file = args.save_only_model or any(map(is_sharded, parts["model"].parameters()))
        self._folder = trainer._get_output_dir(getattr(trainer, "_trial", None))
        if not self._needs_file:
            hook = optimizer.register_state_dict_post_hook(partial(_store, self._key, self._hooks()[0]))
            self._hooks()[0].on_removal.append(hook.remove)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._handles and "loss" in parts["logs"]:
            parts["logs"].update(values := self._metrics(0))
            state.log_history[-1].update(values)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: object
    ) -> None:
        folder = Path(self._folder, f"checkpoint-{state.global_step}")
        for own in self._states().values() if self._needs_file else ():  # on every rank
            if args.should_save and folder.is_dir():
                torch.save(
                    {"format": CALLBACK_FORMAT, "handles": _in_file(folder) | {self._label: own}},
                    folder / _FILE,
                )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        weights = parameters_by_name(as_model(parts["model"]))
        if any(gather(weights[name])[mask].any() for name, mask in self._masks().items()):
            warnings.warn(
                "load_best_model_at_end has loaded weights from before their zeros were held, so the "
                "model is not sparse. Turn it off, or evaluate only after the target has landed.",
                stacklevel=2,
            )
        self._finish(prints=state.is_world_process_zero)


def _store(key: str, hook: Hook, optimizer: Optimizer, state: State) -> None:
    """PyTorch loads a parameter group with all of its keys."""
    state["param_groups"][0][key] = hook.state_dict()


def _running_trainer() -> tuple[Trainer, str | None]:
    """With the checkpoint that it resumes from. A callback gets neither, so its callers are asked."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
        frame = frame.f_back
    raise RuntimeError("This callback runs only within Trainer.train(). Elsewhere, use torchreg.attach.")


def _in_file(folder: Path | str | None) -> State:
    if not (folder and Path(folder, _FILE).exists()):
        return {}
    state = torch.load(Path(folder, _FILE), map_location="cpu", weights_only=True)
    check_state("callback", state, CALLBACK_FORMAT, ("handles",))
    return state["handles"]


class _Host:
    hints = TrainerHints()

    def __init__(self, trainer: Trainer) -> None:
        assert trainer.model_wrapped is not None
        self._trainer = trainer
        self.model: nn.Module = trainer.model_wrapped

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
    with own_attributes(trainer), trainer.compute_loss_context_manager():
        vars(trainer)["log"] = lambda *args, **kwargs: None
        batch = trainer._prepare_inputs(batch)
        if loss is not None:
            return loss(model, batch)
        compute: Any = trainer.compute_loss
        parameters = inspect.signature(compute).parameters
        if "num_items_in_batch" not in parameters and "kwargs" not in parameters:
            return compute(model, batch)
        return compute(
            model, batch, num_items_in_batch=trainer._get_num_items_in_batch([batch], trainer.args.device)
        )


class Regularize(Regularizing, _Adapter):
    """`torchreg.attach` as a callback. It logs beside the loss, and its state is part of each checkpoint.

    Args:
        penalty: What to add to the loss. Without one, this is `torchreg.regularize`, which chooses.
        mode: "gradient", "decoupled" or "proximal", as in `attach`.
        schedule: Multiplies the strength. `Auto()` takes the first evaluation set and the Trainer's loss.
        precondition: As in `attach`.
        compile: As in `attach`.
        optimizer_index: As in Lightning. The Trainer has only optimizer 0.
        name: The prefix of the logged values and the key in checkpoints; "penalty" by default.
        verbose: Prints `handle.report()` when training ends.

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
        verbose: Prints `handle.report()` when training ends.

    Raises:
        ValueError: When training starts: as in `constrain`.
    """
