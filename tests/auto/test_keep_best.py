"""`keep_best` leaves the best of the weights and of their average, and changes no step."""

import copy
from types import SimpleNamespace

import pytest
import schedulefree
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint, WeightAveraging
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import torchreg
from tests import transformers_support
from tests.auto.ridge import TRAIN, VAL, batches, fit, loss, network
from tests.auto.test_callback import TRAINING, VALIDATION, Task
from tests.lightning_support import trainer
from tests.support import assert_same_weights, saved_and_loaded
from torchreg.lightning import Regularize
from torchreg.schedules import TargetSparsity
from torchreg.trainers.lightning_features import validates_next


def start(keep_best=True, loss=loss, lr=0.01):
    (model := network())[2].p = 0.0
    optimizer = optim.Adam(model.parameters(), lr)
    return model, optimizer, torchreg.regularize(model, optimizer, [VAL], loss, keep_best=keep_best)


def validation_loss(model):
    return loss(copy.deepcopy(model).eval(), VAL).item()


@pytest.mark.parametrize("steps", [3, 50, 250])
def test_it_changes_no_step_and_ends_on_the_lowest_check(steps):
    def recorded(model, batch):
        value = loss(model, batch)
        checks.extend([value.item()] * (len(batch[0]) == len(VAL[0])))
        return value

    checks = []
    plain, (model, optimizer, handle) = start(False), start(loss=recorded)
    checks.clear()
    fit(*plain[:2], steps)
    fit(model, optimizer, steps)
    assert_close(model.state_dict(), plain[0].state_dict(), atol=0, rtol=0)
    handle.load_best()
    assert validation_loss(model) == pytest.approx(min(checks))
    assert validation_loss(model) <= validation_loss(plain[0])
    assert f"validation loss {min(checks):.4g}, against {validation_loss(plain[0]):.4g}" in handle.report()


def test_the_average_is_the_hand_written_one_with_its_buffers():
    model, optimizer, handle = start()
    mean, lowest, checked = copy.deepcopy(model.state_dict()), torch.inf, 0

    def move(toward, share):
        for name, tensor in toward.items():
            mean[name] = mean[name] + (min(share, 1) if tensor.is_floating_point() else 1) * (
                tensor - mean[name]
            )

    for step in range(1, 61):
        fit(model, optimizer, [step])
        if step % 2 == 0:
            move(model.state_dict(), 2 / (0.15 * step))
        state = handle.state_dict()["best"]
        if state["last"] and state["last"][0] == step:
            for candidate in (model.state_dict(), mean):
                (other := network()).load_state_dict(candidate)
                if validation_loss(other) < lowest:
                    lowest, best = validation_loss(other), other.state_dict()
            move(best, (step - checked) / (0.15 * step))
            checked = step
    assert_close((state["average"], state["kept"]["weights"]), (mean, best))


def test_the_average_wins_where_the_weights_jitter():
    model = nn.Linear(40, 1)
    optimizer = optim.SGD(model.parameters(), 0.03)
    handle = torchreg.regularize(model, optimizer, [VAL], loss, keep_best=True)
    for batch in batches(VAL, 4) * 3:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    handle.load_best()
    assert "kept the running average" in handle.report()


@settings(max_examples=3)
@given(stop=st.integers(1, 140))
def test_resume_is_bit_exact(stop):
    unbroken, first, second = start(), start(), start()
    fit(*unbroken[:2], 140)
    fit(*first[:2], stop)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(saved_and_loaded(source.state_dict()))
    fit(*second[:2], range(stop, 140))
    unbroken[2].load_best(), second[2].load_best()
    assert_close(unbroken[0].state_dict(), second[0].state_dict(), atol=0, rtol=0)
    assert unbroken[2].report() == second[2].report()


def test_frozen_weights_are_not_copied():
    (model := network())[0].requires_grad_(False)
    optimizer = optim.Adam(model[4].parameters())
    handle = torchreg.regularize(model, optimizer, [VAL], loss, keep_best=True)
    fit(model, optimizer, 8)
    best = handle.state_dict()["best"]
    assert "4.weight" in best["average"] and "0.weight" not in best["average"] | best["kept"]["weights"]


def test_a_run_that_diverges_ends_on_its_last_good_check():
    model, optimizer, handle = start()
    fit(model, optimizer, 8)
    model[0].weight.data[0, 0] = torch.nan
    fit(model, optimizer, 8)
    handle.load_best()
    assert validation_loss(model) < 3


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="keep_best=True"):
        start(False)[2].load_best()
    with pytest.raises(ValueError, match="would be lost"):
        start(False)[2].load_state_dict(start()[2].state_dict())
    optimizer = schedulefree.AdamWScheduleFree((model := network()).parameters())
    with pytest.raises(ValueError, match="averages the weights itself"):
        torchreg.regularize(model, optimizer, [VAL], loss, keep_best=True)
    with pytest.raises(ValueError, match="would each choose"):
        trainer(Regularize(keep_best=True), WeightAveraging()).fit(Task(), TRAINING, VALIDATION)


def test_the_best_weights_obey_a_constraint():
    model, optimizer, handle = start()
    fit(model, optimizer, 12)
    torchreg.constrain(torchreg.L2(), model, optimizer, bound=0.5)
    fit(model, optimizer, 12)
    handle.load_best()
    assert torchreg.L2()(model) <= 0.5001


class Validated(Task):
    def __init__(self):
        super().__init__()
        self.net[2].p = 0.0

    def validation_step(self, batch, index):
        self.log("val_loss", loss(self.net, batch))


def test_beside_early_stopping_it_is_no_worse_than_the_best_checkpoint(tmp_path):
    callback, saver = Regularize(keep_best=True), ModelCheckpoint(tmp_path, monitor="val_loss")
    stopper = EarlyStopping("val_loss", patience=10)
    fitter = trainer(callback, saver, stopper, max_steps=500, enable_checkpointing=True)
    fitter.fit(task := Validated(), TRAINING, VALIDATION)
    assert fitter.global_step < 60
    assert validation_loss(task.net) <= saver.best_model_score + 1e-6
    assert "was lowest at step" in (report := callback.handles[0].report()) and "No overfitting" not in report


@pytest.mark.parametrize(
    ("penalty", "stop", "interval", "monitor"),
    [
        (None, 16, 1.0, None),
        (torchreg.L1(1e-3), 16, 1.0, None),
        (None, 15, 1, None),
        (None, 15, 1, "val_loss"),
    ],
)
def test_lightning_s_last_checkpoint_has_the_weights_that_training_goes_on_from(
    penalty, stop, interval, monitor, tmp_path
):
    def fitted(steps, **options):
        when = {"monitor": monitor, "save_top_k": -1} if monitor else {"every_n_train_steps": steps}
        saver = ModelCheckpoint(tmp_path / str(steps), "{step}", **when)
        callback = Regularize(penalty, keep_best=True, verbose=False)
        fitter = trainer(
            callback, saver, max_steps=steps, val_check_interval=interval, enable_checkpointing=True
        )
        # Equal batches, since Lightning starts the data afresh in a resumed epoch.
        fitter.fit(task := Validated(), DataLoader([TRAIN, TRAIN], None), VALIDATION, **options)
        return task, (path := tmp_path / f"{steps}/step={steps}.ckpt"), torch.load(path)["state_dict"]

    resumed, path, resumed_last = fitted(30, ckpt_path=fitted(stop)[1])
    path.unlink()
    task, _, last = fitted(30)
    assert_close([resumed_last, resumed.state_dict()], [last, task.state_dict()], atol=0, rtol=0)
    assert not last["net.0.weight"].equal(task.net[0].weight)


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize(("epochs", "interval"), [(1, 1.0), (3, 1.0), (1, 2), (None, 7)])
def test_each_of_lightning_s_validations_is_foreseen(epochs, interval, has_length):
    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            foreseen.extend([trainer.global_step] * validates_next(trainer, batch_idx))

        def on_validation_end(self, trainer, module):
            seen.extend([trainer.global_step] * (not trainer.sanity_checking))

    class Stream(IterableDataset):
        def __iter__(self):
            return iter([TRAIN] * 5)

    foreseen, seen = [], []
    fitter = trainer(Watch(), max_steps=30, check_val_every_n_epoch=epochs, val_check_interval=interval)
    fitter.fit(Validated(), DataLoader([TRAIN] * 5 if has_length else Stream(), None), VALIDATION)
    assert seen and foreseen == seen


def test_the_best_weights_obey_a_sparsity_target():
    schedule = TargetSparsity(0.8, steps=30, hold=True)
    callback = Regularize(torchreg.L1(0.1), mode="proximal", schedule=schedule, keep_best=True)
    trainer(callback, max_steps=50).fit(task := Validated(), TRAINING, VALIDATION)
    assert torchreg.sparsity(task) == pytest.approx(0.8, abs=0.01)


def test_the_hugging_face_trainer_ends_on_the_best_and_resumes(tmp_path):
    def trained(*callbacks, resume=None):
        options = {"model": transformers_support.Regression(), "learning_rate": 0.5, "max_steps": 9}
        fitter = transformers_support.trainer(tmp_path / str(len(callbacks)), *callbacks, **options)
        fitter.train(resume)
        return SimpleNamespace(model=fitter.model, loss=fitter.evaluate()["eval_loss"])

    plain, callback = trained(), torchreg.transformers.Regularize(keep_best=True)
    kept = trained(callback)
    assert kept.loss == pytest.approx(callback.handles[0].state_dict()["best"]["kept"]["loss"])
    assert kept.loss <= plain.loss
    again = torchreg.transformers.Regularize(keep_best=True)
    assert_same_weights(kept.model, trained(again, resume=str(tmp_path / "1/checkpoint-6")).model, 0)
