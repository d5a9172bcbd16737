"""Lightning callbacks for `regularize`, `attach`, `constrain` and `Curves`."""

from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from ._core.checks import State, check_state
from ._core.model.wrappers import refuse_sharding
from ._core.stored import CALLBACK_FORMAT, CURVES_FORMAT
from .auto.controller import Auto
from .trainers import lightning_features as _features
from .trainers.callbacks import Constraining, Core, Drawing, Regularizing
from .trainers.lightning_host import LightningHost

__all__ = ["Constrain", "Curves", "Regularize"]


class _Adapter(Core, Callback):
    _averaged_masks: list[Tensor]  # those that the averages of the weights have got
    _stepped = 0  # how many parameters the optimizers had at the last try

    @property
    def state_key(self) -> str:
        return self._key

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            refuse_sharding(
                "DeepSpeed" if isinstance(trainer.strategy, DeepSpeedStrategy) else "FSDP1 (FSDPStrategy)"
            )
        self._find_label(trainer.callbacks)  # type: ignore[attr-defined]
        if stage == "fit":
            _features.warn_of_finders(trainer)
            if self.keep_best:
                _features.refuse_beside_keep_best(trainer)
            if _features.has_rate_finder(trainer):  # it searches in `on_fit_start`, so ours must come first
                trainer.callbacks = sorted(trainer.callbacks, key=lambda each: not isinstance(each, Core))  # type: ignore[attr-defined]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        if trainer.state.fn == "fit" and self._key not in (stored := checkpoint.get("callbacks", {})):
            self._refuse_lost_state(map(str, stored), trainer.callbacks)  # type: ignore[attr-defined]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A search for the learning rate runs without callbacks, but a hook on the optimizer stays."""
        is_off = getattr(self, "penalty", None) is None or isinstance(getattr(self, "schedule", None), Auto)
        if _features.has_rate_finder(trainer) and not (is_off or trainer.ckpt_path or trainer.global_step):
            self._start(trainer, pl_module, {})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module, self._states() if trainer.global_step > 0 else {})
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
        # A checkpoint may come before the validation, which a run that resumes from it skips.
        if (best := self._best()) and _features.validates_next(trainer, batch_idx):
            best.check()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and (best := self._best()):
            best.check()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if best := self._best():
            best.check_last()
        self._remove_all()
        self._has_ended = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now, so that the last checkpoint has the weights that training would go on from."""
        if vars(self).pop("_has_ended", False):
            if best := self._best():
                best.load()
            self._finish(prints=trainer.is_global_zero)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._remove_all()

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
        self._optimizers, self._saved = [], state_dict["handles"]


def _stepped(trainer: Trainer) -> int:
    return sum(len(group["params"]) for optimizer in trainer.optimizers for group in optimizer.param_groups)


class Regularize(Regularizing, _Adapter):
    """`torchreg.attach` as a callback. It logs each term's value and λ, and the sparsity, on logging steps.

    Args:
        penalty: What to add to the loss. Without one, this is `torchreg.regularize`, which chooses.
        mode: "gradient", "decoupled" or "proximal", as in `attach`.
        schedule: Multiplies the strength. Each optimizer gets its own copy of a controller. `Auto()` takes
            the first validation loader, and the loss that `validation_step` logs or returns.
        precondition: As in `attach`.
        compile: As in `attach`.
        cautious: As in `attach`.
        keep_best: Ends `fit` on the best of the weights and of their running average, as in `regularize`.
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


class Curves(Drawing, Callback):
    """`torchreg.Curves` on the trainer's data. It logs after each validation.

    Args:
        log_dir: "auto" is the logger's folder. With None, nothing is written.
        loss: `loss(module, batch)`. By default, the one that `validation_step` logs or returns, and the other
            numbers that it logs.
        test: Batches of a third split.
        verbose: Prints `report()` when training ends.

    Raises:
        ValueError: When training starts: as in `torchreg.Curves`, or there is no validation data.
    """

    @property
    def state_key(self) -> str:
        return "torchreg.Curves"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved = self.state_dict() if trainer.global_step else None
        self._curves = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._curves is None:  # now `keep_best` has started, wherever it is among the callbacks
            folder = trainer.log_dir if trainer.logger else None
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            self._start(
                LightningHost(pl_module), callbacks, folder or Path(trainer.default_root_dir, "curves")
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._log(trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._log(trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer.global_step)
        self._finish(prints=trainer.is_global_zero)

    def state_dict(self) -> State:
        return (
            self._curves.state_dict()
            if self._curves
            else self._saved or {"format": CURVES_FORMAT, "points": []}
        )

    def load_state_dict(self, state_dict: State) -> None:
        check_state("Curves", state_dict, CURVES_FORMAT, ("points",))
        self._saved, self._curves = state_dict, None
