"""Lightning callbacks for `attach` and `constrain`."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from .._callbacks import Constraining, Core, Regularizing
from .._core.checks import State, check_state
from .._core.model.wrappers import refuse_sharding
from .._core.stored import CALLBACK_FORMAT
from . import _features
from ._host import LightningHost

__all__ = ["Constrain", "Regularize"]


class _Adapter(Core, Callback):
    _was_loaded = False
    _averaged_masks: list[Tensor]  # those that the averages of the weights have got
    _stepped = 0  # how many parameters the optimizers had at the last try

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
        if stage == "fit":
            _features.warn_of_finders(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = self._states() if trainer.global_step > 0 else {}
        if trainer.global_step > 0 and trainer.ckpt_path and not self._was_loaded:
            self._warn_of_lost_state(trainer.global_step)
        self._start(trainer, pl_module, saved)
        _features.check(trainer, self._hooks().values())

    def _start(self, trainer: Trainer, module: LightningModule, saved: State) -> None:
        self._stepped, self._averaged_masks = _stepped(trainer), []
        self._attach_all(trainer.optimizers, LightningHost(module), saved)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if trainer.optimizers != self._optimizers or (
            self._is_waiting and _stepped(trainer) != self._stepped
        ):
            self._start(trainer, pl_module, self._states())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        masks = self._masks()
        if list(map(id, masks.values())) != list(map(id, self._averaged_masks)):
            _features.mask_averages(trainer, masks)
            self._averaged_masks = list(masks.values())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _features.warn_of_averaged_zeros(trainer, self._hooks().values())
        self._finish(prints=trainer.is_global_zero)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_all()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Logs here, where the weights are the ones that the batch's loss saw."""
        for index, hook in self._hooks().items():
            if self._optimizers[index] is not optimizer:
                continue
            # Lightning steps the optimizer even for a batch that training_step has skipped.
            hook.skips_batch = pl_module.automatic_optimization and all(
                p.grad is None for group in optimizer.param_groups for p in group["params"]
            )
            if trainer._logger_connector.should_update_logs:
                pl_module.log_dict(self._metrics(index), on_step=True, on_epoch=False, batch_size=1)

    def state_dict(self) -> State:
        return {"format": CALLBACK_FORMAT, "handles": self._states()}

    def load_state_dict(self, state_dict: State) -> None:
        check_state("callback", state_dict, CALLBACK_FORMAT, ("handles",))
        self._remove_all()
        self._optimizers, self._saved, self._was_loaded = [], state_dict["handles"], True


def _stepped(trainer: Trainer) -> int:
    return sum(len(group["params"]) for optimizer in trainer.optimizers for group in optimizer.param_groups)


class Regularize(Regularizing, _Adapter):
    """`torchreg.attach` as a callback. It logs each term's value and λ, and the sparsity, on logging steps.

    Args:
        penalty: What to add to the loss. Without one, this is `torchreg.regularize`, which chooses.
        mode: "gradient", "decoupled" or "proximal", as in `attach`.
        schedule: Multiplies the strength. Each optimizer gets its own copy of a controller. `Auto()` takes
            the first validation loader, and the loss of `validation_step` or else `training_step`.
        precondition: As in `attach`.
        compile: As in `attach`.
        optimizer_index: The one optimizer to act on. By default, all that hold a selected weight.
        name: The prefix of the logged values and the key in checkpoints; "penalty" by default.
        verbose: Prints `handle.report()` when training ends.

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
        verbose: Prints `handle.report()` when training ends.

    Raises:
        ValueError: When training starts: as in `constrain`, or the strategy is FSDP1 or DeepSpeed.
    """
