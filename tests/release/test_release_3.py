"""State that is new in release 0.3. The file is never regenerated."""

from pathlib import Path

import pytest
import torch

import torchreg
from tests.auto.ridge import TRAIN, VAL, fit, loss
from tests.auto.test_keep_best import start, validation_loss

STORED = Path(__file__).with_name("state-0.3.pt")


def parts():
    model, optimizer, handle = start()
    curves = torchreg.Curves(model, loss, train=[TRAIN], validation=[VAL])
    return {"model": model, "optimizer": optimizer, "handle": handle, "curves": curves}


def test_the_best_weights_auto_and_curves_open_whole():
    stored, fresh = torch.load(STORED, weights_only=True), parts()
    for name, part in fresh.items():
        part.load_state_dict(stored[name])
    handle, state = fresh["handle"], fresh["handle"].state_dict()
    assert state["controller"].items() >= (stored["handle"]["controller"] | {"format": 4}).items()
    assert handle.strength > 0
    torch.testing.assert_close(state["best"], stored["handle"]["best"])
    assert fresh["curves"].state_dict()["points"] == stored["curves"]["points"]
    handle.load_best()
    assert validation_loss(fresh["model"]) == pytest.approx(
        stored["handle"]["best"]["kept"]["loss"], rel=1e-5
    )
    fit(fresh["model"], fresh["optimizer"], 8)
    assert handle.step == 308
