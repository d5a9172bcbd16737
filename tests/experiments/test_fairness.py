"""A verdict that is fair, results that are never stale, and a command that is a good guest."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import torchreg_experiments
from tests.experiments.test_table import clean
from tests.validation.test_curves import drawn
from torchreg_experiments import config as settings
from torchreg_experiments.data.folder import read_image
from torchreg_experiments.data.own import OwnData, as_source
from torchreg_experiments.errors import UserError
from torchreg_experiments.results.verdict import Entry, Score, ranking, verdict
from torchreg_experiments.training.arms import Arm


def test_a_network_that_loses_to_the_constant_is_not_recommended(compare, capsys):
    Path("table.csv").write_text(clean(), encoding="utf-8")
    compare(
        "--data=table.csv", "--target=price", "--only=[none]", "--lr=0.3", "--epochs=1", "--batch-size=42"
    )
    printed = capsys.readouterr().out
    assert "No network is recommended" in printed and "torchreg predict" not in printed


def test_like_is_ranked_with_like():
    def run(arm, last, best):
        return {"arm": arm, "status": "finished", "val_loss": last, "best": {"val_loss": best}}

    arms = [Arm.parse("none", {}, (3,)), Arm.parse("decay", {"penalty": "L2", "mode": "decoupled"}, (3,))]
    ranked = ranking({"config": {"seeds": [0]}, "runs": [run("none", 9, 2), run("decay", 3, 1)]}, arms)
    assert [each.label for each in ranked] == ["decay, stopped early", "none, stopped early"]
    assert "Recommended: decay" in verdict(ranked, Score.of({}), [Entry("constant", [], [5])])[0]


@pytest.mark.parametrize("flag", ["--model=mine.Net", "--data=diabetes", "--label-noise=0.2"])
def test_the_digits_strengths_serve_only_the_default_run(flag):
    assert settings.parse([flag]).auto and not settings.parse([]).auto
    assert not settings.parse([flag, "--arms={l2: {penalty: L2}}"]).auto


def test_a_penalty_that_never_started_is_said_to_be_off(compare, capsys):
    compare("--auto", "--only=[none,l2]")
    printed = capsys.readouterr().out
    assert "l2: its penalty stayed off" in printed and "runner-up" not in printed


@pytest.mark.parametrize(
    "change", [lambda t: t.replace("size,town,age", "age,town,size"), lambda t: t.replace("large", "huge")]
)
def test_a_changed_table_is_not_continued(compare, refusal, change):
    Path("table.csv").write_text(clean(), encoding="utf-8")
    compare(*(flags := ("--data=table.csv", "--target=kind", "--only=[none]", "--epochs=1")))
    Path("table.csv").write_text(change(clean()), encoding="utf-8")
    assert "has changed" in refusal(*flags)


@pytest.mark.parametrize("change", [(".tanh())", ".relu())"), ("manual_seed(seed)", "manual_seed(seed + 1)")])
def test_changed_code_or_data_is_not_continued(compare, refusal, change):
    sys.modules.pop("mine", None)
    compare(*(flags := ("--data=mine.Data", "--model=mine.Net", "--only=[none]", "--epochs=1")))
    Path("mine.py").write_text(Path("mine.py").read_text().replace(*change))
    assert "has changed" in refusal(*flags)
    sys.modules.pop("mine")


def test_changed_images_of_the_same_size_are_not_continued(compare, refusal):
    def draw(shade):
        for index in range(20):
            Path("photos", str(index % 2)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), shade + index).save(f"photos/{index % 2}/{index}.bmp")

    draw(0)
    compare(*(flags := ("--data=photos", "--image-size=4", "--only=[none]", "--epochs=1")))
    draw(100)
    assert "has changed" in refusal(*flags)


def test_a_photo_with_a_mistyped_exif_tag():
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0"
    exif += b"\x1a\x01\x02\0\x04\0\0\0abc\0\0\0\0\0"  # the resolution is text
    Image.new("RGB", (4, 4)).save("photo.jpg", exif=exif)
    with pytest.raises(UserError, match=r"Cannot read the image photo\.jpg"):
        read_image(Path("photo.jpg"), 4)


def loader(count, **options):
    return DataLoader(TensorDataset(x := torch.randn(count, 3), x.argmax(1)), 8, **options)


def test_from_python_it_takes_loaders_and_leaves_the_caller_s_state():
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    loaders = [loader(count) for count in (32, 16, 16)]
    before = state(), dict(os.environ)
    result = torchreg_experiments.compare(data=loaders, only=["none"], epochs=1, seeds=[0])
    assert (state(), dict(os.environ)) == before and result.runs[0]["test_accuracy"] is not None


def test_loaders_keep_their_workers_options():
    own = OwnData(loader(16, num_workers=1, worker_init_fn=abs))
    assert as_source(own, is_hashed=False).loader_options["worker_init_fn"] is abs


def test_a_mistyped_flag_and_limits_are_refused(refusal):
    assert "--epoch" in refusal("--model=mine.MultiLabel", "--epoch", "2")
    assert "limit of 100 arms" in refusal(f"--arms={ {f'arm{index}': {} for index in range(101)} }")
    assert "limit of 1 MB" in refusal(config="#" * 1_000_001)


def test_an_own_module_s_metric_is_drawn_and_no_foreign_setting_is_recorded(compare):
    results = compare("--model=mine.MultiLabel", "--only=[none]")
    assert results["config"]["lr"] is None and len(drawn("out/none/val")["val_acc"]) == 2


def test_the_first_screen_has_the_mean_over_seeds_on_one_axis(compare, capsys):
    results = compare("--only=[none,weight-decay]", "--seeds=[0,1]")
    for split in ("train", "val", "test"):
        curves = [run["history"][f"loss/{split}"] for run in results["runs"] if run["arm"] == "none"]
        assert drawn(f"out/none/{split}")["loss"] == pytest.approx(dict(enumerate(np.mean(curves, 0), 1)))
    tags = drawn("out/weight-decay/seed-0")
    assert list(tags["penalty/L2/pull"]) == list(tags["penalty/weight_norm"]) == [1, 2]
    assert "epoch" not in tags and "penalty/L2/value" not in tags
    assert "runFilter=%5E%28none%7Cweight" in capsys.readouterr().out


def test_rivals_alone_and_with_a_penalty(compare):
    arms = "none: {}, smooth: {label_smoothing: 0.5}, drop: {dropout: 0.5}, keep: {keep_best: true}"
    results = compare(f"--arms={{{arms}, both: {{penalty: L2, dropout: 0.5, keep_best: true}}}}")
    runs = {run["arm"]: run for run in results["runs"]}
    assert runs["keep"]["history"] == runs["none"]["history"]
    assert runs["keep"]["val_loss"] <= runs["none"]["best"]["val_loss"]
    assert runs["none"]["train_loss"] < min(runs[arm]["train_loss"] for arm in ("smooth", "drop", "both"))


def test_tune_searches_a_rival(compare):
    flags = "--arms={smooth: {label_smoothing: 0.1}}", "--tune", "--tune-seeds=[7]", "--epochs=1"
    results = compare(*flags, "--train-size=32")
    best = min(results["trials"], key=lambda trial: trial["val_loss"])
    assert results["tuned"]["smooth"]["value"] == best["value"] < 1


def test_a_rival_s_share_is_checked():
    with pytest.raises(UserError, match="a share from 0 to below 1"):
        Arm.parse("drop", {"dropout": 20}, (3,))
