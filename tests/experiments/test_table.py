"""CSV files."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from torchreg_experiments import config as settings
from torchreg_experiments.data import cells, load_source
from torchreg_experiments.data.splits import Problem
from torchreg_experiments.errors import UserError


def clean(rows=120):
    generator = np.random.default_rng(0)
    lines = ["size,town,age,price,kind"]
    for row in range(rows):
        size, town = generator.normal(80, 20), ["Zürich", "Oslo", ""][row % 3]
        age = "" if row % 7 == 0 else generator.integers(100)
        lines.append(f"{size:.2f},{town},{age},{3000 * size:.1f},{'large' if size > 80 else 'small'}")
    return "\n".join(lines) + "\n"


def problem(content, target="kind", *flags):
    Path("table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    chosen = settings.parse(["--data=table.csv", f"--target={target}", *flags])
    return Problem(load_source(chosen), chosen)


@pytest.mark.parametrize(
    ("target", "key", "worst"), [("kind", "test_accuracy", 0.85), ("price", "test_loss", -0.1)]
)
def test_it_is_learnt(compare, capsys, target, key, worst):
    Path("table.csv").write_text(clean(), encoding="utf-8")
    (run,) = compare("--data=table.csv", f"--target={target}", "--only=[none]", "--epochs=20")["runs"]
    assert np.sign(worst) * run[key] >= worst
    assert ("Classes: 'large', 'small'" in capsys.readouterr().out) == (target == "kind")


def test_scaling_is_fitted_on_the_training_rows_alone():
    splits = (whole := problem(clean(), "price")).splits(0)
    train, test = (splits._splits[name] for name in ("train", "test"))
    raw_train, raw_test = (part.examples[torch.arange(len(part.examples))][0] for part in (train, test))
    expected = np.nan_to_num(StandardScaler().fit(raw_train).transform(raw_test))
    np.testing.assert_allclose(test[torch.arange(len(whole.test))][0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "saved",
    [
        clean().replace("\n", "\r\n").encode("utf-8-sig"),
        clean().replace(",", ";"),
        clean().replace(",", "\t"),
        clean().replace(",", ", ") + "\n,,,,\n\n",
        clean().replace("Oslo,,", '"Oslo",NA,').replace("small", "small "),
        clean().replace("\n", ",\n"),
        "".join(f"{index or ''},{line}\n" for index, line in enumerate(clean().splitlines())),
        "".join(f"{index or 'id'},{line}\n" for index, line in enumerate(clean().splitlines())),
        "".join(f"{index**2 or 'OrderNo'},{line}\n" for index, line in enumerate(clean().splitlines())),
        clean().replace(",", ";").replace("size", "Weight, kg"),
        clean().replace("Oslo", "OSLO", 5).replace(",,", ",N/A,", 5),
        clean().replace("Zürich", "Zu\u0308rich", 5),
        clean() + "Total,,,1000,\nAverage,,50,,\n",
        clean() + f"{sum(float(line.split(',')[0]) for line in clean().split()[1:]):.1f},Summe,,,small\n",
        clean() + "80,Oslo,3,4,N/A\n" * 15,
        clean().encode("cp1252"),
        clean().replace(",", "\t").encode("utf-16"),
        clean().replace(",", ";").replace(".", ","),
        "Houses, as of May\n\n" + clean(),
        "Houses,,,,\n" + clean(),
        "sep=|\n" + clean().replace(",", "|"),
        clean().replace("kind", "KIND"),
        clean().replace("small", "Small", 3),
        clean().replace("Oslo", '"Oslo" '),
    ],
    ids=[
        *("excel", "semicolons", "tabs", "spaces", "quotes", "a last comma", "an index", "an id"),
        *("order numbers", "a comma in a name", "case", "accents", "totals", "a sum", "no target"),
        *("windows", "utf-16", "decimal commas", "a title", "a padded title", "a sep line", "a name's case"),
        *("a class's case", "a space after a quote"),
    ],
)
def test_as_people_save_it(saved):
    assert problem(saved).fingerprint == problem(clean()).fingerprint


@pytest.mark.parametrize("cell", ["−8", "8-", "(8)"])
def test_a_negative_number(cell):
    saved, plain = (problem(f"{clean()}{each},Oslo,3,4,small") for each in (cell, "-8"))
    assert saved.fingerprint == plain.fingerprint


def test_each_column_and_each_lost_row_is_accounted_for():
    saved = clean().replace("Oslo", "OSLO", 1) + "80,Oslo,3,4,N/A\n" * 15 + "Total,,,,\n"
    numbered = "".join(f"{line},{index or 'year'}\n" for index, line in enumerate(saved.splitlines()))
    assert problem(numbered).note.splitlines()[:7] == [
        "Kept 120 of 136 rows.",
        "Left out row 137, which sums up the others.",
        "Left out 15 rows with no 'kind', from row 122 on. They have 'N/A'.",
        "Numbers: 'size', 'age' (18 gaps), 'price'.",
        "Text: 'town' (3 values, 'OSLO' is read as 'Oslo').",
        "Left out: 'year' (it numbers the rows; --keep-columns would use it).",
        "Target: 'kind'. Classes: 'large', 'small'.",
    ]
    assert "'price', 'year'." in problem(numbered, "kind", "--keep-columns=[year]").note


@pytest.mark.parametrize("name", ["None", "-"])
def test_a_class_may_look_like_a_gap(name):
    assert f"Classes: {name!r}, 'small'" in problem(clean().replace("large", name)).note


def test_noise_that_is_sorted_by_class_and_numbered_is_not_learnt(compare, capsys):
    noise = np.random.default_rng(0).normal(size=400)
    rows = [f"{row + 1},{value:.3f},{'ab'[row // 200]}" for row, value in enumerate(noise)]
    Path("table.csv").write_text("\n".join(["id,x,kind", *rows]))
    results = compare("--data=table.csv", "--target=kind", "--only=[none]", "--epochs=10", "--seeds=[0,1]")
    assert all(run["test_accuracy"] < 0.65 for run in results["runs"])
    assert "may have learnt nothing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (clean(), "sort", "Its columns are: 'size', 'town', 'age', 'price', 'kind'"),
        ("a;kind\n11.500;x\n12.250;y\n", "kind", "Row 2 of the column 'a' has '11.500'"),
        (clean().replace("Oslo", '"Oslo', 2), "kind", 'lone " in line 3'),
        (clean() + "80,Oslo,3,4o,small", "price", "122.*'4o'"),
        (clean() + "80,Oslo", "kind", "Row 122.*fewer fields"),
        (clean() + "80,Oslo,3,4,small,5", "kind", "Row 122.*more fields"),
        (clean().replace("age", "size"), "kind", "two columns named 'size'"),
        (clean(0), "kind", "no rows"),
        ("", "kind", "Cannot read"),
        (clean().replace("large", "small"), "kind", "fewer than two"),
    ],
    ids=lambda value: "" if len(value) > 50 else None,
)
def test_a_fault_is_named(saved, target, message):
    with pytest.raises(UserError, match=message):
        problem(saved, target)


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(cells, "_MOST_MEGABYTES", 0)
    with pytest.raises(UserError, match="over the limit"):
        problem(clean())


def test_a_thousands_mark_in_a_file_with_decimal_commas():
    rows = [(11_500 + 37 * row**2, row % 7, row % 2) for row in range(30)]
    saved = "".join(f"{a:,};{b};{c}\n".replace(",", ".").replace(f";{b};", f";{b},5;", 1) for a, b, c in rows)
    plain = "".join(f"{a},{b}.5,{c}\n" for a, b, c in rows)
    assert problem("a;b;kind\n" + saved).fingerprint == problem("a,b,kind\n" + plain).fingerprint


@pytest.mark.parametrize(
    ("cell", "reading"),
    [
        (lambda row: ["02134", "10001", "94110"][row % 3], "Text: 'town' .*'own' \\(3 values"),
        (lambda row: f"10{'³²'[row % 2]}", "Text: 'town' .*'own' \\(2 values"),
        (lambda row: f"{'PC ' * (row % 4 == 0)}{17599 + row**2}", "Left out: 'own'"),
    ],
    ids=["zip codes", "powers", "tickets"],
)
def test_codes_are_no_numbers(cell, reading):
    lines = [f"{line},{cell(row) if row else 'own'}" for row, line in enumerate(clean().splitlines())]
    assert re.search(reading, problem("\n".join(lines)).note)


@pytest.mark.parametrize("name", ["# of sales", "No", "2020", "a: b"])
def test_a_column_s_name_is_text(name):
    assert f"Target: {name!r}" in problem(clean().replace("kind", name), name).note
    assert repr(name) not in problem(clean().replace("age", name), "kind", f"--drop=[{name}]").note
