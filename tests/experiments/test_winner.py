"""The stored winner, `torchreg predict`, the measures and the yardsticks."""

import csv
import io
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.datasets import load_diabetes

import torchreg_experiments
from tests.experiments.test_table import clean
from torchreg_experiments.cli import main
from torchreg_experiments.results import prediction

STORED = Path(__file__).parents[1] / "release" / "model-format-1"


@pytest.fixture
def predict(capsys):
    """The rows that it wrote, and its notes."""

    def run(content, *flags, folder=STORED):
        Path("new.csv").write_text(content, encoding="utf-8")
        main(["predict", str(folder), "new.csv", "--out=predictions.csv", *flags])
        with Path("predictions.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file)), capsys.readouterr().err

    return run


def on_test_rows(compare, predict, target, *flags):
    Path("table.csv").write_text(clean(), encoding="utf-8")
    (run,) = compare("--data=table.csv", f"--target={target}", "--epochs=12", "--lr=0.03", *flags)["runs"]
    rows = np.array(json.loads(Path("out/model.json").read_text())["test_examples"]) - 2
    table = pd.read_csv("table.csv").iloc[rows]
    predict(table.drop(columns=target).iloc[:, ::-1].to_csv(index=False), folder="out")
    return run, table[target], pd.read_csv("predictions.csv")


def test_predictions_earn_the_reported_scores_of_the_best_epoch(compare, predict):
    run, truth, found = on_test_rows(compare, predict, "kind", "--only=[none]", "--label-noise=0.3")
    best, chances = run["best"], found["probability_small"]
    assert best["epoch"] < 12
    assert best["test_loss"] == pytest.approx(metrics.log_loss(truth, chances), rel=1e-4)
    assert best["test_accuracy"] == pytest.approx(metrics.accuracy_score(truth, found["kind"]))
    assert best["test_balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(truth, found["kind"])
    )
    assert best["test_auc"] == pytest.approx(metrics.roc_auc_score(truth, chances))
    assert [path.name for path in Path("out").rglob("*.pt")] == ["model.pt"]


def test_a_regression_is_in_the_target_s_units(compare, predict):
    run, truth, found = on_test_rows(compare, predict, "price", "--only=[l2]", "--monitor=val_rmse")
    assert run["test_monitor"] == run["test_rmse"]
    assert run["test_rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, found["price"]), rel=1e-4)
    assert run["test_r2"] == pytest.approx(metrics.r2_score(truth, found["price"]), rel=1e-4)


@pytest.mark.parametrize(
    ("data", "name", "best"),
    [
        ("digits", "auc", max),
        ("digits", "balanced_accuracy", max),
        ("diabetes", "rmse", min),
        ("diabetes", "r2", max),
    ],
)
def test_each_measure_can_be_monitored(compare, data, name, best):
    (run,) = compare(f"--data={data}", f"--monitor=val_{name}", "--only=[none]")["runs"]
    assert run["best"][f"val_{name}"] == best(run["history"]["monitor/val"])


def test_a_measure_of_the_other_task_is_refused(refusal):
    assert "val_loss, val_rmse, val_r2" in refusal("--data=diabetes", "--monitor=val_auc")


def test_the_result_has_the_model():
    result = torchreg_experiments.compare(data="diabetes", only=["l2"], epochs=2, seeds=[0])
    x, y = map(torch.tensor, load_diabetes(return_X_y=True))
    rows = np.random.default_rng((0, 0)).permutation(len(x))[:66]
    outputs = result.model(((x - x.mean(0)) / x.std(0, correction=0))[rows].float())[:, 0]
    errors = outputs * y.std(correction=0) + y.mean() - y[rows]
    assert not result.model.training
    assert result.runs[0]["test_rmse"] == pytest.approx(errors.square().mean().sqrt().item(), rel=1e-5)


def test_a_yardstick_that_wins_is_named_first(compare, capsys):
    x = np.random.default_rng(0).uniform(0, 10, (600, 2))
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": x[:, 0] // 1 % 2 + 0.5}).to_csv("table.csv", index=False)
    results = compare("--data=table.csv", "--target=y", "--only=[none]")
    constant, linear, trees = results["yardsticks"]
    assert constant["test_rmse"] == pytest.approx(0.5, rel=0.02) == linear["test_rmse"]
    assert trees["test_rmse"] < 0.2
    assert "\nscikit-learn's boosted trees beat every arm" in capsys.readouterr().out


def test_a_stored_model_gives_its_stored_predictions(predict):
    expected = pd.read_csv(STORED / "predictions.csv")
    predict(expected.iloc[:, :4].to_csv(index=False))
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), expected, atol=1e-5)


def test_formulas_stay_text_and_nothing_is_lost(predict):
    rows, notes = predict(
        "=remark,size,town,age,price,kind\n=1+1,-80,OSLO,3,4,a\n@SUM(A1),80,Lima,3,4,\n-2+3,,Oslo,,4,\nTotal,,,,12,\n"
    )
    assert [row["'=remark"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", "Total"]
    assert (rows[0]["size"], rows[0]["kind"]) == ("-80", "a") and rows[0]["kind_predicted"] in (
        "large",
        "small",
    )
    assert rows[3]["kind_predicted"] == "" and "Row 5 sums up" in notes
    assert "'town' has 'Lima' in 1 of its rows, from row 3" in notes and "'size' has ''" in notes


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("size,age\n1,2\n", [], "lacks 'town', 'price'"),
        ("size,town,age,price\nbig,Oslo,2,3\n", [], "'size' holds numbers, but row 2 has 'big'"),
        (clean(), ["--out=./new.csv"], "never overwrites"),
        (clean(), ["--out=link.csv"], "never overwrites"),
    ],
    ids=["missing", "text", "input", "link"],
)
def test_a_fault_stops_it_before_it_writes(predict, capsys, content, flags, message):
    Path("link.csv").symlink_to("new.csv")
    with pytest.raises(SystemExit, match="2"):
        predict(content, *flags)
    assert message in capsys.readouterr().err
    assert Path("new.csv").read_text(encoding="utf-8") == content and not Path("predictions.csv").exists()


class _Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "is damaged"),
        ({"model": "mine.Net"}, "Name it with --model"),
        ({"format": 2}, "Upgrade torchreg"),
    ],
)
def test_a_folder_runs_no_code(predict, capsys, changes, message):
    folder = shutil.copytree(STORED, Path("copy"))
    torch.save(_Payload(), folder / "model.pt")
    (folder / "model.json").write_text(json.dumps(json.loads((STORED / "model.json").read_text()) | changes))
    with pytest.raises(SystemExit, match="2"):
        predict(clean(), folder=folder)
    assert message in capsys.readouterr().err and not Path("ran").exists()


def test_an_own_model_on_images(compare):
    generator = np.random.default_rng(0)
    for index in range(30):
        Path("photos", name := ["dark", "light"][index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 128, (9, 7), dtype=np.uint8) + np.uint8(100 * (index % 2))
        Image.fromarray(pixels).save(f"photos/{name}/{index}.png")
    (run,) = compare("--data=photos", "--model=mine.Net", "--image-size=4", "--only=[l2]")["runs"]
    main(["predict", "out", "photos", "--out=predictions.csv", "--model=mine.Net"])
    files = json.loads(Path("out/model.json").read_text())["test_examples"]
    found = pd.read_csv("predictions.csv", index_col="file").loc[files]
    losses = [-np.log(row[f"probability_{Path(file).parent}"]) for file, row in found.iterrows()]
    assert run["test_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_one_logit_is_the_second_class_s_and_must_be_finite():
    stored = {"target": "kind", "classes": ["no", "yes"]}
    found = prediction._answers(torch.nn.Identity(), stored, [torch.tensor([[2.0], [-2.0]])])
    assert list(found["kind"]) == ["yes", "no"]
    assert found["probability_yes"][0] == pytest.approx(1 / (1 + np.exp(-2)))
    with pytest.raises(ValueError, match="too far"):
        prediction._answers(torch.nn.Identity(), stored, [torch.tensor([[torch.inf]])])


def test_every_row_gets_one_and_a_far_value_a_note(predict):
    rows, notes = predict("NAME,Size,town,age,price\nAl,80000,Oslo,3,4\n,,,,\nSum,80,Oslo,3,4\n")
    assert [row["NAME"] for row in rows] == ["Al", "", "Sum"] and all(row["kind"] for row in rows)
    assert "'size' is far outside the training data in 1 of its rows" in notes


def test_it_never_writes_over_the_training_data(compare, predict, capsys):
    Path("table.csv").write_text(clean(), encoding="utf-8")
    compare("--data=table.csv", "--target=kind", "--only=[none]")
    Path("table.csv").rename("moved.csv")
    with pytest.raises(SystemExit, match="2"):
        predict(clean(9), "--out=moved.csv", folder="out")
    assert "training data" in capsys.readouterr().err


def test_it_writes_through_a_link_and_keeps_the_mode(predict):
    Path("private.csv").touch(0o600)
    Path("predictions.csv").symlink_to("private.csv")
    assert len(predict(clean(3))[0]) == 3
    assert Path("predictions.csv").is_symlink() and Path("private.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (OSError(28, "No space"), "2", "Cannot write predictions.csv: No space"),
        (KeyboardInterrupt(), "130", ""),
    ],
)
def test_a_write_that_fails_leaves_nothing(predict, capsys, monkeypatch, error, code, message):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=error))
    with pytest.raises(SystemExit, match=code):
        predict(clean(3))
    assert message in capsys.readouterr().err and not list(Path().glob("*predictions*"))


def test_it_prints_utf_8_to_any_terminal(monkeypatch):
    Path("new.csv").write_text(clean(3), encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["predict", str(STORED), "new.csv"])
    assert "Zürich" in out.buffer.getvalue().decode()


def test_truncated_weights_are_named(predict, capsys):
    folder = shutil.copytree(STORED, Path("copy"))
    (folder / "model.pt").write_bytes((STORED / "model.pt").read_bytes()[:-200])
    with pytest.raises(SystemExit, match="2"):
        predict(clean(3), folder=folder)
    assert "is damaged" in capsys.readouterr().err
