"""Lightning callbacks for `regularize`, `attach`, `constrain`, `keep_best` and `Curves`."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from ._core.checks import State, check_state
from ._core.model.wrappers import refuse_sharding
from ._core.stored import CALLBACK_FORMAT, CURVES_FORMAT
from .auto.controller import Auto
from .trainers import lightning_features as features
from .trainers.callbacks import Constraining, Core, Keeping, Regularizing
from .trainers.drawing import Drawing
from .trainers.lightning_host import LightningHost

__all__ = ["Constrain", "Curves", "KeepBest", "Regularize"]


class _Adapter(Core, Callback):
    _averaged_masks: list[Tensor]  # those that the averages of the weights have got
    _is_training = False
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
            features.warn_of_finders(trainer)
            if self.keep_best:
                features.refuse_beside_keep_best(trainer)
                self._refuse_two_keepers(trainer.callbacks)  # type: ignore[attr-defined]
            if features.has_rate_finder(trainer):  # it searches in `on_fit_start`, so ours must come first
                trainer.callbacks = sorted(trainer.callbacks, key=lambda each: not isinstance(each, Core))  # type: ignore[attr-defined]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        if trainer.state.fn == "fit" and self._key not in (stored := checkpoint.get("callbacks", {})):
            self._refuse_lost_state(map(str, stored), trainer.callbacks)  # type: ignore[attr-defined]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A search for the learning rate runs without callbacks, but a hook on the optimizer stays."""
        is_off = getattr(self, "penalty", None) is None or isinstance(getattr(self, "schedule", None), Auto)
        if features.has_rate_finder(trainer) and not (is_off or trainer.ckpt_path or trainer.global_step):
            self._host = LightningHost(pl_module)
            self._start(trainer, {})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._share_host(trainer.callbacks, lambda: LightningHost(pl_module))  # type: ignore[attr-defined]
        self._start(trainer, self._states() if trainer.global_step > 0 else {})
        self._is_training = True
        features.check(trainer, self._hooks())

    def _start(self, trainer: Trainer, saved: State) -> None:
        self._stepped, self._averaged_masks = _stepped(trainer), []
        self._attach_all(trainer.optimizers, saved)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if trainer.optimizers != self._optimizers or (
            self._is_waiting and _stepped(trainer) != self._stepped
        ):
            self._start(trainer, self._states())
        self._take_the_trainer_s_best()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        masks = self._masks()
        if list(map(id, masks.values())) != list(map(id, self._averaged_masks)):
            features.mask_averages(trainer, masks)
            self._averaged_masks = list(masks.values())
        if best := self._best():
            best.check_if_due()
            best.awaits_trainer = features.validates_next(trainer, batch_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._best():
            self._host.note_validation()
            self._take_results()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle()
        self._remove_all()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now, so that the last checkpoint has the weights that training would go on from."""
        self._end(trainer, ranks_are_alive=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_all()
        if self._is_training and self._best():
            features.after_the_other_callbacks(trainer, lambda: self._end(trainer, ranks_are_alive=False))
        else:
            self._is_training = False

    def _end(self, trainer: Trainer, ranks_are_alive: bool) -> None:
        if not self._is_training:
            return
        self._is_training = False
        if (best := self._best()) and best.score is not None:
            best.load()
            best.saved_at = features.save_as_best(trainer, best.value, ranks_are_alive)
        self._finish(prints=trainer.is_global_zero)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._remove_all()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Logs here, where the weights are the ones that the batch's loss saw."""
        for index, handle in self._handles.items():
            if self._optimizers[index] is not optimizer:
                continue
            # Lightning steps the optimizer even for a batch that training_step has skipped.
            skips_batch = pl_module.automatic_optimization and all(
                p.grad is None for group in optimizer.param_groups for p in group["params"]
            )
            for hook in handle._hooks():
                hook.skips_batch = skips_batch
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
            the trainer's validation data and `loss`.
        precondition: As in `attach`.
        compile: As in `attach`.
        cautious: As in `attach`.
        keep_best: Also does what `KeepBest` does.
        loss: As in `KeepBest`.
        optimizer_index: The one optimizer to act on. By default, all that hold a selected weight.
        name: The prefix of the logged values and the key in checkpoints; "penalty" by default.
        verbose: Prints `handle.report()` when training ends.

    Raises:
        ValueError: When training starts: as in `attach`, or the strategy is FSDP1 or DeepSpeed.
    """


class KeepBest(Keeping, _Adapter):
    """Ends `fit` on the best of the weights and of their running average, also after Ctrl-C or an error.

    That model is the trainer's best checkpoint too, in a new file beside the others. The metric that
    `ModelCheckpoint` monitors chooses it, or else that of `EarlyStopping`, or else the loss.

    Args:
        loss: The name of a value that `validation_step` logs, or a function `loss(module, batch)`. By
            default, a monitored value that is minimised and has a gradient, then "val_loss", then the only
            value with a gradient that it logs or returns. If there is none, the loss of `training_step`.
        verbose: Prints `handle.report()` when training ends.

    Raises:
        ValueError: When training starts: as in `torchreg.keep_best`, or several values could be the loss.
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
        log_dir: "auto" is the logger's folder for this run, or a new one. With None, nothing is written.
        loss: As in `KeepBest`. The other numbers that validation logs are drawn too.
        train: Batches for the train curve, such as some with no augmentation. By default, the trainer's.
        test: Batches of a third split.
        verbose: Prints `report()` when training ends.

    Raises:
        ValueError: When training starts: as in `torchreg.Curves`, or there is no validation data.
    """

    @property
    def state_key(self) -> str:
        return "torchreg.Curves"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._share_host(trainer.callbacks, lambda: LightningHost(pl_module))  # type: ignore[attr-defined]
        own = getattr(trainer.logger, "log_dir", None)
        root = getattr(trainer.logger, "save_dir", None) or trainer.default_root_dir
        self._start(own if isinstance(own, str) else f"{root}/curves", isinstance(own, str))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._host.note_validation()
            self._log()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._log()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log()
        self._finish(prints=trainer.is_global_zero)

    def state_dict(self) -> State:
        return self._points()

    def load_state_dict(self, state_dict: State) -> None:
        check_state("Curves", state_dict, CURVES_FORMAT, ("points",))
        self._saved, self._curves = state_dict, None
