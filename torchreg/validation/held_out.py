"""A split of the user's data with its loss, and the *check*: one pass over all of it."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import distributed

from .._core.batches import examples_in, tensors_in
from .._core.evaluation import Evaluator, Through
from .._core.model.running import own_randomness
from .._core.replicas import Ranks, summed
from .._core.tensors import is_sharded
from .reading import check_batches, is_shuffled, reading
from .sample import Batch, Rows, Sample

# A trainer's loss may give these beside its numbers: what a batch counts for, and over how many tokens.
WEIGHT, TOKENS = "#weight", "#tokens"
_PER_TOKEN = "#per token"
_LARGE = 1_000_000  # parameters; such a model's sample is smaller and its checks rarer, as its steps are dear
_SAMPLE, _LARGE_SAMPLE, _FEW = 2048, 512, 128  # examples
_ENDLESS, _CUT = 10_000, 1000  # batches; a stream with no length that outlasts the first is cut at the second

Scores = dict[str, float]


class HeldOut:
    """Its numbers are means over the examples of all ranks, in eval mode and with no gradient."""

    def __init__(
        self, name: str, data: Iterable[object], evaluator: Evaluator, ranks: Callable[[], Ranks]
    ) -> None:
        """`ranks` is asked late, as DDP may yet wrap the model. Of "train", only the sample is checked."""
        self.name, self.evaluator, self.ranks, self._is_sampled = name, evaluator, ranks, name == "train"
        self.device = evaluator.device()
        self.is_large = sum(p.numel() for p in evaluator.parameters()) >= _LARGE
        self.is_sharded = any(map(is_sharded, evaluator.parameters()))
        self.read(data)

    def read(self, data: Any) -> None:
        check_batches(self.name, data)
        self._data, self._limit, self._is_endless = data, None, False
        with own_randomness(0, self.device):
            self._take_sample(data)
        sample = self.sample
        if self.is_sharded:  # its ranks must run it equally often
            read, sampled = self._least([self._limit or sample.batches_read, len(sample.batches)])
            self._limit, sample.batches = int(read), sample.batches[: int(sampled)]
        scores = self._first_scores()
        finite = self._least([math.isfinite(values["loss"]) for values in scores])
        left_out = [batch.number for batch, flag in zip(sample.batches, finite, strict=True) if not flag]
        sample.batches = [batch for batch in sample.batches if batch.number not in left_out]
        if not sample.batches:
            raise ValueError(
                f"The loss is NaN or infinite on {self.name} batch {left_out[0]}, and on all others. Check "
                "that data for NaN, and the loss in eval mode."
            )
        self.is_whole = not self.on_any_rank(not sample.has_all)
        self.left_out = left_out if self.is_whole or self._is_sampled else None  # or the first check tells
        self.counts_tokens = self.on_any_rank(any(TOKENS in values for values in scores))
        if self._is_sampled and self.is_large and self.examples > _FEW and not self.is_sharded:
            sample.batches = sample.some(self.examples // 4)  # all would cost a third of a short epoch
        tensors = [t for batch in sample.batches for t in tensors_in(batch.content) if not t.is_sparse]
        # It tells whether two fits had the same data.
        self.digest = sample.examples_read, f"{sum(float(t.real.float().nansum()) for t in tensors):.4g}"

    def _take_sample(self, data: Any) -> None:
        is_stream = not _has_length(data)
        may_stop = self._is_sampled and is_shuffled(data)
        with reading(data, _CUT if self._is_sampled else _ENDLESS if is_stream else None) as batches:
            if (first := next(batches, batches)) is batches:
                raise ValueError(f"The {self.name} data is empty. Pass at least one batch.")
            self.evaluator.scores([first])
            self.rows = Rows() if self.is_sharded else Rows.measured(first, self.evaluator)
            most = _LARGE_SAMPLE if self.is_large else _SAMPLE
            self.sample = Sample(self.rows, most, isinstance(data, Sequence))
            for batch in chain([first], batches):
                self.sample.add(batch)
                if may_stop and not self.sample.has_all:
                    break
        self.examples = self.sample.examples_read
        if is_stream and self.sample.batches_read == _ENDLESS:
            self._limit, self._is_endless, self.examples = _CUT, True, self.examples * _CUT // _ENDLESS

    def _first_scores(self) -> list[Scores]:
        return self.evaluator.scores(map(Batch.in_place, self.sample.batches))

    def check(self, through: Through = operator.call) -> Scores:
        """The mean of each number that the loss returns."""
        if self.is_whole or self._is_sampled:
            return self.mean(self.scored(self.sample.batches, through))
        with own_randomness(0, self.device), reading(self._data, self._limit) as batches:
            scored = self._weighed(batches, through)
        if not scored:
            raise ValueError(f"The {self.name} data can be read only once. Pass a list of its batches.")
        faulty = [number for number, values in enumerate(scored, 1) if not math.isfinite(values["loss"])]
        if self.left_out is None and len(faulty) < len(scored):
            self.left_out = faulty
        is_the_data_s_fault = len(faulty) <= len(self.left_out or ())
        return self.mean([v for v in scored if math.isfinite(v["loss"]) or not is_the_data_s_fault])

    def scored(self, batches: Iterable[Batch], through: Through = operator.call) -> list[Scores]:
        return self._weighed(map(Batch.in_place, batches), through)

    def _weighed(self, batches: Iterable[object], through: Through) -> list[Scores]:
        """Each batch's numbers, with its weight."""
        sizes: list[int] = []

        def counted() -> Iterator[object]:
            for batch in batches:
                sizes.append(examples_in(batch) or 1)
                yield batch

        scored = self.evaluator.scores(counted(), through)
        for size, values in zip(sizes, scored, strict=True):
            values.setdefault(WEIGHT, size)
            for key in values if self.rows.are_summed else ():
                values[key] /= size if key.startswith(("loss", "#loss")) else 1
        return scored

    def mean(self, scored: list[Scores]) -> Scores:
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for values in scored:
            weights = {key: values[WEIGHT] for key in values if key not in (WEIGHT, TOKENS)}
            if self.counts_tokens:
                weights[_PER_TOKEN] = values.get(TOKENS, values[WEIGHT])
            for key, weight in weights.items():
                sums[key] += weight * values["loss" if key == _PER_TOKEN else key]
                counts[key] += weight
        totals = self._summed([*sums.values(), *counts.values()])
        return {key: totals[i] / (totals[len(sums) + i] or math.nan) for i, key in enumerate(sums)}

    def __iter__(self) -> Iterator[object]:
        """So that it can stand for the data."""
        return map(Batch.in_place, self.sample.batches)

    def point(self) -> Scores:
        """What `Curves` draws."""
        return as_drawn(self.check())

    def _least(self, numbers: list[float]) -> list[float]:
        if not self.is_sharded:
            return numbers
        least = torch.tensor(numbers, device=self.device).float()
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return least.tolist()

    def _summed(self, numbers: list[float]) -> list[float]:
        return summed(numbers, self.ranks(), self.device)

    def on_any_rank(self, is_so: bool) -> bool:
        return bool(self._summed([is_so])[0])

    def remarks(self) -> list[str]:
        lines = [f"The {self.name} data has no end, so a check reads {_CUT:,} batches."] * self._is_endless
        if self.left_out:
            numbers, are_several = ", ".join(map(str, self.left_out)), len(self.left_out) > 1
            batches = f"batches {numbers}, which were" if are_several else f"batch {numbers}, which was"
            lines.append(f"The loss was NaN or infinite on {self.name} {batches} left out.")
        return lines


def as_drawn(scores: Scores) -> Scores:
    """A mean over tokens does not depend on the size of a split's batches."""
    scores["loss"] = scores.pop(_PER_TOKEN, scores["loss"])
    return scores


def _has_length(data: Any) -> bool:
    try:
        return len(data) >= 0
    except TypeError:  # a DataLoader has the method even over a stream that lacks it
        return False
