"""What release 0.2 pickled, and the winner that it stored. The files in format-2/ are never regenerated."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch

import torchreg
from tests import transformers_support
from tests.auto.test_callback import TRAINING, VALIDATION, Task
from tests.lightning_support import trainer
from tests.release import pickled
from torchreg_experiments.cli import main

STORED = Path(__file__).with_name("format-2")


@pytest.fixture
def stored():
    return pickle.loads((STORED / "objects.pickle").read_bytes())


def test_pickled_penalties(stored):
    for old, new in zip(stored["penalties"], pickled.penalties(), strict=True):
        assert repr(old) == repr(new)
        torch.testing.assert_close(old(model := pickled.model()), new(model))
        torchreg.attach(old, model, optimizer := torch.optim.SGD(model.parameters()))
        optimizer.step()


def test_pickled_schedules_losses_and_handles(stored):
    fresh = pickled.others()
    assert list(map(repr, stored["printed"])) == list(map(repr, fresh["printed"]))
    fresh["handle"].load_state_dict(stored["handle"].state_dict())
    assert fresh["handle"].strength == stored["handle"].strength and "L2" in stored["handle"].report()


def test_pickled_callbacks(stored, tmp_path):
    trainer(*stored["lightning"]).fit(Task(), TRAINING, VALIDATION)
    transformers_support.trainer(tmp_path, stored["transformers"], max_steps=2).train()
    assert [each.handles[0].step for each in (*stored["lightning"], stored["transformers"])] == [6, 6, 2]


@pytest.mark.parametrize("task", ["classes", "numbers"])
def test_a_stored_winner_predicts_what_it_did(task, tmp_path):
    main(["predict", str(STORED / task), str(STORED / "table.csv"), "--out", str(tmp_path / "found.csv")])
    found, expected = pd.read_csv(tmp_path / "found.csv"), pd.read_csv(STORED / task / "predictions.csv")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5)
