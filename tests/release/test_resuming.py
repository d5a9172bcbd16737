"""Today's code goes on from the state that a release stored, to where that release ended."""

import pytest
import torch
from torch.testing import assert_close

from tests.release.runs import RECORDS, RUNS

STEERED = [file for file in RECORDS if file.stem.startswith(("auto", "regularize"))]


def label(file):
    return f"{file.parents[1].name}/{file.stem}"


@pytest.mark.parametrize("file", [file for file in RECORDS if file not in STEERED], ids=label)
def test_the_run_ends_where_it_did(file, tmp_path):
    record = torch.load(file, weights_only=True)
    found = RUNS[file.stem](tmp_path, record)
    assert_close(found["weights"], record["weights"], atol=1e-8, rtol=0)
    assert found["strength"] == pytest.approx(record["strength"], rel=1e-6)


@pytest.mark.parametrize("file", STEERED, ids=label)
def test_auto_goes_on_from_the_strengths_that_an_earlier_rule_found(file):
    record = torch.load(file, weights_only=True)
    found = RUNS[file.stem](None, record)
    stored, loaded = (each["halfway"][2]["controller"] for each in (record, found))
    terms = stored.get("searches") or stored["terms"]
    assert {name: term["strength"] for name, term in loaded["terms"].items()} == {
        name: term["strength"] for name, term in terms.items()
    }
    assert loaded["position"] == stored["position"]
    assert found["halfway"][2].get("choice") == record["halfway"][2].get("choice")
    if "searches" in stored or stored["overfit_at"] is not None:
        assert found["strength"] > 0
