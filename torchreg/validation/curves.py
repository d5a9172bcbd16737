"""`Curves`: comparable train and validation curves of the user's own run."""

import math
import os
import shlex
from collections.abc import Iterable
from functools import partial

from torch import distributed, nn

from .._core.checks import State, StoredState, check_count, check_module, check_state
from .._core.evaluation import Evaluator, Loss
from .._core.model.wrappers import unwrap
from .._core.replicas import Ranks, Replicas, is_distributed
from .._core.stored import CURVES_FORMAT
from .._core.tensors import is_sharded
from .board import Board
from .held_out import WEIGHT, HeldOut, Scores, as_drawn
from .verdict import Point, Story

_FEWEST, _PARTS = 4, 8  # batches that tell the spread of the losses, and parts to cut if there are fewer


class Curves:
    """Puts a run's train and validation loss on one TensorBoard chart, and changes nothing in the run.

    A point is the mean loss in eval mode and with no penalty, over all validation and test examples.

    Args:
        model: Under DDP, pass the wrapped model and call `log` on every rank.
        loss: `loss(model, batch)` gives a batch's mean loss, or a dict with "loss" and more numbers to draw.
        log_dir: A folder or URL with a run for each split, such as `<log_dir>/train`. None writes nothing.
        train: A DataLoader or a list of batches. A bounded sample of it is read once.
        validation: A DataLoader or a list of batches.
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
        check_module("Curves", model)
        data = {"train": train, "validation": validation} | ({} if test is None else {"test": test})
        self._splits: dict[str, HeldOut] = {}
        for name, each in data.items():
            if not isinstance(each, HeldOut):  # a trainer has read it already
                each = HeldOut(name, each, Evaluator(model, loss, "Curves"), partial(_ranks, model))
            self._splits[name] = each
        self._model, self._story = unwrap(model), Story.of(unwrap(model))
        self._points: list[Point] = []
        is_first_rank = not (is_distributed() and distributed.get_rank())
        self._board = Board(log_dir, data) if log_dir is not None and is_first_rank else None

    def log(self, step: int) -> dict[str, float]:
        """Adds a point at this step, and returns each split's loss. It replaces points from this step on."""
        step, train = check_count("step", step, minimum=0), self._splits["train"]
        scored = train.scored(train.sample.batches)
        scores = {name: split.point() for name, split in self._splits.items() if split is not train}
        scores = {"train": as_drawn(train.mean(scored))} | scores
        self._points = [earlier for earlier in self._points if earlier.step < step]
        self._points.append(Point(step, scores | self._noise(scored)))
        self._tell()
        if self._board is not None:
            self._board.draw(self._points)
        return {name: own["loss"] for name, own in scores.items()}

    def _noise(self, scored: list[Scores]) -> dict[str, Scores]:
        """The standard error that the gap has by chance, from the spread of the train batches' losses."""
        train = self._splits["train"]
        if len(scored) < _FEWEST and train.rows.are_independent:
            scored = train.scored(train.sample.parts(-(-train.sample.examples // _PARTS)))
        if len(scored) < _FEWEST:
            return {}
        mean = sum(values["loss"] for values in scored) / len(scored)
        variance = sum(values[WEIGHT] * (values["loss"] - mean) ** 2 for values in scored) / (len(scored) - 1)
        share = 1 / train.sample.examples + 1 / self._splits["validation"].examples
        return {"noise": {"gap": math.sqrt(variance * share)}}

    def _tell(self) -> Story:
        self._story = Story.of(self._model, otherwise=self._story)
        self._story.points = self._points
        return self._story

    def report(self) -> str:
        """The best step, the gap, and what to try."""
        if not any(point.is_finite for point in self._points):
            lines = ["No point with a finite loss has been logged."]
        else:
            lines = [self._tell().verdict()]
            if not (last := self._points[-1]).is_finite:
                lines.append(f"The loss is NaN or infinite at step {last.step:,}. Lower the learning rate.")
        lines += [remark for split in self._splits.values() for remark in split.remarks()]
        if self._board is not None and self._points:
            lines += [
                f"To see the curves: tensorboard --logdir {shlex.quote(self._board.folder)}",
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
        self._tell()


def _ranks(model: nn.Module) -> Ranks:
    """Only a model that is distributed in the form that it was given promises a call on every rank."""
    world = distributed.group.WORLD if any(map(is_sharded, model.parameters())) else None
    return Replicas(model).declared() or world
