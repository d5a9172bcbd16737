"""Beside Lightning's own callbacks and its Tuner."""

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import torchreg
from tests.lightning_support import Task, trainer
from tests.support import assert_same_weights, data_loss
from torchreg import L1, L2
from torchreg.lightning import Regularize
from torchreg.schedules import Auto, TargetSparsity


class Tuned(Task):
    batch_size = 1

    def __init__(self):
        super().__init__()
        self.backbone, self.head = self.net[:4], self.net[4]
        del self.net

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, index):
        return data_loss(self, self.global_step)

    def train_dataloader(self):
        return DataLoader(range(4), self.batch_size)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.01)


def choosing():
    return Regularize(schedule=Auto([7], data_loss))


def test_a_penalty_on_a_frozen_backbone_acts_once_it_thaws():
    def fitted(thaw_at):
        task = Tuned()
        callback = Regularize(torchreg.L2SP(reference=task.state_dict(), include="backbone.*"))
        trainer(callback, callbacks.BackboneFinetuning(thaw_at), max_steps=7).fit(task)
        return callback

    assert fitted(1).handles[0].step == 3
    with pytest.warns(UserWarning, match="stayed frozen"):
        fitted(5)


def test_the_line_with_no_choices_plans_for_thawing_and_pruning():
    trainer(callback := choosing(), callbacks.BackboneFinetuning(1)).fit(Tuned())
    assert "backbone.2.weight" in callback.handles[0].state_dict()["choice"]["terms"]["L2"]
    trainer(callback := choosing(), callbacks.ModelPruning("l1_unstructured")).fit(task := Tuned())
    assert "(gradient)" in callback.handles[0].report() and torchreg.sparsity(task) > 0.3


class ByHand(Task):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        return loss + sum(0.05 * layer.weight.square().sum() for layer in self.net[::2])


def test_pruning_sees_a_gradient_and_refuses_a_write():
    def pruning():
        return callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"])

    trainer(Regularize(L2(0.05)), pruning(), max_steps=22).fit(hooked := Task())
    trainer(pruning(), max_steps=22).fit(plain := ByHand())
    assert_same_weights(hooked, plain, 1e-5)
    with pytest.raises(ValueError, match="ModelPruning"):
        trainer(Regularize(L1(), mode="proximal"), pruning()).fit(Task())


@pytest.mark.parametrize(
    "average",
    [callbacks.EMAWeightAveraging, lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)],
)
def test_averaging_keeps_held_zeros_and_refuses_others(average):
    options = {"max_steps": -1, "max_epochs": 4}
    held = Regularize(L1(), mode="proximal", schedule=TargetSparsity(0.5, hold=True, steps=10))
    trainer(held, average(), **options).fit(task := Tuned())
    assert torchreg.sparsity(task) == pytest.approx(0.5, abs=0.002)
    with pytest.raises(ValueError, match=r"average .* zeros away"):
        trainer(Regularize(L1(0.1), mode="proximal"), average(), **options).fit(Tuned())


def test_the_search_for_a_learning_rate_sees_the_penalty(tmp_path):
    class ByHand(Tuned):
        def training_step(self, batch, index):
            return super().training_step(batch, index) + (term := L2(5.0)(self)) - term.detach()

    curves = []
    for task, ours in ((Tuned(), []), (ByHand(), []), (Tuned(), [callback := Regularize(L2(5.0))])):
        fitter = trainer(*ours, default_root_dir=tmp_path)
        curves.append(
            Tuner(fitter).lr_find(task, min_lr=0.01, num_training=8, update_attr=False).results["loss"]
        )
    assert curves[0] != pytest.approx(curves[2], rel=1e-3) and curves[1] == pytest.approx(curves[2], rel=1e-4)
    fitter.fit(task)
    assert callback.handles[0].step == 6


def test_the_search_for_a_batch_size_says_that_it_runs_alone(tmp_path):
    with pytest.warns(UserWarning, match="Finder runs without"):
        Tuner(trainer(Regularize(L2(0.05)), default_root_dir=tmp_path)).scale_batch_size(
            Tuned(), max_trials=1, max_val=1
        )


def test_a_pause_lasts():
    class Pausing(callbacks.Callback):
        def on_train_batch_end(self, fitter, *args):
            callback.handles[0].paused |= fitter.global_step == 2

    trainer(callback := Regularize(L2()), Pausing()).fit(Task())
    assert callback.handles[0].paused and callback.handles[0].step == 2


def test_handles_outlast_a_validation_and_lost_state_is_refused(tmp_path):
    class Validated(Task):
        def validation_step(self, batch, index): ...

    (fitter := trainer(callback := Regularize(L2()))).fit(task := Validated())
    fitter.save_checkpoint(path := tmp_path / "last.ckpt")
    fitter.validate(task, DataLoader(range(2)), ckpt_path=path, verbose=False)
    assert callback.handles[0].step == 6 and callback.handles[0].metrics()["L2/value"] > 0
    with pytest.raises(ValueError, match="former name"):
        trainer(Regularize(L2(), name="renamed"), max_steps=7).fit(Validated(), ckpt_path=path)
    trainer(Regularize(L2()), new := Regularize(L1(), name="new"), max_steps=7).fit(
        Validated(), ckpt_path=path
    )
    assert new.handles[0].step == 1
