"""The examples that a model is scored on while it trains."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import distributed

from .._core.batches import Batch, take
from .._core.evaluation import Evaluator
from .._core.tensors import is_sharded

_LARGE = 1_000_000  # parameters; such a model's checks are smaller and rarer, since its steps are dear

Ranks = Callable[[], "distributed.ProcessGroup | None"]


class HeldOut:
    """A *check* is the mean loss over the same bounded examples, in eval mode and with no gradient."""

    def __init__(self, name: str, data: Iterable[object], evaluator: Evaluator, ranks: Ranks) -> None:
        """`ranks` gives those whose examples count too. It is asked late, as DDP may yet wrap the model."""
        self.name, self.evaluator, self.ranks = name, evaluator, ranks
        parameters = evaluator.parameters()
        self.device = parameters[0].device if parameters else torch.device("cpu")
        self.is_large = sum(p.numel() for p in parameters) >= _LARGE
        self.is_sharded = any(map(is_sharded, parameters))
        batches = take(name, data, 512 if self.is_large else 2048)
        batches = batches[: int(self._agreed([len(batches)])[0])]
        finite = self._agreed([math.isfinite(each["loss"]) for each in self._first_scores(batches)])
        self.batches = [batch for batch, flag in zip(batches, finite, strict=True) if flag]
        self.left_out = sorted(batch.number for batch, flag in zip(batches, finite, strict=True) if not flag)
        if not self.batches:
            raise ValueError(
                f"The loss is NaN or infinite on {name} batch {self.left_out[0]}, and on all others. Check "
                "that data for NaN, and the loss in eval mode."
            )
        self.batch_size: int | None = None  # training's
        self._latest: tuple[int, dict[str, float]] | None = None

    def _first_scores(self, batches: list[Batch]) -> list[dict[str, float]]:
        return self.evaluator.scores(map(Batch.copy, batches))

    def _agreed(self, numbers: list[float]) -> list[float]:
        """The ranks of a sharded model must run it equally often."""
        if not self.is_sharded:
            return numbers
        least = torch.tensor(numbers, device=self.device).float()
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return least.tolist()

    def _checked(self) -> list[Batch]:
        if self.is_sharded:
            return self.batches[:8]
        size = self.batch_size or self.batches[0].examples
        wanted = max(8 * size, min(16 * size, 256)) if self.is_large else max(1024, 2 * size)
        chosen: list[Batch] = []
        for batch in self.batches:
            if wanted > 0:
                chosen.append(batch.cut(wanted)[0] if batch.examples > 2 * wanted else batch)
                wanted -= chosen[-1].examples
        return chosen

    def examples(self) -> int:
        """In a check on this rank."""
        return sum(batch.examples for batch in self._checked())

    def check(self, step: int | None = None) -> dict[str, float]:
        """The mean of each number that the loss returns. Those who ask at one step share the result."""
        if self._latest is not None and self._latest[0] == step:
            return self._latest[1]
        batches = self._checked()
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for batch, values in zip(batches, self.evaluator.scores(map(Batch.copy, batches)), strict=True):
            for key, value in values.items():
                sums[key] += batch.examples * value
                counts[key] += batch.examples
        totals = self._summed([*sums.values(), *counts.values()])
        means = {key: totals[index] / totals[len(sums) + index] for index, key in enumerate(sums)}
        if step is not None:
            self._latest = step, means
        return means

    def _summed(self, numbers: list[float]) -> list[float]:
        if (group := self.ranks()) is None:
            return numbers
        total = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        distributed.all_reduce(total, group=group)
        return total.tolist()

    def remarks(self) -> list[str]:
        if not self.left_out:
            return []
        numbers, are_several = ", ".join(map(str, self.left_out)), len(self.left_out) > 1
        batches = f"batches {numbers}, which were" if are_several else f"batch {numbers}, which was"
        return [f"The loss was NaN or infinite on {self.name} {batches} left out."]
