"""What release 0.3's callbacks stored. The files in format-3/ are never regenerated."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchreg
from tests.auto.test_keep_best import start
from tests.release import format_3

STORED = Path(__file__).with_name("format-3")


@pytest.mark.parametrize(("name", "penalty"), [("lightning", None), ("lightning-l2", torchreg.L2(0.0))])
def test_a_lightning_checkpoint_opens_with_its_best_weights_and_its_curves(name, penalty):
    stored = torch.load(path := STORED / f"{name}.ckpt")["callbacks"]
    kept, points = (
        stored["torchreg[penalty]"]["handles"]["0"]["best"]["kept"],
        stored["torchreg.Curves"]["points"],
    )
    fitter, (_, curves) = format_3.in_lightning(44, penalty, ckpt_path=path)
    assert_close({key: fitter.model.state_dict()[key] for key in kept["weights"]}, kept["weights"])
    assert curves.state_dict()["points"][:20] == points and len(curves.state_dict()["points"]) == 22


@pytest.mark.parametrize(("name", "penalty"), [("trainer", {}), ("trainer-outputs", format_3.ON_OUTPUTS)])
def test_a_trainer_checkpoint_does(name, penalty, tmp_path):
    kept = torch.load(STORED / name / "optimizer.pt")["param_groups"][0]["torchreg[penalty]"]["best"]["kept"]
    history = json.loads((STORED / name / "trainer_state.json").read_bytes())["log_history"]
    fitter, (callback, curves) = format_3.in_the_trainer(tmp_path, 6, str(STORED / name), **penalty)
    assert fitter.evaluate()["eval_loss"] <= kept["loss"] + 1e-6 and callback.handles[0].step >= 6
    drawn = [point["scores"]["train"]["loss"] for point in curves._points()["points"]]
    assert drawn[:2] == [entry["curves/train/loss"] for entry in history if "curves/train/loss" in entry]


def test_pickled_handles_and_callbacks():
    stored = pickle.loads((STORED / "objects.pickle").read_bytes())
    (handle := start()[2]).load_state_dict(stored["handle"].state_dict())
    assert_close(handle.state_dict()["best"], stored["handle"].state_dict()["best"])
    assert "keep_best kept" in stored["handle"].report()
    line, curves = stored["lightning"]
    assert line.state_dict()["handles"]["0"]["best"]["kept"] and len(curves.state_dict()["points"]) == 20
    fitter = format_3.trainer(line, curves)
    fitter.fit(format_3.Validated(), format_3.TRAINING, format_3.VALIDATION)
    assert line.handles[0].step == 6 and stored["transformers"][0].loss is None
