"""Lightning callbacks for `attach` and `constrain`."""

import copy
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.optim import Optimizer

from .._checks import check_count, check_state
from .._hooks import constraint, regularizer
from .._hooks.handle import Handle
from .._hooks.hook import NoWeightsHeld
from .._model.wrappers import refuse_sharding
from .._penalties.base import Penalty
from ..schedules import Auto, Controller
from ._auto import completed

__all__ = ["Constrain", "Regularize"]

_FORMAT = 1


class _Hook(Callback):
    """Attaches one handle per optimizer while training runs, and saves them in checkpoints."""

    _DEFAULT_NAME: str

    def __init__(self, penalty: Penalty, optimizer_index: int | None, name: str | None) -> None:
        if optimizer_index is not None:
            check_count("optimizer_index", optimizer_index, minimum=0)
        self.penalty, self.optimizer_index, self.name = penalty, optimizer_index, name
        self._label = name
        self._handles: dict[int, Handle] = {}
        self._optimizers: list[Optimizer] = []
        self._saved: dict[str, Any] = {}

    @property
    def handles(self) -> list[Handle]:
        """One for each optimizer that the callback acts on, during and after `fit`."""
        return list(self._handles.values())

    @property
    def state_key(self) -> str:
        # Until `setup` has numbered the unnamed instances, the Trainer only needs their keys to differ.
        return f"torchreg[{self._label or id(self)}]"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            refuse_sharding(
                "DeepSpeed" if isinstance(trainer.strategy, DeepSpeedStrategy) else "FSDP1 (FSDPStrategy)"
            )
        if self.name is None:
            callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
            alike = [c for c in callbacks if isinstance(c, _Hook) and c._DEFAULT_NAME == self._DEFAULT_NAME]
            position = [c for c in alike if c.name is None].index(self)
            self._label = f"{self._DEFAULT_NAME}-{position + 1}" if position else self._DEFAULT_NAME

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attach_all(trainer, pl_module, resume=trainer.global_step > 0)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if trainer.optimizers != self._optimizers:
            self._attach_all(trainer, pl_module, resume=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_all()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_all()

    def _attach(self, model: LightningModule, optimizer: Optimizer) -> Handle:
        raise NotImplementedError

    def _attach_all(self, trainer: Trainer, model: LightningModule, *, resume: bool) -> None:
        saved = self.state_dict()["handles"] if resume else {}
        self._remove_all()
        self._handles, self._saved, self._optimizers = {}, {}, list(trainer.optimizers)
        indices = range(len(self._optimizers)) if self.optimizer_index is None else [self.optimizer_index]
        problem = ValueError(
            f"{type(self).__name__} needs an optimizer. Return one from configure_optimizers."
        )
        for index in indices:
            if index >= len(self._optimizers):
                raise ValueError(
                    f"optimizer_index is {index}, but there are {len(self._optimizers)} optimizers, counted "
                    "from 0."
                )
            try:
                handle = self._handles[index] = self._attach(model, self._optimizers[index])
            except NoWeightsHeld as error:
                problem = error
                continue
            if str(index) in saved:
                handle.load_state_dict(saved[str(index)])
        if not self._handles:
            raise problem

    def _remove_all(self) -> None:
        for handle in self.handles:
            handle.remove()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Logs here, where the weights are the ones that the batch's loss saw."""
        for index, handle in self._handles.items():
            if self._optimizers[index] is not optimizer:
                continue
            if pl_module.automatic_optimization:
                # Lightning steps the optimizer even for a batch that training_step has skipped.
                handle.paused = all(
                    p.grad is None for group in optimizer.param_groups for p in group["params"]
                )
            if trainer._logger_connector.should_update_logs:
                prefix = f"{self._label}/optimizer-{index}" if len(self._handles) > 1 else self._label
                values = {f"{prefix}/{key}": value for key, value in handle.metrics().items()}
                pl_module.log_dict(values, on_step=True, on_epoch=False, batch_size=1)

    def state_dict(self) -> dict[str, Any]:
        live = {str(index): handle.state_dict() for index, handle in self._handles.items()}
        return {"format": _FORMAT, "handles": live or self._saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_state("callback", state_dict, _FORMAT, ("handles",))
        self._remove_all()
        self._handles, self._optimizers, self._saved = {}, [], state_dict["handles"]

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the state, and no hold on the model or its optimizers."""
        return vars(self) | {"_saved": self.state_dict()["handles"], "_handles": {}, "_optimizers": []}


class Regularize(_Hook):
    """`torchreg.attach` as a callback. It logs each term's value and λ, and the sparsity, on logging steps.

    Args:
        penalty: What to add to the loss.
        mode: "gradient", "decoupled" or "proximal", as in `attach`.
        schedule: Multiplies the strength. Each optimizer gets its own copy of a controller. `Auto()` takes
            the first validation loader and the loss of `training_step`.
        precondition: As in `attach`.
        compile: As in `attach`.
        optimizer_index: The one optimizer to act on. By default, all that hold a selected weight.
        name: The prefix of the logged values and the key in checkpoints; "penalty" by default.

    Raises:
        ValueError: When training starts: as in `attach`, or the strategy is FSDP1 or DeepSpeed.
    """

    _DEFAULT_NAME = "penalty"

    def __init__(
        self,
        penalty: Penalty,
        *,
        mode: str = "gradient",
        schedule: Controller | Callable[[int], float] | None = None,
        precondition: bool = True,
        compile: bool = False,
        optimizer_index: int | None = None,
        name: str | None = None,
    ) -> None:
        regularizer.check_options(penalty, mode, schedule)
        super().__init__(penalty, optimizer_index, name)
        self.mode, self.schedule, self.precondition, self.compile = mode, schedule, precondition, compile

    def _attach(self, model: LightningModule, optimizer: Optimizer) -> Handle:
        schedule = copy.deepcopy(self.schedule) if isinstance(self.schedule, Controller) else self.schedule
        if isinstance(schedule, Auto):
            schedule = completed(schedule, model, optimizer)
        return regularizer.attach(
            self.penalty,
            model,
            optimizer,
            mode=self.mode,
            schedule=schedule,
            precondition=self.precondition,
            compile=self.compile,
        )


class Constrain(_Hook):
    """`torchreg.constrain` as a callback. It logs the penalty's value and the sparsity on logging steps.

    Args:
        penalty: What to keep under the bound.
        bound: The most that `penalty(model)` may be.
        per: As in `constrain`.
        equal: As in `constrain`.
        optimizer_index: The one optimizer to act on. By default, all that hold a selected weight.
        name: The prefix of the logged values and the key in checkpoints; "constraint" by default.

    Raises:
        ValueError: When training starts: as in `constrain`, or the strategy is FSDP1 or DeepSpeed.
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
        self.bound, self.per, self.equal = bound, per, equal

    def _attach(self, model: LightningModule, optimizer: Optimizer) -> Handle:
        return constraint.constrain(
            self.penalty, model, optimizer, bound=self.bound, per=self.per, equal=self.equal
        )
