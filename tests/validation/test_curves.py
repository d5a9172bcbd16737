import shutil

import fsspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, optim
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.tensorboard import SummaryWriter

import torchreg
from tests import transformers_support
from tests.auto.ridge import TRAIN, VAL, batches, data, fit, loss, network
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


@pytest.mark.parametrize(("rows", "read"), [(128, 128), (320, 80)])
def test_a_large_model_s_train_curve_reads_a_quarter_of_a_short_epoch(rows, read):
    def counted(model, batch):
        seen.extend(batch[0][:, 0].tolist())
        return model(batch[0]).mean()

    (model := nn.Linear(1, 1)).ballast = nn.Parameter(torch.zeros(1_000_000))
    train, seen = [(part,) for part in torch.arange(1.0, rows + 1)[:, None].split(16)], []
    curves = Curves(model, counted, train=train, validation=[(torch.zeros(4, 1),)])
    seen.clear()
    found, sampled = curves.log(0)["train"], torch.tensor([row for row in seen if row])
    assert len(sampled) == len(sampled.unique()) == read
    assert found == pytest.approx(model(sampled[:, None]).mean().item())
    assert sampled.mean() == pytest.approx(rows / 2, rel=0.15)  # from all over the epoch


def test_the_callback_draws_the_train_batches_that_it_is_given():
    other = TRAIN[0], TRAIN[1] + 5
    curves = torchreg.lightning.Curves(None, train=[other], verbose=False)
    trainer(curves).fit(module := Validated(), TRAINING, VALIDATION)
    expected = loss(module.net.eval(), other).item()
    assert curves.state_dict()["points"][-1]["scores"]["train"]["loss"] == pytest.approx(expected)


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
        ([1.9, 1.2, 0.95, 0.92, 0.919], [1.9, 1.3, 1.18, 1.17, 1.169], "overfits"),
        ([1, 0.8, 0.7, 0.7, 0.7], [0.9, 0.5, 0.4, 0.4, 0.4], "Augmentation"),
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


@pytest.mark.parametrize(
    ("shift", "last_noise", "verdict"),
    [(0, 1e-5, "overfits"), (1, 1e-5, "different from the start"), (0, 0.03, "different from the start")],
)
def test_a_quick_learner_s_early_gap_is_no_shift(shift, last_noise, verdict):
    """The losses are those of an MLP on 300 digits, which ends with every one of them memorised."""
    losses = [(1.401, 1.554), (0.427, 0.565), (0.079, 0.193), (0.006, 0.137), (0.001, 0.151), (0.0, 0.16)]
    points = [
        {"step": step, "scores": {"train": {"loss": train}, "validation": {"loss": validation + shift}}}
        for step, (train, validation) in enumerate(losses)
    ]
    points[0]["scores"]["noise"], points[-1]["scores"]["noise"] = {"gap": 0.04}, {"gap": last_noise}
    curves = Curves(network(), loss, train=[TRAIN], validation=[VAL])
    curves.load_state_dict({"format": 1, "points": points})
    assert verdict in curves.report()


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


def verdict_of(report):
    return next(line for line in report.splitlines() if "was lowest at" in line).partition("a gap of")[2]


@settings(max_examples=60)
@given(
    losses=st.lists(st.tuples(st.integers(0, 64), st.integers(0, 64)), min_size=3, max_size=8),
    constant=st.sampled_from([-8, 0.875, 64]),
)
def test_no_constant_changes_the_verdict(losses, constant):
    reports = []
    for added in (0, constant):
        now = [0.0, 0.0]
        curves = Curves(
            nn.Identity(), lambda _, split, now=now: torch.tensor(now[split]), train=[0], validation=[1]
        )
        for step, pair in enumerate(losses):
            now[:] = [each / 32 + added for each in pair]
            curves.log(step)
        reports.append(verdict_of(curves.report()))
    assert reports[0] == reports[1]


@pytest.mark.parametrize("constant", [0, 0.919, 100])
@pytest.mark.parametrize(("rows", "verdict"), [(48, "overfits"), (4000, "will not help")])
def test_the_verdict_on_a_real_run(rows, verdict, constant):
    model, parts = nn.Linear(40, 1), batches(data(rows, 7), 48)
    optimizer = optim.SGD(model.parameters(), 0.02)
    curves = Curves(model, lambda *args: loss(*args) + constant, train=parts, validation=[VAL])
    for step in range(400):
        step % 40 or curves.log(step)
        optimizer.zero_grad()
        loss(model, parts[step % len(parts)]).backward()
        optimizer.step()
    assert verdict in curves.report()


@pytest.mark.parametrize("steps", [60, 300])
def test_curves_and_the_line_tell_one_story_and_advise_nothing_that_is_in_use(steps):
    optimizer = optim.Adam((model := network()).parameters(), 0.01)
    curves = Curves(model, loss, train=[TRAIN], validation=[VAL])
    with torchreg.regularize(model, optimizer, [VAL], loss, keep_best=True) as handle:
        for step in range(0, steps, 10):
            curves.log(step)
            fit(model, optimizer, 10)
    curves.log(steps)
    assert "overfit" in curves.report() and curves.report() in handle.report()
    assert "Try" not in curves.report() and "keep_best=True" not in curves.report()
    again = Curves(model, loss, train=[TRAIN], validation=[VAL])
    again.load_state_dict(curves.state_dict())
    assert ("Try torchreg.regularize" in again.report()) == (steps == 60) and "steered" not in again.report()


def test_a_url_is_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Curves(network(), loss, "memory://bucket/run", train=[TRAIN], validation=[VAL]).log(1)
    (file,) = fsspec.filesystem("memory").glob("/bucket/run/validation/*")
    assert b"gap" in fsspec.filesystem("memory").cat(file) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["deleted", "full"])
def test_a_fault_in_writing_gives_one_warning(fault, tmp_path, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    curves = Curves(network(), loss, tmp_path / "run", train=[TRAIN], validation=[VAL])
    curves.log(0)
    with pytest.warns(UserWarning, match="Training goes on") as caught, monkeypatch.context() as patch:
        shutil.rmtree(tmp_path / "run") if fault == "deleted" else patch.setattr(SummaryWriter, "flush", full)
        curves.log(1), curves.log(2)
    curves.log(3)
    assert len(caught) == 1 and {0, 3} <= set(drawn(tmp_path / "run/validation")["loss"])
    for position, file in enumerate(sorted((tmp_path / "run/validation").iterdir(), reverse=True)):
        file.rename(file.with_name(f"events.out.tfevents.{position}"))  # as names of one second may sort
    assert {0, 3} <= set(drawn(tmp_path / "run/validation")["loss"])
