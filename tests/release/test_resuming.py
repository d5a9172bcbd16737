"""Today's code takes the steps that the second release took, from the start and from that release's state."""

import pytest
import torch
from torch.testing import assert_close

from tests.release.runs import RECORDS, RUNS

STEERED = [name for name in RUNS if name.startswith("auto")]


@pytest.mark.parametrize("name", [name for name in RUNS if name not in STEERED])
@pytest.mark.parametrize("resumes", [False, True])
def test_the_run_ends_where_it_did(name, resumes, tmp_path):
    record = torch.load(RECORDS / f"{name}.pt", weights_only=True)
    found = RUNS[name](tmp_path, record if resumes else None)
    assert_close(found["weights"], record["weights"], atol=1e-8, rtol=0)
    assert found["strength"] == pytest.approx(record["strength"], rel=1e-6)


@pytest.mark.parametrize("name", STEERED)
def test_auto_goes_on_from_the_strengths_that_its_earlier_rule_found(name):
    record = torch.load(RECORDS / f"{name}.pt", weights_only=True)
    state, found = record["halfway"][2], RUNS[name](None, record)
    stored = {term: search["strength"] for term, search in state["controller"]["searches"].items()}
    loaded = found["halfway"][2]["controller"]
    assert {term: search["strength"] for term, search in loaded["terms"].items()} == stored
    assert loaded["position"] == state["controller"]["position"]
    assert found["strength"] > 0
