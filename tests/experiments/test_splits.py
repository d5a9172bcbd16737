"""Splits that do not leak."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.experiments.test_table import problem
from torchreg_experiments.errors import UserError


def visits(patients=90, seed=0):
    generator, patient = np.random.default_rng(seed), np.repeat(np.arange(patients), 8)
    traits = generator.normal(size=(patients, 4))[patient]
    table = pd.DataFrame(traits[:, :3] + 0.01 * generator.normal(size=(len(patient), 3)), columns=list("abc"))
    return table.assign(patient=patient, y=traits[:, 3])


def parts(table, *flags, seed=0):
    splits = problem(table.to_csv(index=False), "y", *flags).splits(seed)._splits
    return [table.iloc[split.examples.rows.numpy()] for split in splits.values()]


@settings(max_examples=4)
@given(patients=st.integers(8, 40), seed=st.integers(0, 99))
def test_no_group_is_in_two_splits_and_no_row_is_lost(patients, seed):
    found = parts(table := visits(patients, seed), "--group=patient", seed=seed)
    assert sum(part["patient"].nunique() for part in found) == patients
    assert sorted(pd.concat(found).index) == list(table.index)


def test_a_subject_s_id_is_noted_and_with_group_noise_is_not_learnt(compare, capsys):
    assert "pass --group 'patient'" in problem(visits().to_csv(index=False), "y").note
    results = compare("--data=table.csv", "--target=y", "--group=patient", "--only=[none]")
    assert all(each["test_r2"] < 0.1 for each in results["runs"] + results["yardsticks"])
    assert "Numbers: 'a', 'b', 'c'." in capsys.readouterr().out


def test_equal_rows_stay_together():
    found = parts(pd.concat([visits(10).drop(columns="patient")] * 3))
    assert sum(part["a"].nunique() for part in found) == 80


@pytest.mark.parametrize("written", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%Y%m%d"])
def test_the_latest_rows_validate_and_test(written):
    table = visits(20).drop(columns="patient").assign(day=pd.date_range("2023-11-01", periods=80).repeat(2))
    table = table.sample(frac=1, random_state=0)
    found = parts(table.assign(day=table["day"].dt.strftime(written)), "--time=day")
    train, val, test = (table["day"][part.index] for part in found)
    assert train.max() < val.min() and val.max() < test.min()


def test_a_day_that_may_be_a_month_is_named():
    table = visits(2).assign(day=[f"{1 + row % 5}/{1 + row % 3}/2024" for row in range(16)])
    with pytest.raises(UserError, match="day may come first or second"):
        parts(table, "--time=day")


def test_a_rare_class_is_stratified_and_counted():
    table = visits(250).drop(columns="patient").assign(y=["common"] * 1900 + ["rare"] * 100)
    assert [(part["y"] == "rare").sum() for part in parts(table)] == [70, 15, 15]
    assert "test: 285 'common', 15 'rare'" in problem(table.to_csv(index=False), "y").note


def test_a_column_that_gives_the_target_away_is_named():
    note = problem(visits().assign(y=lambda table: table["b"] > 0).to_csv(index=False), "y").note
    assert "'b' alone gives the target away" in note and "'a' alone" not in note
