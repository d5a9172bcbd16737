"""`torchreg compare`, from Python."""

import os
from pathlib import Path
from typing import Any

from .config import parse_with_keys
from .quiet import quietly
from .results.outcome import Comparison


def compare(
    *, model: Any = None, data: Any = None, config: str | Path | None = None, **flags: Any
) -> Comparison:
    """Trains one model with and without each regularizer, as `torchreg compare` does.

    Args:
        model: As the flag. Or a function or class that builds the model, or a model to start each run from.
        data: As the flag. Or a LightningDataModule, or up to three DataLoaders as (train, val, test).
        config: A YAML file of settings, which the keywords override.
        flags: The command's other flags, such as `epochs=10, auto=True, only=["none", "l2"]`.

    Raises:
        ValueError: A setting or the data is wrong. Nothing has been trained or written.
    """
    objects = {}
    for key, value in (("model", model), ("data", data)):
        if isinstance(value, str | os.PathLike):
            flags[key] = os.fspath(value)
        elif value is not None:
            objects[key], flags[key] = value, f"<{getattr(value, '__name__', type(value).__name__)}>"
    flags = {key: _plain(value) for key, value in flags.items()}
    chosen, keys = parse_with_keys([] if config is None else ["--config", os.fspath(config)], flags)
    with quietly():
        from .training.comparison import run_comparison

        return run_comparison(chosen, keys, **objects, prints=False)


def load(folder: str | Path, model: Any = None) -> Comparison:
    """A comparison's folder, from this release or an earlier one. It trains and writes nothing.

    Args:
        folder: The one that has `results.json`.
        model: As in `compare`, if it is your own code. A folder never decides what is imported.

    Raises:
        ValueError: The folder is not a comparison's, or its weights are not this model's.
    """
    with quietly():
        from .results.loading import load_comparison

        return load_comparison(Path(folder).expanduser(), model)


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if isinstance(value, tuple | range) else value
