"""CSV files."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from torchreg_experiments import settings
from torchreg_experiments.data import load_source, table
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
    ],
    ids=["excel", "semicolons", "tabs", "spaces", "quotes", "a last comma", "an index"],
)
def test_as_people_save_it(saved):
    assert problem(saved).fingerprint == problem(clean()).fingerprint


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (clean(), "Kind", "Its columns are: 'size', 'town', 'age', 'price', 'kind'"),
        (clean().encode("cp1252"), "kind", "not UTF-8"),
        (clean().encode("utf-16"), "kind", "not UTF-8"),
        (clean().replace(",", ";").replace(".", ","), "kind", "'size' holds numbers.*decimal point"),
        (clean() + "8o,Oslo,3,4,small", "kind", "row 122 has '8o'"),
        (clean() + "inf,Oslo,3,4,small", "kind", "finite"),
        (clean() + "80,Oslo", "kind", "Row 122.*fewer fields"),
        (clean() + "80,Oslo,3,4,small,5", "kind", "line 122"),
        (clean().replace("age", "size"), "kind", "two columns named 'size'"),
        (clean() + "80,Oslo,3,4,Small", "kind", "both 'Small' and 'small'"),
        ("Houses,,,,\n" + clean(), "kind", "Remove any title"),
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
    monkeypatch.setattr(table, "_MOST_BYTES", 1000)
    with pytest.raises(UserError, match="over the limit"):
        problem(clean())
