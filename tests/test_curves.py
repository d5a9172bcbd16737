import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, optim
from torch.utils.data import DataLoader, IterableDataset

import torchreg
from tests import transformers_support
from tests.auto.ridge import TRAIN, VAL, batches, fit, loss, network
from tests.auto.test_callback import TRAINING, VALIDATION
from tests.auto.test_keep_best import Validated
from tests.lightning_support import trainer
from tests.support import saved_and_loaded
from torchreg import Curves


def drawn(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield from zip(*TRAIN, strict=True)


def test_a_point_is_the_mean_over_examples_in_eval_mode_with_no_penalty(tmp_path):
    def scores(model, batch):
        return {"loss": loss(model, batch), "error": (model(batch[0]) - batch[1]).abs().mean()}

    torchreg.attach(torchreg.L2(1.0), model := network(), optimizer := optim.SGD(model.parameters()))
    curves = Curves(model, scores, tmp_path, train=[TRAIN], validation=batches(VAL, 100), test=[TRAIN])
    fit(model, optimizer, 3)
    found = curves.log(3)
    assert model.training
    train, validation = (loss(model.eval(), split).item() for split in (TRAIN, VAL))
    assert found == pytest.approx({"train": train, "validation": validation, "test": train})
    assert set(drawn(tmp_path / "train")) == {"loss", "error"}
    assert drawn(tmp_path / "validation")["gap"] == {3: pytest.approx(validation - train)}


def test_an_endless_loader_gives_the_same_examples_each_time():
    curves = Curves(network(), loss, train=DataLoader(Stream(), 7), validation=[VAL])
    assert curves.log(0) == curves.log(1)


@pytest.mark.parametrize(
    ("train", "validation", "verdict"),
    [
        ([1, 0.5, 0.2, 0.1, 0.05], [1, 0.6, 0.5, 0.6, 0.8], "overfits"),
        ([0.45, 0.1, 0.02, 0.01, 0.01], [0.62, 0.3, 0.27, 0.28, 0.29], "overfits"),
        ([1, 0.9, 0.8, 0.7, 0.6], [1, 0.9, 0.8, 0.7, 0.62], "underfits: both losses are close and still"),
        ([1, 0.6, 0.5, 0.5, 0.5], [1, 0.6, 0.5, 0.5, 0.51], "a penalty will not help"),
        ([1, 0.6, 0.5, 0.4, 0.4], [2, 1.6, 1.5, 1.4, 1.4], "different from the start"),
        ([1, 0.5, 0.7, 0.9, 1.2], [1, 0.5, 0.7, 0.9, 1.2], "Both losses have risen"),
    ],
)
def test_the_report(train, validation, verdict):
    def scripted(model, split):
        return torch.tensor(float((train, validation)[split][step]))

    step = 0
    curves = Curves(nn.Identity(), scripted, train=[0], validation=[1])
    for step in range(5):
        curves.log(10 * step)
    assert verdict in curves.report()
    assert f"lowest at step {10 * validation.index(min(validation))}," in curves.report()


def test_a_resume_replaces_the_points_that_are_trained_again(tmp_path):
    first = Curves(model := network(), loss, tmp_path, train=[TRAIN], validation=[VAL])
    first.log(1)
    state = saved_and_loaded(first.state_dict())
    first.log(2), first.log(3)
    second = Curves(model, loss, tmp_path, train=[TRAIN], validation=[VAL])
    second.load_state_dict(state)
    second.log(2)
    assert [point["step"] for point in second.state_dict()["points"]] == [1, 2]
    assert list(drawn(tmp_path / "train")["loss"]) == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": []}, "validation data is empty"),
        ({"loss": lambda *args: torch.nan * loss(*args)}, "NaN or infinite on train"),
        ({"loss": lambda *args: "low"}, "gave str"),
        ({"log_dir": __file__}, "Cannot write"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Curves(network(), **{"loss": loss, "train": [TRAIN], "validation": [VAL]} | options)


def test_lightning_draws_after_each_validation_and_shares_the_check(tmp_path):
    class Counted(Validated):
        def validation_step(self, batch, index):
            calls.append(len(batch[0]))
            super().validation_step(batch, index)

    counts = []
    for extra in ([], [torchreg.lightning.Curves(verbose=False)]):
        calls, keeper = [], torchreg.lightning.Regularize(keep_best=True, verbose=False)
        fitter = trainer(*extra, keeper, logger=CSVLogger(tmp_path, version=0))
        fitter.fit(Counted(), TRAINING, VALIDATION)
        counts.append(calls.count(100))
    assert counts[0] == counts[1]
    points = drawn(tmp_path / "lightning_logs/version_0/validation")["loss"]
    assert list(points) == [2, 4, 6] and points[6] == pytest.approx(fitter.callback_metrics["val_loss"])


def test_the_hugging_face_trainer_draws_its_own_loss_across_a_resume(tmp_path):
    for resume in (None, str(tmp_path / "checkpoint-3")):
        options = {"eval_strategy": "steps", "eval_steps": 3, "max_steps": 6}
        fitter = transformers_support.trainer(tmp_path, curves := torchreg.transformers.Curves(), **options)
        fitter.train(resume)
        evaluated = {e["step"]: e["eval_loss"] for e in fitter.state.log_history if "eval_loss" in e}
        assert drawn(tmp_path / "runs/validation")["loss"] == pytest.approx(evaluated) and len(evaluated) == 2
        assert len(curves._curves.state_dict()["points"]) == 2
