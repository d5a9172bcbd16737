import gc
import importlib
import logging
import os
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

collect_ignore = ["device/simulated.py"]  # importing it adds a device to the whole process
if os.environ.get("TORCHREG_SIMULATED_DEVICE"):  # tests/device/test_simulated.py sets it for a new process
    importlib.import_module("tests.device.simulated")
else:
    collect_ignore.append("device/on_device.py")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the suite runs in two processes
# Autograd counts the devices once. If a test has faked one by then, it starts threads that bar a fork.
torch.ones((), requires_grad=True).backward()
torch.backends.cudnn.allow_tf32 = False
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or it compiles a trial for each instruction set


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@pytest.fixture
def without_code_generation(monkeypatch):
    """The graph is captured and guarded as ever, but no C++ is built for it."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share the results of two ranks stay in one worker, so that those processes start once."""
    for item in items:
        if "ranks" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all that the libraries have imported
    gc.set_threshold(20_000)
    threadpool_limits(1)  # of NumPy, SciPy and scikit-learn, which are loaded by now
