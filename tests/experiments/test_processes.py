"""What takes a real process: being killed, DDP, and the installed wheel."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from multiprocessing import get_context
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.hooks.ranks import HAS_CUDA
from torchreg_experiments.cli import main
from torchreg_experiments.training import comparison

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "torchreg_experiments", "compare", "--seeds=[0]"]


@pytest.mark.slow
def test_a_killed_and_continued_comparison_equals_an_unbroken_one(compare, capsys):
    flags = ["--only=[none,l1,spectral]", "--epochs=15"]
    process = get_context("spawn" if HAS_CUDA else "fork").Process(
        target=main, args=[[*COMMAND[3:], "--out=out", *flags]]
    )
    process.start()
    while process.is_alive() and not any(Path("out/spectral").rglob("events.*")):
        process.join(0.005)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    finished = {path: path.stat().st_mtime_ns for path in Path("out/l1/seed-0").rglob("events.*")}
    assert compare(*flags) == compare(*flags, out="unbroken")
    assert "has 2 finished runs" in capsys.readouterr().out
    torch.testing.assert_close(torch.load("out/model.pt"), torch.load("unbroken/model.pt"), rtol=0, atol=0)
    assert finished == {path: path.stat().st_mtime_ns for path in Path("out/l1/seed-0").rglob("events.*")}
    assert len(EventAccumulator("out/spectral/seed-0").Reload().Scalars("loss/test")) == 15


@pytest.mark.slow
def test_a_tiny_model_s_runs_share_the_cores_and_equal_those_of_one_process(compare, monkeypatch, request):
    flags = ["--only=[none,l1,auto]", "--seeds=[0,1]"]
    alone = compare(*flags, out="alone")
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    monkeypatch.setattr(comparison, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(comparison._Runner, "_train", lambda *_: pytest.fail("It trained in this process."))
    assert compare(*flags) == alone
    torch.testing.assert_close(torch.load("out/model.pt"), torch.load("alone/model.pt"), rtol=0, atol=0)
    assert len(EventAccumulator("out/l1/seed-1").Reload().Scalars("loss/test")) == 2


def test_a_config_s_own_arms_stay_in_this_process(compare, monkeypatch, request):
    Path("arms.yaml").write_text("arms:\n  mine: {penalty: {class_path: torchreg.L2}}\n")
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    monkeypatch.setattr(comparison, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(comparison, "Parallel", lambda *_, **options: pytest.fail("It started workers."))
    assert "mine" in [run["arm"] for run in compare("--config=arms.yaml")["runs"]]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_workers_end_with_the_command(how):
    flags = ["--only=[none,l1]", "--epochs=100000", "--out=out"]
    with subprocess.Popen([*COMMAND, *flags], env=os.environ | {"OMP_NUM_THREADS": "2"}) as command:
        while command.poll() is None and len(list(Path("out").glob("*/seed-0/events.*"))) < 2:
            time.sleep(0.05)
        workers = psutil.Process(command.pid).children()
        command.send_signal(how)
    alive = [each for each in psutil.wait_procs(workers, timeout=20)[1] if each.status() != "zombie"]
    for worker in alive:
        worker.kill()
    assert len(workers) >= 2 and not alive


def test_a_folder_in_use_is_refused(compare, refusal):
    Path("out").mkdir()
    Path("out/curves.png").write_text("someone's own")
    assert "curves.png exists" in refusal("--only=[none]")
    Path("out/curves.png").unlink()
    results = compare("--only=[none]")
    assert "other settings (lr)" in refusal("--only=[none]", "--lr=0.1")
    Path("out/results.json").write_text(json.dumps(results | {"format": 3}))
    assert "Upgrade torchreg" in refusal("--only=[none]")


def test_two_comparisons_cannot_share_a_folder(compare, capsys):
    Path("out").mkdir()
    with FileLock("out/.lock"), pytest.raises(SystemExit):
        compare("--only=[none]")
    assert "Another comparison is running" in capsys.readouterr().err


@pytest.mark.slow
def test_two_ddp_processes_equal_one(compare):
    flags = ["--model=mine.Net", "--data=mine.Data", "--only=[l1,lipschitz]", "--epochs=3"]
    ddp = ["--trainer.devices=2", "--trainer.strategy=ddp", "--out=ddp"]
    done = subprocess.run([*COMMAND, *flags, *ddp], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("At the last epoch") == 1
    runs = json.loads(Path("ddp/results.json").read_text())["runs"]
    for run, alone in zip(runs, compare(*flags)["runs"], strict=True):
        assert run["test_auc"] == pytest.approx(alone["test_auc"], rel=1e-4)
        for tag, values in alone["history"].items():
            assert run["history"][tag] == pytest.approx(values, rel=1e-4)


def test_the_wheel_holds_every_source_file():
    expected = set()
    for folder, package in (("torchreg", "torchreg"), ("experiments", "torchreg_experiments")):
        copy = shutil.copytree(
            ROOT / folder, Path("tree", folder), ignore=shutil.ignore_patterns("__pycache__")
        )
        expected |= {f"{package}/{path.relative_to(copy).as_posix()}" for path in copy.rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "tree")
    subprocess.run(
        [sys.executable, "-m", "build", "-wn", "-o", "dist", "tree"], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(Path("dist").glob("torchreg_penalties-*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
