"""No input column refuses a table, and the winner reads new rows as training did."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchreg_experiments
from tests.experiments.test_table import clean, problem
from torchreg_experiments.cli import main
from torchreg_experiments.data.numbers import with_numbers

RELEASED = Path(__file__).parents[1] / "release"


def with_column(cell, separator=","):
    lines = clean().replace(",", separator).splitlines()
    return "\n".join(f"{line}{separator}{cell(row) if row else 'own'}" for row, line in enumerate(lines))


@pytest.mark.parametrize(
    ("cell", "reading"),
    [
        (lambda row: f"{row % 28 + 1:02}.{row % 11 + 1:02}.2024", "Left out"),
        (lambda row: f"1.{row % 3}.{row % 2}", "Text"),
        (lambda row: "5+" if row % 12 == 0 else row % 4 + 1, "Text"),
        (lambda row: "#DIV/0!" if row % 30 == 0 else row**2 % 97 / 4, "Numbers"),
        (lambda row: {5: "8o", 9: "inf"}.get(row, row**2 % 97 / 4), "Numbers"),
        (lambda row: f"{row**2 % 97 / 4} kmpl", "Numbers"),
        (lambda row: f'"${row**3 % 9973:,}.50"', "Numbers"),
        (lambda row: "05" if row == 9 else row**2 % 97, "Numbers"),
    ],
    ids=["dates", "versions", "5+", "errors", "typos", "a unit", "prices", "one padded"],
)
def test_a_column_is_read_and_the_summary_says_how(cell, reading):
    lines = problem(with_column(cell)).note.splitlines()
    assert [line.partition(":")[0] for line in lines if "'own'" in line] == [reading]


@pytest.mark.parametrize("written", ["{} kmpl", "{}%", "€{}", "$ {}"])
def test_a_unit_changes_no_number(written):
    plain, dressed = (
        with_column(lambda row, way=way: way.format(row**2 % 97 / 4)) for way in ("{}", written)
    )
    assert problem(dressed).fingerprint == problem(plain).fingerprint


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=8), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_grouped_numbers_are_read_back(cents, marks):
    written = [f"{each / 100:,.2f}".translate(str.maketrans(",.", marks)) for each in cents]
    (cells := pd.DataFrame({"a": written}, dtype=object)).attrs["separator"] = ";"
    assert with_numbers(cells)[1]["a"].tolist() == pytest.approx([each / 100 for each in cents])


def test_a_code_for_gaps_is_named_and_can_be_declared():
    frame = pd.DataFrame(np.random.default_rng(0).uniform(1, 50, (300, 4)).round(1), columns=list("abcy"))
    frame.loc[::10, ["a", "b", "c"]] = np.nan
    coded = frame.fillna(-200).to_csv(index=False)
    assert "--gap=-200" in problem(coded, "y").note
    assert (
        problem(coded, "y", "--gap=-200").fingerprint == problem(frame.to_csv(index=False), "y").fingerprint
    )


@pytest.mark.parametrize("once", ["AS", "as", "AS."])
def test_north_america_is_a_class(once):
    rows = "".join(f"{row**2 % 31 / 2},{['EU', 'NA', 'AS'][row % 3]}\n" for row in range(90))
    assert "Classes: 'AS', 'EU', 'NA'" in problem("x,kind\n" + rows.replace("AS", once, 1)).note


def test_one_date_tells_the_order_of_all():
    def table(way):
        return with_column(
            lambda row: f"{pd.Timestamp('2017-12-01') + pd.Timedelta(days=row * 7 % 120):{way}}"
        )

    short, iso = (problem(table(way), "kind", "--time=own") for way in ("%m/%d/%y", "%Y-%m-%d"))
    assert sorted(short.test.rows.tolist()) == sorted(iso.test.rows.tolist())


def test_rows_that_differ_only_in_the_target_are_no_copies():
    generator = np.random.default_rng(0)
    zones = np.arange(900) % 60
    frame = pd.DataFrame({"zone": [f"z{each}" for each in zones], "y": zones + generator.normal(size=900)})
    assert len(set(zones[problem(frame.to_csv(index=False), "y").test.rows.tolist()])) > 45


@pytest.fixture
def trained():
    rows = [(1000 + 83 * row, row % 5) for row in range(120)]
    lines = [f"{size:,};{rooms},0;{size + rooms}\n".replace(",", ".", 1) for size, rooms in rows]
    Path("table.csv").write_text("size;rooms;price\n" + "".join(lines))
    flags = {"target": "price", "only": ["none"], "epochs": 30, "seeds": [0], "keep_columns": ["size"]}
    main(
        [
            "compare",
            "--data=table.csv",
            "--out=out",
            *(f"--{k}={json.dumps(v).strip(chr(34))}" for k, v in flags.items()),
        ]
    )
    return flags


def test_new_rows_are_read_as_in_training_by_the_command_and_from_python(trained):
    Path("new.csv").write_text("size;rooms\n8.500;2\n")
    main(["predict", "out", "new.csv", "--out=answers.csv"])
    (expected,) = pd.read_csv("answers.csv")["price"]
    assert expected == pytest.approx(8502, rel=0.05)
    frame = pd.DataFrame({"rooms": ["2", 2], "size": ["8.500", 8500.0], "other": 0}, index=["a", "b"])
    for result in (
        torchreg_experiments.load("out"),
        torchreg_experiments.compare(data="table.csv", out="out", **trained),
    ):
        assert result.predict(frame)["price"].to_dict() == pytest.approx({"a": expected, "b": expected})
    with pytest.raises(ValueError, match="lacks 'size'"):
        result.predict(frame[["rooms"]])


def test_a_folder_never_decides_what_is_imported(trained):
    Path("planted.py").write_text("raise SystemExit('imported')")
    sys.path.insert(0, ".")
    for name in ("out/model.json", "out/results.json"):
        text = Path(name).read_text().replace('"mlp"', '"planted.Net"')
        Path(name).write_text(text.replace('"none": {}', '"none": {"penalty": {"class_path": "planted.P"}}'))
    result = torchreg_experiments.load("out")
    assert result.model is None and "planted" not in sys.modules
    with pytest.raises(ValueError, match="model"):
        result.predict(pd.DataFrame({"size": [1], "rooms": [1]}))


@pytest.mark.parametrize("folder", ["format-1", "format-2/classes", "format-2/numbers"])
def test_a_released_folder_opens(folder):
    stored = json.loads((RELEASED / folder / "results.json").read_text())
    assert torchreg_experiments.load(RELEASED / folder).runs == stored["runs"]


def test_a_released_winner_predicts_as_it_did():
    shutil.copytree(RELEASED / "model-format-1", "out")
    shutil.copy(RELEASED / "format-1/results.json", "out")
    stored = pd.read_csv("out/predictions.csv")
    found = torchreg_experiments.load("out").predict(stored.iloc[:, :4])
    pd.testing.assert_frame_equal(found, stored.iloc[:, 4:], atol=1e-5, check_dtype=False)


def test_arms_that_never_acted_say_so_and_a_tie_recommends_nothing():
    Path("table.csv").write_text(clean(), encoding="utf-8")
    arms = ["none", "weight-decay"]
    result = torchreg_experiments.compare(data="table.csv", target="price", only=arms, epochs=3, seeds=[0, 1])
    assert [run["best"]["has_acted"] for run in result.runs if run["arm"] == "weight-decay"] == [False] * 2
    config = {"none": {}, "faint": {"penalty": {"class_path": "L2", "init_args": {"strength": 1e-6}}}}
    result = torchreg_experiments.compare(
        data="table.csv", target="price", arms=config, epochs=9, seeds=[0, 1]
    )
    assert result.best is None and "No arm is recommended" in result.text


@pytest.mark.slow
def test_the_ranked_epoch_comes_after_the_penalty_began(compare):
    noise = np.random.default_rng(0).normal(size=(200, 21))
    pd.DataFrame(noise).add_prefix("x").to_csv("table.csv", index=False)
    flags = "--data=table.csv", "--target=x0", "--only=[none,weight-decay]", "--epochs=70"
    plain, decayed = compare(*flags)["runs"]
    assert decayed["best"]["has_acted"] and decayed["best"]["epoch"] > 32 > plain["best"]["epoch"]
