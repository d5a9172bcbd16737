"""The output folder of a comparison. Each run is written as soon as it has finished."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import UserError

FORMAT = 2
OUTPUTS = ("curves.png", "tuning.png", "strengths.png", "model.pt", "model.json")
_RUN_KEYS = "arm seed status strength train_loss val_loss test_loss sparsity best history"
_KEYS = {"runs": set(_RUN_KEYS.split()), "trials": {"arm", "value", "seed", "val_loss"}}


def read_results(file: Path) -> dict[str, Any]:
    """Format 1 has the same keys, but its runs were split and ranked otherwise."""
    try:
        results = json.loads(file.read_bytes())
        is_whole = results["format"] not in range(1, FORMAT + 1) or (
            all(isinstance(results[key], dict) for key in ("config", "examples", "tuned"))
            and all(keys <= record.keys() for kind, keys in _KEYS.items() for record in results[kind])
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        is_whole = False
    if not is_whole:
        raise UserError(f"{file} is cut off, missing or not a comparison's. Choose another folder.")
    if results["format"] not in range(1, FORMAT + 1):
        raise UserError(f"{file} has format {results['format']}. Upgrade torchreg, or choose another folder.")
    return results


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A draft that then takes the file's place: whole or not at all, even if the process is killed."""
    real = path.resolve()  # through a symbolic link
    draft = real.with_name(f".{real.name}.draft")
    try:
        if path.exists() and not path.is_file():  # a device or a pipe
            yield path
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        if real.exists():
            shutil.copymode(real, draft)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(real)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    with written_whole(path) as draft:
        draft.write_text(json.dumps(content, indent=1, allow_nan=False), encoding="utf-8")


def run_folder(folder: Path, arm: str, seed: int) -> Path:
    return folder / arm / f"seed-{seed}"


def default_folder(config: dict[str, Any], examples: dict[str, Any]) -> Path:
    plain = json.loads(json.dumps([config, examples]))
    digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
    return Path("runs", f"compare-{digest[:8]}")


def earlier_settings(folder: Path, given: set[str]) -> dict[str, Any]:
    """For a folder of an earlier release, its settings whose defaults have changed since."""
    with suppress(UserError, KeyError):
        if (results := read_results(folder / "results.json"))["format"] < FORMAT:
            config = {"auto": False} | results["config"]
            changed = {"arms", "auto", "epochs", "batch_size", "label_noise", "lr"}
            return {key: config[key] for key in changed - given}
    return {}


class Store:
    def __init__(
        self, folder: Path, config: dict[str, Any], examples: dict[str, Any], *, writes: bool
    ) -> None:
        """Under DDP, each rank keeps the results in memory and only the first one `writes`."""
        self.config, self.examples, self.writes = json.loads(json.dumps(config)), examples, writes
        self.folder, self._file = folder, folder / "results.json"
        self.results = self._read()

    def _read(self) -> dict[str, Any]:
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Choose a folder with --out.")
        if not self._file.exists():
            for name in (*OUTPUTS, *self.config["arms"]):
                if (self.folder / name).exists():
                    raise UserError(
                        f"{self.folder / name} exists and is not this comparison's. Choose another --out."
                    )
            identity = {"format": FORMAT, "config": self.config, "examples": self.examples}
            return identity | {"runs": [], "trials": [], "tuned": {}}
        results = read_results(self._file)
        saved = results["config"] | {"examples": results["examples"]}
        given = self.config | {"examples": self.examples}
        if results["format"] < FORMAT or not self.writes:
            # It was split by another rule, and had settings that did not apply.
            for each in (saved, given):
                each["examples"] = each["examples"].get("fingerprint")
            saved |= {key: None for key, value in given.items() if value is None}
        if differences := [key for key in given | saved if saved.get(key) != given.get(key)]:
            way_on = "Repeat its command to continue it, or choose"
            if differences == ["examples"]:
                way_on = "The data or your code has changed, or cannot be known to be the same. Choose"
            problem = f"{self.folder} holds a comparison with other settings ({', '.join(differences)})."
            raise UserError(f"{problem} {way_on} another --out.")
        return results

    @property
    def is_earlier(self) -> bool:
        return self.results["format"] < FORMAT

    @contextmanager
    def opened(self) -> Iterator[None]:
        if not self.writes:
            yield
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"Another comparison is running in {self.folder}. Wait, or choose another --out."
            ) from None
        with lock:
            self.results = self._read()
            if not self._file.exists():
                self.save()
            yield

    @property
    def finished(self) -> int:
        return len(self.results["runs"]) + len(self.results["trials"])

    def find(self, kind: str, **keys: Any) -> dict[str, Any] | None:
        """None if it is yet to be trained."""
        found = next((record for record in self.results[kind] if keys.items() <= record.items()), None)
        if found is None and self.is_earlier:
            raise UserError(
                f"{self.folder} is unfinished, and an earlier release split and ranked otherwise. Its runs "
                "stay in results.json. Choose another --out."
            )
        return found

    def add(self, kind: str, record: dict[str, Any]) -> dict[str, Any]:
        self.results[kind].append(record)
        self.save()
        return record

    def save(self) -> None:
        if self.writes:
            write_json(self._file, self.results)

    def fresh_run_folder(self, arm: str, seed: int) -> Path:
        """Without the events of an unfinished attempt, which TensorBoard would draw over the new ones."""
        folder = run_folder(self.folder, arm, seed)
        for events in folder.glob("events.out.tfevents.*") if self.writes else ():
            events.unlink()
        return folder
