"""`Curves`: comparable train and validation curves of the user's own run."""

import math
import os
import shlex
import tempfile
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import distributed, nn

from .._core.checks import State, StoredState, check_count, check_state
from .._core.evaluation import Evaluator, Loss
from .._core.stored import CURVES_FORMAT
from .._core.tensors import is_sharded
from .held_out import HeldOut

_CLEAR, _WIDE = 0.05, 0.15  # shares of the validation loss: a rise or a fall, and a gap


class Point(NamedTuple):
    """docs/formats.md lists these fields."""

    step: int
    scores: dict[str, dict[str, float]]  # by split, then by tag

    @property
    def train(self) -> float:
        return self.scores["train"]["loss"]

    @property
    def validation(self) -> float:
        return self.scores["validation"]["loss"]

    @property
    def gap(self) -> float:
        return self.validation - self.train


class Curves:
    """Puts a run's train and validation loss on one TensorBoard chart, and changes nothing in the run.

    A point is the mean loss over the same bounded examples of each split, in eval mode and with no penalty.

    Args:
        model: Under DDP, pass the wrapped model and call `log` on every rank.
        loss: `loss(model, batch)` gives a batch's mean loss, or a dict with "loss" and more numbers to draw.
        log_dir: Each split becomes a run in it, such as `<log_dir>/train`. With None, nothing is written.
        train: A DataLoader or a list of batches. A bounded part of it is read once.
        validation: The same.
        test: A third split.

    Raises:
        TypeError: The loss is not one number.
        ValueError: A split is empty or its loss is never finite, or the folder cannot be written.

    >>> import torch
    >>> batches = [torch.ones(4, 1)]
    >>> curves = Curves(nn.Identity(), lambda model, x: model(x).mean(), train=batches, validation=batches)
    >>> curves.log(0)
    {'train': 1.0, 'validation': 1.0}
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        train: Iterable[object],
        validation: Iterable[object],
        test: Iterable[object] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Curves runs the model, so pass the nn.Module, not a {type(model).__name__}.")
        evaluator = Evaluator(model, loss, "Curves")
        data = {"train": train, "validation": validation} | ({} if test is None else {"test": test})
        ranks = partial(_ranks, model)
        self._splits = {
            name: each if isinstance(each, HeldOut) else HeldOut(name, each, evaluator, ranks)
            for name, each in data.items()
        }
        for split in self._splits.values():
            if split.evaluator is evaluator:
                split.batch_size = self._splits["train"].batches[0].examples
        self._points: list[Point] = []
        self._writers: dict[str, Any] = {}
        is_first_rank = not (
            distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
        )
        self._folder = (
            _writable(Path(log_dir).expanduser()) if log_dir is not None and is_first_rank else None
        )
        weakref.finalize(self, _close, self._writers)

    def log(self, step: int) -> dict[str, float]:
        """Adds a point at this step, and returns each split's loss. It replaces points from this step on."""
        return self._log(check_count("step", step, minimum=0), None)

    def _log(self, step: int, shared_as: int | None) -> dict[str, float]:
        """`shared_as` is the step under which `keep_best` shares its check."""
        shared = {"validation": shared_as}
        point = Point(
            step, {name: dict(split.check(shared.get(name))) for name, split in self._splits.items()}
        )
        self._points = [*(earlier for earlier in self._points if earlier.step < step), point]
        if self._folder is not None:
            self._write(self._folder)
        return {name: scores["loss"] for name, scores in point.scores.items()}

    def _write(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for name in self._splits:
            points = self._points[-1:]
            if name not in self._writers:
                if not any((folder / name).glob("*tfevents*")):  # a resumed run in a new folder
                    points = [point for point in self._points if name in point.scores]
                self._writers[name] = SummaryWriter(folder / name, purge_step=points[0].step)
            for point in points:
                for tag, value in (
                    point.scores[name] | ({"gap": point.gap} if name == "validation" else {})
                ).items():
                    self._writers[name].add_scalar(tag, value, point.step)
            self._writers[name].flush()

    def report(self) -> str:
        """The best step, the gap, and what to try."""
        points = [point for point in self._points if math.isfinite(point.gap)]
        lines = _diagnosis(points) if points else ["No point with a finite loss has been logged."]
        if points and points[-1] is not self._points[-1]:
            lines.append(
                f"The loss is NaN or infinite at step {self._points[-1].step:,}. Lower the learning rate."
            )
        lines += [remark for split in self._splits.values() for remark in split.remarks()]
        if self._writers:
            lines += [
                f"To see the curves: tensorboard --logdir {shlex.quote(str(self._folder))}",
                "Then open http://localhost:6006/?tagFilter=%5Eloss%24#timeseries",
            ]
        return "\n".join(lines).encode("ascii", "backslashreplace").decode()

    def state_dict(self) -> State:
        """The points so far."""
        return {"format": CURVES_FORMAT, "points": [point._asdict() for point in self._points]}

    def load_state_dict(self, state: StoredState) -> None:
        """Continues from a `state_dict()`, so that the report covers the whole run."""
        check_state("Curves", state, CURVES_FORMAT, ("points",))
        self._points = [Point(**point) for point in state["points"]]


def _ranks(model: nn.Module) -> "distributed.ProcessGroup | None":
    """Only a model that is distributed in the form that it was given promises a call on every rank."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    return distributed.group.WORLD if any(map(is_sharded, model.parameters())) else None


def _writable(folder: Path) -> Path:
    try:
        for name in ("train", "validation"):
            (folder / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder / name).close()
    except OSError as error:
        raise ValueError(f"Cannot write to {folder}: {error.strerror}. Choose another log_dir.") from None
    return folder


def _close(writers: dict[str, Any]) -> None:
    for writer in writers.values():
        writer.close()


def _diagnosis(points: list[Point]) -> list[str]:
    first, last, best = points[0], points[-1], min(points, key=lambda point: point.validation)
    figures = (
        f"The validation loss was lowest at step {best.step:,}, at {best.validation:.4g}. At step "
        f"{last.step:,} it is {last.validation:.4g} and the train loss is {last.train:.4g}, a gap of "
        f"{last.gap:.3g}."
    )
    if len(points) < 3:
        return [figures, "Log more points to tell how the run goes."]
    return [figures, _advice(first, points[len(points) * 2 // 3 - 1], best, last)]


def _advice(first: Point, earlier: Point, best: Point, last: Point) -> str:
    def is_wide(point: Point) -> bool:
        return abs(point.gap) > _WIDE * max(abs(point.validation), abs(point.train))

    has_risen = last.validation - best.validation > _CLEAR * abs(best.validation)
    if has_risen and last.train - best.train > (last.validation - best.validation) / 2:
        return "Both losses have risen. Lower the learning rate or the penalty."
    # The first point may come after an epoch, in which a quick learner has opened much of its gap.
    share = 0.9 if 0 <= last.train < last.validation / 10 else 0.5
    if is_wide(last) and (last.gap < 0 or (is_wide(first) and first.gap > share * last.gap)):
        return (
            "The validation data was different from the start, which no penalty cures. Compare the two "
            "splits' sources, labels and preprocessing."
        )
    if has_risen or is_wide(last):
        return (
            "The model overfits: the gap has widened with training. If the run has neither yet, try "
            "torchreg.regularize(..., keep_best=True) or the callback Regularize(keep_best=True)."
        )
    if earlier.validation - last.validation > _CLEAR / 2 * abs(last.validation):
        return "The model underfits: both losses are close and still falling. Train for longer."
    return (
        "Both losses are close and level, so a penalty will not help. If they are too high, the model "
        "underfits: try a larger one, a higher learning rate or a weaker penalty."
    )
