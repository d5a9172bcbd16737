"""Writing curves where TensorBoard finds them: in a folder, or at any URL that fsspec knows."""

import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from .verdict import Point


def exists(path: str) -> bool:
    from fsspec.core import url_to_fs

    system, inside = url_to_fs(path)
    return system.exists(inside)


def unused(stem: str, ending: str = "", is_taken: Callable[[str], bool] = exists, back: int = 0) -> str:
    """The first of `stem`, `stem-2` and so on that is free. With `back=1`, the last that is not."""

    def numbered(number: int) -> str:
        return f"{stem}-{number}{ending}" if number > 1 else stem + ending

    return numbered(next(number for number in count(1) if not is_taken(numbered(number))) - back)


class Board:
    """Each split is a run. A fault in writing never ends the training."""

    def __init__(self, folder: str | os.PathLike[str], splits: Iterable[str]) -> None:
        from fsspec.core import url_to_fs

        self.folder, self._splits = os.path.expanduser(folder), list(splits)  # noqa: PTH111
        self._system, self._inside = url_to_fs(self.folder)
        self._writers: dict[str, Any] = {}
        self._has_warned = False
        try:
            for name in self._splits:
                self._system.makedirs(f"{self._inside}/{name}", exist_ok=True)
                self._system.touch(trial := f"{self._inside}/{name}/.trial")
                self._system.rm(trial)
        except OSError as error:
            problem = f"Cannot write to {self.folder}: {error.strerror}."
            raise ValueError(f"{problem} Choose another log_dir.") from None
        weakref.finalize(self, _close, self._writers)

    def draw(self, points: Sequence[Point]) -> None:
        """The last point, or all of them in a folder that has none."""
        try:
            for name in self._splits:
                self._draw(name, points)
        except OSError as error:
            _close(self._writers)  # the next point tries again
            if not self._has_warned:
                self._has_warned = True
                problem = f"Curves could not write to {self.folder}: {error}."
                warnings.warn(f"{problem} Training goes on.", stacklevel=3)

    def _draw(self, name: str, points: Sequence[Point]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        files = self._system.find(f"{self._inside}/{name}", maxdepth=1)
        is_new = not any("tfevents" in file for file in files)
        if is_new and name in self._writers:
            raise FileNotFoundError("its files were deleted")
        points = [point for point in points if name in point.scores] if is_new else points[-1:]
        if name not in self._writers:
            if any(f"tfevents.{int(time.time())}" in file for file in files):
                time.sleep(1 - time.time() % 1)  # files of one second are read in any order
            purge_step = None if is_new or self._has_warned else points[0].step  # only a resume purges
            self._writers[name] = SummaryWriter(f"{self.folder}/{name}", purge_step=purge_step)
        for point in points:
            gap = {"gap": point.gap} if name == "validation" else {}
            for tag, value in (point.scores[name] | gap).items():
                self._writers[name].add_scalar(tag, value, point.step)
        self._writers[name].flush()


def _close(writers: dict[str, Any]) -> None:
    while writers:
        with suppress(OSError):
            writers.popitem()[1].close()
