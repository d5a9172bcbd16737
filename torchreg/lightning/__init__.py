"""Lightning callbacks for `attach` and `constrain`."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.optim import Optimizer

from .._callbacks import FORMAT, Constraining, Core, Regularizing
from .._checks import State, check_state
from .._model.wrappers import refuse_sharding
from ._host import LightningHost

__all__ = ["Constrain", "Regularize"]


class _Adapter(Core, Callback):
    @property
    def state_key(self) -> str:
        # Until `setup` has numbered the unnamed instances, the Trainer only needs their keys to differ.
        return f"torchreg[{self._label or id(self)}]"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            refuse_sharding(
                "DeepSpeed" if isinstance(trainer.strategy, DeepSpeedStrategy) else "FSDP1 (FSDPStrategy)"
            )
        self._find_label(trainer.callbacks)  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = self._states() if trainer.global_step > 0 else {}
        self._attach_all(pl_module, trainer.optimizers, LightningHost(pl_module), saved)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if trainer.optimizers != self._optimizers:
            self._attach_all(pl_module, trainer.optimizers, LightningHost(pl_module), self._states())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_all()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_all()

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
                pl_module.log_dict(self._metrics(index), on_step=True, on_epoch=False, batch_size=1)

    def state_dict(self) -> State:
        return {"format": FORMAT, "handles": self._states()}

    def load_state_dict(self, state_dict: State) -> None:
        check_state("callback", state_dict, FORMAT, ("handles",))
        self._remove_all()
        self._handles, self._optimizers, self._saved = {}, [], state_dict["handles"]


class Regularize(Regularizing, _Adapter):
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


class Constrain(Constraining, _Adapter):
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
