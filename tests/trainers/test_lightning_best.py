"""One best model in Lightning: the trainer's word counts, and its best checkpoint is the model in hand."""

import contextlib
import csv
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import Callback, EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.logger import DummyLogger
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from tests.hooks.ranks import on_two_ranks
from tests.lightning_support import trainer
from tests.test_docs import ROOT, blocks
from tests.trainers.project import Classifier, Data, f1, loader
from tests.validation.classes import TRAIN, VAL, Shadow, accuracy, kept, whole
from tests.validation.test_best import EDITS, assert_obeys
from tests.validation.test_curves import drawn
from torchreg import L1
from torchreg.lightning import Curves, KeepBest, Regularize


def fitted(module, *callbacks, epochs=20, data=None, **options):
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    fitter = trainer(
        *callbacks, **{"max_steps": -1, "max_epochs": epochs, "enable_checkpointing": saves} | options
    )
    fitter.fit(module, *data or (), **{} if data else {"datamodule": Data()})
    return fitter


def in_file(path):
    return torch.load(path)["state_dict"]


@pytest.mark.slow
def test_the_manual_s_project_runs_through_the_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(next(b for b in blocks(ROOT / "docs/recipes.md", "yaml") if "val_f1" in b))
    quiet = [
        "--trainer.logger=CSVLogger",
        "--trainer.logger.save_dir=.",
        "--trainer.enable_progress_bar=false",
    ]
    cli = LightningCLI(
        Classifier, Data, args=["fit", "--config=config.yaml", "--trainer.accelerator=cpu", *quiet]
    )
    printed = re.search(r"by val_f1, .*: val_f1 ([\d.]+)", capsys.readouterr().out)[1]
    code = "from tests.trainers.project import *; print(f1(Classifier.load_from_checkpoint(input())))"
    path = Path(cli.trainer.checkpoint_callback.best_model_path).resolve()
    found = float(subprocess.check_output([sys.executable, "-c", code], input=bytes(path), cwd=ROOT))
    rows = csv.DictReader(Path(cli.trainer.log_dir, "metrics.csv").read_text().splitlines())
    logged = [float(row["val_f1"]) for row in rows if row["val_f1"]]
    assert f"{found:.4g}" == printed and found >= max(logged) and len(logged) == cli.trainer.current_epoch
    assert list(drawn(Path(cli.trainer.log_dir, "validation"))["f1"].values()) == pytest.approx(logged)
    assert len(drawn(Path(cli.trainer.log_dir, "train"))["f1"]) == len(logged)


def test_no_callback_scheduler_logger_or_file_hears_of_the_extra_validations(tmp_path):
    ends = []
    for name, ours in (("plain", []), ("kept", [KeepBest(), Curves(None)])):
        saver = ModelCheckpoint(tmp_path / name, monitor="val_f1", mode="max", save_last=True, save_top_k=2)
        logger, stopper = CSVLogger(tmp_path, name), EarlyStopping("val_f1", mode="max", patience=9)
        fitter = fitted(module := Classifier(), saver, stopper, *ours, epochs=40, logger=logger)
        files = {path.name: in_file(path) for path in (tmp_path / name).glob("[el]*.ckpt")}
        ends.append([files, fitter.optimizers[0].param_groups[0]["lr"], fitter.global_step, torch.rand(())])
        ends[-1].append(hash(Path(logger.log_dir, "metrics.csv").read_text()))
    assert_close(*ends, atol=0, rtol=0)
    assert_close(in_file(saver.best_model_path), module.state_dict(), atol=0, rtol=0)
    assert saver.best_model_score == f1(module) >= max(saver.best_k_models.values())
    assert fitter.test(datamodule=Data(), ckpt_path="best", verbose=False)[0]["val_f1"] == f1(module)


@pytest.mark.parametrize("owner", ["trainer", "logger"])
def test_what_validation_writes_to_the_log_folder_stays_as_without_the_callbacks(owner, tmp_path):
    class Plots(Classifier):
        def on_fit_start(self):
            Path(self.logger.log_dir, "plots").mkdir(parents=True)

        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.write(f"batch-{index}")

        def on_validation_epoch_end(self):
            self.write(f"epoch-{self.current_epoch}")

        def write(self, name):
            Path(getattr(self, owner).log_dir, "plots", name).write_text(str(self(VAL[0][:1]).tolist()))

    files = []
    for name, ours in (("plain", []), ("kept", [KeepBest(), Curves(None)])):
        saver, logger = ModelCheckpoint(monitor="val_f1", mode="max"), CSVLogger(tmp_path, name)
        fitted(Plots(), saver, *ours, epochs=4, logger=logger)
        files.append({path.name: path.read_text() for path in Path(logger.log_dir, "plots").iterdir()})
    assert files[0] == files[1] and len(files[0]) == 8


def test_an_end_hook_that_the_monitor_does_not_need_runs_only_in_the_trainer_s_turn(tmp_path):
    class Writes(Classifier):
        def on_validation_epoch_end(self):
            with (tmp_path / "epochs.txt").open("a") as file:
                print(self.current_epoch, file=file)

    saver = ModelCheckpoint(tmp_path, monitor="val_f1", mode="max")
    fitted(module := Writes(), KeepBest(), Curves(None), saver, epochs=6, num_sanity_val_steps=0)
    assert (tmp_path / "epochs.txt").read_text().split() == list("012345")
    assert saver.best_model_score == f1(module)


def test_an_end_hook_that_logs_the_monitor_again_has_the_last_word(tmp_path):
    class Twice(Classifier):
        def on_validation_epoch_end(self):
            self.log("val_f1", 10 + accuracy(self))

    saver = ModelCheckpoint(tmp_path, monitor="val_f1", mode="max")
    fitted(module := Twice(), KeepBest(), saver, epochs=6)
    assert saver.best_model_score == pytest.approx(10 + accuracy(module))


class Logs(Classifier):
    def __init__(self, **values):
        super().__init__()
        self.values = values

    def validation_step(self, batch, index, dataloader_idx=0):
        logits = self(batch[0])
        for name, function in self.values.items():
            self.log(name, function(logits, batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def size(logits, labels):
    return logits.square().mean()


def right(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


@pytest.mark.parametrize("how", ["checkpoint", "stopping", "named"])
def test_the_declared_loss_chooses_and_an_open_choice_is_refused(how, tmp_path):
    module = Logs(val_aux_loss=size, val_ce_loss=F.cross_entropy, val_acc=right)
    callback = Regularize(keep_best=True, loss="val_ce_loss" if how == "named" else None)
    monitor = {
        "checkpoint": [ModelCheckpoint(tmp_path, monitor="val_ce_loss")],
        "stopping": [EarlyStopping("val_ce_loss")],
    }
    fitted(module, callback, *monitor.get(how, []))
    assert "by val_ce_loss, and kept" in (report := callback.handles[0].report())
    assert f"validation loss {whole(module):.4g}" in report and whole(module) < 1
    with pytest.raises(ValueError, match=r"It has 'val_aux_loss', 'val_ce_loss'\. Name it with loss="):
        fitted(module, KeepBest())
    with pytest.raises(ValueError, match=r"loss is 'typo'.* 'val_aux_loss', 'val_ce_loss', 'val_acc'"):
        fitted(module, KeepBest("typo"))


def test_the_monitored_loader_chooses(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="val_loss/dataloader_idx_1")
    other = loader((VAL[0], (VAL[1] + 1) % 4))
    fitted(
        module := Logs(val_loss=F.cross_entropy),
        callback := KeepBest(),
        saver,
        data=[loader(TRAIN), [other, loader(VAL)]],
    )
    assert kept(callback.handles[0])["loss"] == pytest.approx(whole(module)) == saver.best_model_score
    assert whole(module) <= min(saver.best_k_models.values())


def test_a_metric_that_only_a_callback_logs_has_the_last_word(tmp_path):
    class Accuracy(Callback):
        def on_train_epoch_end(self, trainer, module):
            module.log("own", accuracy(module))

    saver = ModelCheckpoint(tmp_path, monitor="own", mode="max")
    fitted(module := Classifier(), callback := KeepBest(), Accuracy(), saver)
    assert accuracy(module) == pytest.approx(max(saver.best_k_models.values()))
    assert f"own {accuracy(module):.4g}" in callback.handles[0].report()
    assert "does not give 'own'" in callback.handles[0].report()


class Thresholds(Classifier):
    def validation_step(self, batch, index):
        self.log("val_loss", F.nll_loss((chances := self(batch[0]).softmax(1)).log(), batch[1]))
        chances[chances < 0.1] = 0  # autograd has saved them


class Fills(Classifier):
    def on_validation_epoch_start(self):
        self.logits, self.filled = torch.zeros(len(VAL[0]), 4), 0

    def validation_step(self, batch, index):
        self.log("val_loss", F.cross_entropy(logits := self(batch[0]), batch[1]))
        self.logits[self.filled : self.filled + len(logits)] = logits
        self.filled += len(logits)


@pytest.mark.parametrize("kind", [Thresholds, Fills])
def test_a_step_that_writes_in_place_ends_on_the_model_of_a_plain_one(kind):
    fitted(plain := Classifier(), Regularize(keep_best=True), epochs=8)
    fitted(module := kind(), callback := Regularize(keep_best=True), epochs=8)
    assert_close(module.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)
    assert kept(callback.handles[0])["factor"] != 1


def test_a_module_that_validates_its_own_average_is_judged_by_that(tmp_path):
    class Averaged(Classifier):
        def on_fit_start(self):
            self.register_buffer("average", parameters_to_vector(self.parameters()).detach())

        def on_train_batch_end(self, *args):
            self.average.lerp_(parameters_to_vector(self.parameters()).detach(), 0.3)

        def on_validation_start(self):
            self.trained = parameters_to_vector(self.parameters()).detach()
            self.write(self.average)

        def on_validation_end(self):
            self.write(self.trained)

        def write(self, vector):
            for p, part in zip(
                self.parameters(), vector.split([p.numel() for p in self.parameters()]), strict=True
            ):
                p.data.copy_(part.view_as(p))

    saver = ModelCheckpoint(tmp_path, monitor="val_loss")
    fitter = fitted(module := Averaged(), callback := KeepBest(), saver, epochs=14)
    own = fitter.validate(module, datamodule=Data(), verbose=False)[0]["val_loss"]
    assert own <= min(saver.best_k_models.values()) and f"val_loss {own:.4g}," in callback.handles[0].report()


class Shadowed(Classifier):
    def __init__(self):
        super().__init__()
        self.shadow = Shadow(self)

    def on_train_batch_end(self, *args):
        self.shadow.update(self)

    def validation_step(self, batch, index):
        with self.shadow.swapped_into(self):
            super().validation_step(batch, index)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shadow"] = self.shadow

    def on_load_checkpoint(self, checkpoint):
        self.shadow = checkpoint["shadow"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def validated(module, monitor):
    return trainer().validate(module, datamodule=Data(), verbose=False)[0][monitor]


@pytest.mark.parametrize(("monitor", "fails"), [("val_loss", False), ("val_f1", False), ("val_loss", True)])
def test_state_that_only_a_checkpoint_has_is_not_left_behind(monitor, fails, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor=monitor, mode="max" if "f1" in monitor else "min")
    module = Shadowed()
    with contextlib.suppress(OSError):
        fitted(module, callback := KeepBest(), saver, *[failing(OSError, 70)] * fails, epochs=25)
    ((path, logged),), report = saver.best_k_models.items(), callback.handles[0].report()
    assert validated(module, monitor) == pytest.approx(logged) and saver.best_model_path == path
    assert f" {logged:.4g}, against" in report and path in report and "then, and" not in report


@pytest.mark.parametrize("makes_zeros", [False, True])
def test_the_trainer_s_checkpoint_does_not_stand_in_where_it_is_worse_or_may_be_dense(makes_zeros, tmp_path):
    class Loading(Classifier):
        def on_load_checkpoint(self, checkpoint): ...

    others = [Regularize(L1(1e-3), mode="proximal"), failing(OSError, 70)] if makes_zeros else []
    saver = ModelCheckpoint(tmp_path, monitor="val_loss")
    with contextlib.suppress(OSError):
        fitted(Loading(), KeepBest(), saver, *others, epochs=25)
    assert Path(saver.best_model_path).name == "keep_best.ckpt"


def test_batches_with_their_steps_first_weigh_as_in_lightning():
    class Transposed(Classifier):
        def forward(self, x):
            return self.net(x.T)

    def collate(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x.T, y

    data = [loader(rows, 64, collate_fn=collate) for rows in (TRAIN, VAL)]
    fitter = fitted(module := Transposed(), callback := KeepBest(), data=data)
    logged = fitter.validate(module, data[1], verbose=False)[0]["val_loss"]
    assert kept(callback.handles[0])["loss"] == pytest.approx(logged)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_kept_weights_obey_a_limit_that_the_module_applies_by_hand(edit):
    class Limited(Classifier):
        def on_train_batch_end(self, *args):
            edit(self.net)

    fitted(module := Limited(), KeepBest())
    assert_obeys(edit, module.net)


def test_a_metric_that_training_feeds_too_does_not_choose(tmp_path):
    class Shared(Classifier):
        def training_step(self, batch, index):
            self.f1.update(self(batch[0]), batch[1])
            return super().training_step(batch, index)

    saver = ModelCheckpoint(tmp_path, monitor="val_f1", mode="max", save_top_k=-1)
    fitted(module := Shared(), callback := KeepBest(), saver)
    assert f"val_f1 {f1(module):.4g}," in callback.handles[0].report()
    assert "a metric that training updates too" in callback.handles[0].report()
    assert f1(module) >= max(f1(Shared.load_from_checkpoint(path)) for path in saver.best_k_models)


def test_a_hook_may_read_what_training_has_logged(tmp_path):
    class Gap(Classifier):
        def training_step(self, batch, index):
            self.log("train_loss", value := super().training_step(batch, index))
            return value

        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                self.log(
                    "gap",
                    self.trainer.callback_metrics["val_loss"] - self.trainer.logged_metrics["train_loss"],
                )

    fitted(Gap(), callback := KeepBest(), ModelCheckpoint(tmp_path, monitor="val_f1", mode="max"))
    assert "only the trainer's" not in callback.handles[0].report()


@pytest.mark.parametrize("monitor", ["val_f1", "val_loss", "worst"])
def test_a_hook_that_needs_the_trainer_s_own_turn_leaves_the_choice_to_its_results(monitor, tmp_path):
    class Means(Classifier):
        def training_step(self, batch, index):
            self.losses.append((value := super().training_step(batch, index)).detach())
            return value

        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.log("worst", F.cross_entropy(self(batch[0]), batch[1]), reduce_fx="max")

        def on_validation_start(self): ...  # so that the end hook has to run

        def on_validation_epoch_end(self):
            if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                self.log("train_loss", torch.stack(self.losses).mean())  # there are none just after this
                self.losses.clear()

    (module := Means()).losses = []
    saver = ModelCheckpoint(tmp_path, monitor=monitor, mode="max" if monitor == "val_f1" else "min")
    fitter = fitted(module, callback := KeepBest(), saver)
    report, (logged,) = callback.handles[0].report(), saver.best_k_models.values()
    own = fitter.validate(module, datamodule=Data(), verbose=False)[0][monitor]
    assert (own >= logged if saver.mode == "max" else own <= logged) and f" {own:.4g}," in report
    assert kept(callback.handles[0])["loss"] == pytest.approx(whole(module.net))
    assert ("raised RuntimeError('stack" in report) == (monitor != "val_loss")


def test_a_loss_that_the_trainer_reduces_in_its_own_way_is_the_trainer_s():
    class Worst(Logs):
        def validation_step(self, batch, index):
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), reduce_fx="max")

    fitter = fitted(module := Worst(), callback := KeepBest())
    (own,) = fitter.validate(module, datamodule=Data(), verbose=False)
    assert f"val_loss {own['val_loss']:.4g}, against" in callback.handles[0].report()
    assert kept(callback.handles[0])["factor"] != 1


def test_the_trainer_s_limits_count(tmp_path):
    limits = {
        "limit_train_batches": 1,
        "limit_val_batches": 2,
        "check_val_every_n_epoch": 50,
        "num_sanity_val_steps": 0,
    }
    fitted(
        module := Logs(val_loss=F.cross_entropy),
        callback := KeepBest(),
        Curves(tmp_path),
        epochs=100,
        **limits,
    )
    assert kept(callback.handles[0])["loss"] == pytest.approx(whole(module, [part[:128] for part in VAL]))
    assert drawn(tmp_path / "train")["loss"][100] < 0.01


def test_a_second_fit_on_other_data_keeps_its_own_best():
    fitter = fitted(
        module := Logs(val_loss=F.cross_entropy),
        callback := Regularize(keep_best=True),
        curves := Curves(None),
    )
    train, validation = ((x, (y + 1) % 4) for x, y in (TRAIN, VAL))
    fitter.fit_loop.max_epochs = 40
    fitter.fit(module, loader(train), loader(validation))
    assert kept(callback.handles[0])["step"] > 60 and curves.state_dict()["points"][0]["step"] > 60
    assert kept(callback.handles[0])["loss"] == pytest.approx(whole(module, validation))


def failing(error, step=40):
    def fail(trainer, *others):
        if trainer.global_step == step:
            raise error

    return LambdaCallback(on_train_batch_start=fail)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_after_ctrl_c_or_an_error(error, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *args: None)  # Lightning would leave Ctrl-C ignored
    saver, module = ModelCheckpoint(tmp_path, save_on_exception=True, save_last=True), Classifier()
    with pytest.raises((SystemExit, ZeroDivisionError)):
        fitted(module, KeepBest(), saver, failing(error))
    assert f"validation loss {whole(module):.4g}" in capsys.readouterr().out
    assert_close(in_file(saver.best_model_path), module.state_dict(), atol=0, rtol=0)
    fitted(plain := Classifier(), max_steps=40)
    assert_close(in_file(saver.last_model_path), plain.state_dict(), atol=0, rtol=0)


def test_a_resume_with_no_step_left_still_ends_on_the_best(tmp_path, capsys):
    modules = []
    for path in (None, tmp_path / "last.ckpt"):
        saver = ModelCheckpoint(tmp_path, save_last=True)
        fitter = trainer(
            Regularize(keep_best=True), Curves(None), saver, max_steps=60, enable_checkpointing=True
        )
        fitter.fit(module := Classifier(), datamodule=Data(), ckpt_path=path)
        assert_close(in_file(saver.best_model_path), module.state_dict(), atol=0, rtol=0)
        assert f"validation loss {whole(module.net):.4g}" in capsys.readouterr().out
        modules.append(module)
    assert whole(modules[1].net) == pytest.approx(whole(modules[0].net), rel=1e-3)


@pytest.mark.parametrize(
    "rows", [(TRAIN[0], F.one_hot(TRAIN[1]).float()), (*TRAIN, TRAIN[1])], ids=["mixed", "longer"]
)
def test_training_batches_that_validation_cannot_take_are_refused_by_name(rows):
    class Strict(Logs):
        def validation_step(self, batch, index):
            _, _ = batch
            super().validation_step(batch, index)

    module, data = Strict(val_loss=F.cross_entropy, right=right), (loader(rows), loader(VAL))
    with pytest.raises(ValueError, match="pass train= with batches like validation's"):
        fitted(module, Curves(None), data=data)
    fitted(module, Curves(None, train=[TRAIN]), data=data, epochs=1)


def test_a_file_of_the_user_s_is_not_overwritten(tmp_path):
    (tmp_path / "keep_best.ckpt").write_text("theirs")
    fitted(Classifier(), KeepBest(), saver := ModelCheckpoint(tmp_path), epochs=2)
    assert (
        saver.best_model_path.endswith("keep_best-2.ckpt")
        and (tmp_path / "keep_best.ckpt").read_text() == "theirs"
    )
    with pytest.raises(ValueError, match="Two callbacks"):
        fitted(Classifier(), KeepBest(), Regularize(keep_best=True))


def test_a_fault_in_validation_step_is_not_hidden():
    def too_large(logits, labels):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        fitted(Logs(val_loss=too_large), Regularize(), num_sanity_val_steps=0)


def test_a_step_that_needs_training_to_have_begun_says_what_to_do():
    class Annealed(Classifier):
        def on_train_epoch_start(self):
            self.weight = self.current_epoch / 10

        def validation_step(self, batch, index):
            self.log("val_loss", self.weight * F.cross_entropy(self(batch[0]), batch[1]))

    with pytest.raises(AttributeError, match="Set what it needs in __init__"):
        fitted(Annealed(), KeepBest(), num_sanity_val_steps=0)


def test_a_step_that_needs_its_hooks_and_a_scheduler_that_a_hook_steps(tmp_path):
    class Manual(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()

        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch, index):
            self.outputs.append(right(self(batch[0]), batch[1]))
            return F.cross_entropy(self(batch[0]), batch[1])

        def on_validation_epoch_end(self):
            self.log("val_acc", sum(self.outputs) / len(self.outputs))
            self.lr_schedulers().step(1.0)
            del self.outputs

    rates = []
    for ours in ([], [Regularize(keep_best=True)]):
        saver = ModelCheckpoint(tmp_path / str(len(ours)), monitor="val_acc", mode="max")
        rates.append(fitted(Manual(), saver, *ours, epochs=10).optimizers[0].param_groups[0]["lr"])
    assert rates[0] == rates[1] < 0.02 and "by val_acc" in ours[0].handles[0].report()


def test_curves_of_several_training_loaders(tmp_path):
    class Both(Classifier):
        def training_step(self, batch, index):
            return super().training_step(batch["labelled"], index) + 0 * self(batch["plain"][0]).sum()

    loaders = {"plain": loader(VAL[:1]), "labelled": loader(TRAIN)}
    fitted(module := Both(), Curves(tmp_path), epochs=1, data=[loaders, loader(VAL)])
    assert drawn(tmp_path / "train")["loss"] == {7: pytest.approx(whole(module, TRAIN))}


@pytest.mark.parametrize("has_logger", [False, True])
def test_each_run_draws_in_a_folder_of_its_own(has_logger, tmp_path):
    class Remote(DummyLogger):
        save_dir = str(tmp_path)

    for epochs in (2, 1):
        fitted(
            Classifier(), Curves(), epochs=epochs, logger=has_logger and Remote(), default_root_dir=tmp_path
        )
    assert [len(drawn(tmp_path / name / "validation")["loss"]) for name in ("curves", "curves-2")] == [2, 1]


def on_a_rank(folder, rank):
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    found = {}
    for name, monitor, ending in (
        ("loss", "val_loss", []),
        ("f1", "val_f1", []),
        ("error", "val_f1", [failing(OSError, 15)]),
    ):
        saver = ModelCheckpoint(folder / name, monitor=monitor, mode="max" if "f1" in monitor else "min")
        module, callback = Classifier(), Regularize(keep_best=True)
        with contextlib.suppress(OSError):
            fitted(module, callback, Curves(None), saver, *ending, epochs=12, strategy="ddp", devices=2)
        found[name] = module.state_dict(), saver.best_model_path, saver.best_model_score
    for path in (None, folder / "ended" / "last.ckpt"):
        savers = (
            ModelCheckpoint(folder / "resumed", monitor="val_f1", mode="max"),
            ModelCheckpoint(folder / "ended", save_last=True),
        )
        fitter = trainer(
            KeepBest(), *savers, max_steps=30, enable_checkpointing=True, strategy="ddp", devices=2
        )
        fitter.fit(module := Classifier(), datamodule=Data(), ckpt_path=path)
    found["resumed"] = module.state_dict(), savers[0].best_model_path, savers[0].best_model_score
    saver = ModelCheckpoint(folder / "shadowed", monitor="val_loss")
    fitted(module := Shadowed(), KeepBest(), saver, epochs=40, strategy="ddp", devices=2)
    found["shadowed"] = module.shadow.weights, saver.best_model_path

    class OutOfTurn(Classifier):
        def on_validation_epoch_end(self):
            self.log("score", 1 / len(self.trainer.callbacks), sync_dist=True)

    with pytest.raises(ZeroDivisionError) as caught:
        fitted(OutOfTurn(), KeepBest(), ModelCheckpoint(folder, monitor="score"), strategy="ddp", devices=2)
    return found | {"notes": caught.value.__notes__}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(
        functools.partial(on_a_rank, tmp_path_factory.mktemp("fits")), tmp_path_factory.mktemp("ranks")
    )


@pytest.mark.parametrize("name", ["loss", "f1", "error", "resumed"])
@pytest.mark.slow
def test_under_ddp(name, ranks):
    (weights, path, score), other = (each[name] for each in ranks)
    assert_close([weights, weights], [other[0], in_file(path)], atol=0, rtol=0)
    (module := Classifier()).load_state_dict(weights)
    assert Path(path).name == ("keep_best-2.ckpt" if name == "resumed" else "keep_best.ckpt")
    assert score == pytest.approx(whole(module) if name == "loss" else f1(module))


@pytest.mark.slow
def test_under_ddp_all_ranks_take_the_checkpoint_that_has_more_state(ranks):
    (weights, path), other = (each["shadowed"] for each in ranks)
    stored = torch.load(path, weights_only=False)["shadow"].weights
    assert_close([weights, weights], [other[0], stored], atol=0, rtol=0)
    assert Path(path).name.startswith("epoch=")


@pytest.mark.slow
def test_under_ddp_a_hook_that_fails_out_of_turn_says_who_ran_it(ranks):
    assert all("keep_best ran this validation between" in each["notes"][0] for each in ranks)
