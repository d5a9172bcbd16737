"""Lightning's hooks, for the callbacks that attach handles."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from .._core.checks import State, check_state
from .._core.model.wrappers import refuse_sharding
from .._core.stored import CALLBACK_FORMAT
from .._core.tensors import parameters_of
from ..auto.controller import Auto
from . import lightning_checkpoint as checkpoints
from . import lightning_features as features
from .callbacks import Core
from .lightning_host import LightningHost


class Adapter(Core, Callback):
    _averaged_masks: list[Tensor]  # those that the averages of the weights have got
    _is_training = False
    _stepped = 0  # how many parameters the optimizers had at the last try

    @property
    def state_key(self) -> str:
        return self._key

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for kind, engine in ((DeepSpeedStrategy, "DeepSpeed"), (FSDPStrategy, "FSDP1 (FSDPStrategy)")):
            if isinstance(trainer.strategy, kind):
                refuse_sharding(engine)
        self._find_label(callbacks := features.callbacks_of(trainer))
        if stage == "fit":
            features.warn_of_finders(trainer)
            if self.keep_best:
                features.refuse_beside_keep_best(trainer)
                self._refuse_two_keepers(callbacks)
            if features.find(trainer, "LearningRateFinder"):  # it searches in `on_fit_start`, after ours
                vars(trainer)["callbacks"] = sorted(callbacks, key=lambda each: not isinstance(each, Core))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        if trainer.state.fn == "fit" and self._key not in (stored := checkpoint.get("callbacks", {})):
            self._refuse_lost_state(map(str, stored), features.callbacks_of(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A search for the learning rate runs without callbacks, but a hook on the optimizer stays."""
        is_off = getattr(self, "penalty", None) is None or isinstance(getattr(self, "schedule", None), Auto)
        is_fresh = not (trainer.ckpt_path or trainer.global_step)
        if features.find(trainer, "LearningRateFinder") and is_fresh and not is_off:
            self._host = LightningHost(pl_module)
            self._start(trainer, {})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._share_host(features.callbacks_of(trainer), lambda: LightningHost(pl_module))
        self._start(trainer, self._states() if trainer.global_step > 0 else {})
        self._is_training = True
        features.check(trainer, self._hooks())

    def _start(self, trainer: Trainer, saved: State) -> None:
        self._stepped, self._averaged_masks = len(parameters_of(*trainer.optimizers)), []
        self._attach_all(trainer.optimizers, saved)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        has_thawed = self._is_waiting and len(parameters_of(*trainer.optimizers)) != self._stepped
        if has_thawed or trainer.optimizers != self._optimizers:
            self._start(trainer, self._states())
        self._before_a_batch()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        masks = self._masks()
        if list(map(id, masks.values())) != list(map(id, self._averaged_masks)):
            features.mask_averages(trainer, masks)
            self._averaged_masks = list(masks.values())
        if best := self._best():
            best.record.awaits_trainer = features.validates_next(trainer, batch_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._best():
            self._host.note_validation()
            self._take_results()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle()
        self._remove_all()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now, so that the last checkpoint has the weights that training would go on from."""
        if self.keep_best and self._saved and trainer.global_step:  # it has resumed with no step left to take
            trainer.strategy.model_to_device()
            self._host = LightningHost(pl_module)
            self._start(trainer, self._saved)
            self._is_training = True
            self.on_train_end(trainer, pl_module)
            pl_module.cpu()  # as Lightning has left it
        self._end(trainer, ranks_are_alive=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_all()
        if self._is_training and self._best():
            checkpoints.after_the_other_callbacks(trainer, lambda: self._end(trainer, ranks_are_alive=False))
        else:
            self._is_training = False

    def _end(self, trainer: Trainer, ranks_are_alive: bool) -> None:
        if not self._is_training:
            return
        self._is_training = False
        if best := self._best():
            checkpoints.end_on_the_best(trainer, self._host, best, ranks_are_alive)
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
            has_no_gradient = all(p.grad is None for p in parameters_of(optimizer))
            for hook in handle._hooks():
                hook.skips_batch = pl_module.automatic_optimization and has_no_gradient
            if trainer._logger_connector.should_update_logs:
                pl_module.log_dict(self._metrics(index), on_step=True, on_epoch=False, batch_size=1)

    def state_dict(self) -> State:
        return {"format": CALLBACK_FORMAT, "handles": self._states()}

    def load_state_dict(self, state_dict: State) -> None:
        check_state("callback", state_dict, CALLBACK_FORMAT, ("handles",))
        self._remove_all()
        self._optimizers, self._saved = [], state_dict["handles"]
