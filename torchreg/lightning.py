"""Lightning callbacks for `regularize`, `attach`, `constrain`, `keep_best` and `Curves`."""

from lightning.pytorch import Callback, LightningModule, Trainer

from ._core.checks import State, check_state
from ._core.stored import CURVES_FORMAT
from .trainers.callbacks import Constraining, Keeping, Regularizing
from .trainers.drawing import Drawing
from .trainers.lightning_adapter import Adapter
from .trainers.lightning_features import callbacks_of
from .trainers.lightning_host import LightningHost

__all__ = ["Constrain", "Curves", "KeepBest", "Regularize"]


class Regularize(Regularizing, Adapter):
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


class KeepBest(Keeping, Adapter):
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


class Constrain(Constraining, Adapter):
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
        self._share_host(callbacks_of(trainer), lambda: LightningHost(pl_module))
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
