"""Runs on_device.py on a simulated second device, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path


def test_on_a_second_device():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "tests/device/on_device.py",
    ]
    environment = os.environ | {"TORCHREG_SIMULATED_DEVICE": "1"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
