"""Today's code takes the steps that the second release took, from the start and from that release's state."""

import pytest
import torch
from torch.testing import assert_close

from tests.release.trajectories import RECORDS, RUNS


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("resumes", [False, True])
def test_the_run_ends_where_it_did(name, resumes, tmp_path):
    record = torch.load(RECORDS / f"{name}.pt", weights_only=True)
    found = RUNS[name](tmp_path, record if resumes else None)
    # Auto's probes add up in float32.
    tolerance = 1e-5 if name.startswith("auto") else 1e-8
    assert_close(found["weights"], record["weights"], atol=tolerance, rtol=0)
    assert found["strength"] == pytest.approx(record["strength"], rel=100 * tolerance)
