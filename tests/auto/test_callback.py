import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, TensorDataset

from tests.auto.ridge import TRAIN, VAL, attached, loss, network, regularized
from tests.lightning_support import trainer
from tests.support import assert_same_weights
from torchreg import L2
from torchreg.lightning import Regularize
from torchreg.schedules import Auto

TRAINING, VALIDATION = DataLoader(TensorDataset(*TRAIN), 24), DataLoader(TensorDataset(*VAL), 100)


class Task(LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.error, self.outputs = network(), torchmetrics.MeanAbsoluteError(), []

    def training_step(self, batch, index):
        self.outputs.append(index * self.hparams.lr)
        self.error(outputs := self.net(batch[0]), batch[1])
        value = torch.nn.functional.mse_loss(outputs, batch[1])
        self.log_dict({"loss": value, "error": self.error}, on_epoch=True)
        return {"loss": value}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def auto(**options):
    return Regularize(L2(), mode="decoupled", schedule=Auto(**options))


def test_with_no_arguments_it_equals_the_plain_loop():
    task, callback = Task(), auto()
    task.net[2].p = 0.0
    (fitter := trainer(callback, max_steps=240, log_every_n_steps=240)).fit(task, TRAINING, VALIDATION)
    model = network()
    model[2].p = 0.0
    handle = attached(
        model, optimizer := torch.optim.Adam(model.parameters(), 0.01), None, "decoupled", VALIDATION
    )
    for batch in list(TRAINING) * 120:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    assert_same_weights(task, model, 0)
    assert fitter.logged_metrics["penalty/L2/strength"] == pytest.approx(handle.strength)
    assert fitter.logged_metrics["penalty/L2/pull"] > 0


def test_probes_leave_logs_and_metrics_alone():
    ends = []
    for callbacks in ([], [auto(every=1)]):
        (fitter := trainer(*callbacks)).fit(task := Task(lr=0.0), TRAINING, VALIDATION)
        logged = {key: value for key, value in fitter.callback_metrics.items() if "penalty" not in key}
        ends.append([logged, task.outputs, task.state_dict(), torch.rand(())])
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_batches_pass_the_transfer_hooks_and_the_precision():
    class Data(LightningDataModule):
        def train_dataloader(self):
            return TRAINING

        def val_dataloader(self):
            return [VALIDATION, TRAINING]

        def on_before_batch_transfer(self, batch, index):
            seen.add((len(batch[0]), batch[0].dtype, self.trainer.training))
            return batch

    seen = set()
    trainer(auto(), precision="64-true").fit(Task(), datamodule=Data())
    assert (
        seen >= {(24, torch.float64, True), (100, torch.float64, False)}
        and (100, torch.float64, True) not in seen
    )


def test_resume_is_bit_exact(tmp_path):
    def fitted(epochs, **options):
        (task := Task()).net[2].p = 0.0
        (fitter := trainer(auto(every=3), max_steps=-1, max_epochs=epochs)).fit(
            task, TRAINING, VALIDATION, **options
        )
        return fitter

    fitted(5).save_checkpoint(tmp_path / "last.ckpt")
    assert_same_weights(fitted(12).model, fitted(12, ckpt_path=tmp_path / "last.ckpt").model, 0)


class Manual(Task):
    def __init__(self, lr=0.01):
        super().__init__(lr)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(loss(self.net, batch))
        self.optimizers().step()


def test_manual_optimisation_asks_for_a_loss():
    with pytest.raises(ValueError, match=r"validation_step.*loss="):
        trainer(auto()).fit(Manual(), TRAINING, VALIDATION)
    trainer(callback := auto(loss=lambda module, batch: loss(module.net, batch))).fit(
        Manual(), TRAINING, VALIDATION
    )
    assert callback.handles[0].step == 6


def test_missing_validation_data_is_named():
    with pytest.raises(ValueError, match="needs validation data"):
        trainer(auto()).fit(Task(), TRAINING)


def test_with_no_penalty_it_is_regularize_and_reports(capsys):
    (task := Task()).net[2].p = 0.0
    loader = DataLoader(TensorDataset(*VAL), 32)
    trainer(callback := Regularize(), max_steps=200).fit(task, TRAINING, loader)
    (model := network())[2].p = 0.0
    handle = regularized(model, optimizer := torch.optim.Adam(model.parameters(), 0.01))
    for batch in list(TRAINING) * 100:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    assert_same_weights(task, model, 0)
    report = callback.handles[0].report()
    assert handle.report() == report.replace("net.", "") and report in capsys.readouterr().out
    with pytest.raises(ValueError, match="chooses the mode"):
        Regularize(mode="proximal")


class Validating(Task):
    def training_step(self, batch, index):
        SEEN.append(("training", len(batch[0])))
        return super().training_step(batch, index)

    def validation_step(self, batch, index):
        self.log("val_loss", value := loss(self.net, batch["b"] if isinstance(batch, dict) else batch))
        if torch.is_grad_enabled():
            SEEN.append(("probe", len(batch["b"][0] if isinstance(batch, dict) else batch[0])))
        return value


SEEN = []


def probed(task, *data, **options):
    SEEN.clear()
    trainer(auto(every=1), **options).fit(task, *data)
    assert {size for kind, size in SEEN if kind == "training"} == {24}  # where mixup would be
    return {size for kind, size in SEEN if kind == "probe"}


def test_probes_use_the_loss_of_validation_step():
    assert probed(Validating(), TRAINING, VALIDATION) == {2, 23, 24}  # 256 rows in parts of at most 24


def test_a_combined_loader_is_read_as_the_trainer_reads_it():
    both = CombinedLoader({"a": TRAINING, "b": VALIDATION}, "max_size_cycle")
    assert probed(Validating(), TRAINING, both)


def test_probes_of_a_module_on_pytorch_lightning_are_not_logged():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, index):
            self.log("size", float(len(batch[0])), on_epoch=True, on_step=False)
            return loss(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = pytorch_lightning.Trainer(callbacks=[auto(every=1)], max_epochs=1, accelerator="cpu", **quiet)
    fitter.fit(Old(), TRAINING, VALIDATION)
    assert fitter.callback_metrics["size"] == 24
