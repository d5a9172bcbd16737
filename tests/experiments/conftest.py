import json
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib.layout_engine import ConstrainedLayoutEngine

from torchreg_experiments.cli import main


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("users_code.py"), tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)  # it draws each picture twice


@pytest.fixture
def compare():
    """A short comparison, whose defaults the flags override. Returns its results."""

    def run(*flags, config=None, out="out"):
        if config is not None:
            Path("config.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
            flags = ("--config", "config.yaml", *flags)
        main(["compare", "--out", out, "--epochs", "2", "--seeds=[0]", *flags])
        return json.loads(Path(out, "results.json").read_text())

    return run


@pytest.fixture
def refusal(compare, capsys):
    """The message of a comparison that stops before it has written anything."""

    def run(*flags, **options):
        before = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}
        with pytest.raises(SystemExit, match="2"):
            compare(*flags, **options)
        assert {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")} == before
        return capsys.readouterr().err

    return run
