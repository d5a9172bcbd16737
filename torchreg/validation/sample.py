"""A bounded sample from all over a split, for probes and for the train curve."""

import math
import random
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from .._core.batches import examples_in, has_rows, mapped, rows_of, tensors_in
from .._core.evaluation import Evaluator

_FEWEST, _MOST_BATCHES, _MOST_BYTES = 16, 256, 256 << 20
_FEW_ROWS = 4


class Rows(NamedTuple):
    """What the loss makes of the first axis of a batch."""

    can_be_cut: bool = False  # not so the nodes of a graph with a dense adjacency
    are_independent: bool = False  # not so the steps of a sequence
    are_summed: bool = False

    @classmethod
    def measured(cls, batch: object, evaluator: Evaluator) -> "Rows":
        rows = list(range(min(_FEW_ROWS, examples_in(batch) or 0)))
        if len(rows) < 2 or not has_rows(batch):
            return cls()
        try:
            found = evaluator.scores(rows_of(batch, each) for each in (rows, rows[::-1], 3 * rows))
        except (RuntimeError, ValueError, LookupError, AssertionError):  # the whole batch has run
            return cls()
        once, backwards, thrice = (values["loss"] for values in found)
        is_sum = once != 0 and math.isclose(3 * once, thrice, rel_tol=0.1)
        return cls(True, math.isclose(once, backwards, rel_tol=1e-5), is_sum)


class Batch(NamedTuple):
    content: object
    number: int  # in the order in which it was read, from 1
    examples: int  # 1 where that is not known
    size: float  # in bytes
    devices: Sequence[torch.device] = ()  # where each tensor belongs, if it was moved to the CPU

    @classmethod
    def of(cls, content: object, number: int) -> "Batch":
        size = sum(tensor.nbytes for tensor in tensors_in(content) if tensor.layout == torch.strided)
        return cls(content, number, examples_in(content) or 1, size)

    def put_aside(self) -> "Batch":
        """A copy on the CPU, since a loader may use its memory again."""
        devices = [tensor.device for tensor in tensors_in(self.content)]
        content = mapped(self.content, lambda tensor: tensor.to("cpu", copy=True))
        was_moved = any(device.type != "cpu" for device in devices)
        return self._replace(content=content, devices=devices if was_moved else ())

    def in_place(self) -> object:
        """As the loader gave it."""
        devices = iter(self.devices)
        if not self.devices:
            return self.content
        return mapped(self.content, lambda tensor: tensor.to(next(devices), non_blocking=True))

    def rows(self, rows: Sequence[int]) -> "Batch":
        size = self.size * len(rows) / self.examples
        return self._replace(content=rows_of(self.content, rows), examples=len(rows), size=size)


class Sample:
    """Whenever it grows too large, it drops every other batch, or half of the rows of a few large ones."""

    def __init__(self, rows: Rows, most: int, is_held: bool) -> None:
        """`is_held` says that the user holds the batches in memory anyway."""
        self.batches: list[Batch] = []
        self.batches_read = self.examples_read = self.largest = 0
        self._rows, self._most, self._is_held = rows, most, is_held
        self._stride, self._share, self._random = 1, 1.0, random.Random(0)
        self._parts: dict[int | None, list[Batch]] = {}

    @property
    def has_all(self) -> bool:
        return self._stride == self._share == 1

    @property
    def examples(self) -> int:
        return sum(batch.examples for batch in self.batches)

    def add(self, content: object) -> None:
        examples = examples_in(content) or 1
        self.batches_read, self.examples_read = self.batches_read + 1, self.examples_read + examples
        self.largest = max(self.largest, examples)
        if (self.batches_read - 1) % self._stride:
            return
        self.batches.append(self._thinned(Batch.of(content, self.batches_read), self._share))
        self._thin()
        if self.batches[-1].number == self.batches_read and not self._is_held:
            self.batches[-1] = self.batches[-1].put_aside()

    def _thin(self) -> None:
        """To its bounds, as far as its batches allow."""
        while True:
            count, is_heavy = len(self.batches), sum(batch.size for batch in self.batches) > _MOST_BYTES
            if not (is_heavy or self.examples > self._most or count > _MOST_BATCHES):
                return
            if count < 2 * _FEWEST and any(self._can_cut(batch, 2 * _FEW_ROWS) for batch in self.batches):
                self._share, self.batches = self._share / 2, [self._thinned(b, 0.5) for b in self.batches]
            elif count >= _FEWEST or (is_heavy and count > 1):
                self._stride, self.batches = 2 * self._stride, self.batches[::2]
            else:
                return

    def _can_cut(self, batch: Batch, size: int) -> bool:
        return self._rows.can_be_cut and batch.examples > size and has_rows(batch.content)

    def _thinned(self, batch: Batch, share: float) -> Batch:
        if share == 1 or not self._can_cut(batch, 1):
            return batch
        return batch.rows(self._order(batch, self._random)[: math.ceil(share * batch.examples)])

    def _order(self, batch: Batch, generator: random.Random) -> Sequence[int]:
        rows = range(batch.examples)
        return generator.sample(rows, len(rows)) if self._rows.are_independent else rows

    def first_rows(self, count: int) -> Batch:
        """The first batch whole, if it cannot be cut."""
        first = self.batches[0]
        return first.rows(range(count)) if self._can_cut(first, count) else first

    def parts(self, most: int | None) -> list[Batch]:
        """Its examples in batches of at most this size, mixed where that can be, since data may be sorted."""
        if most not in self._parts:
            generator, size, parts = random.Random(0), min(most or self.largest, self.largest), []
            for batch in _joined(self.batches) if self._rows.are_independent else self.batches:
                rows, count = self._order(batch, generator), -(-batch.examples // size)
                ends = [len(rows) * index // count for index in range(count + 1)]
                is_cut = self._can_cut(batch, size)
                parts += [batch.rows(rows[a:b]) for a, b in pairwise(ends)] if is_cut else [batch]
            self._parts = {most: generator.sample(parts, len(parts))}
        return self._parts[most]

    def some(self, examples: int, size: int | None = None) -> list[Batch]:
        """Enough of its `parts` for about so many examples, or all of them."""
        parts = self.parts(size)
        return parts[: math.ceil(len(parts) * examples / self.examples)]


def _joined(batches: Iterable[Batch]) -> list[Batch]:
    """One for all whose rows have the same shapes."""
    alike: dict[object, list[tuple[Batch, list[torch.Tensor]]]] = {}
    for batch in batches:
        tensors = tensors_in(batch.content)
        form = tuple((t.shape[1:], t.dtype, t.device) for t in tensors)
        alike.setdefault(form if has_rows(batch.content) else batch.number, []).append((batch, tensors))
    return [_one_of(*zip(*group, strict=True)) for group in alike.values()]


def _one_of(batches: Sequence[Batch], tensors: Sequence[list[torch.Tensor]]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = map(torch.cat, zip(*tensors, strict=True))
    content = mapped(batches[0].content, lambda _: next(columns))
    return batches[0]._replace(content=content, examples=sum(batch.examples for batch in batches))
