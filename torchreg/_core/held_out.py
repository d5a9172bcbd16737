"""The examples that a model is scored on while it trains, and when it is."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, distributed

from .batches import Batch, examples_in, take
from .evaluation import Evaluator
from .shift import FirstBatch, are_shifted, sample_of
from .tensors import is_sharded

_LARGE = 1_000_000  # parameters; such a model's checks are smaller and rarer, since its steps are dear


class HeldOut:
    """A *check* is the mean loss over the same bounded examples, in eval mode and with no gradient."""

    def __init__(self, name: str, data: Iterable[object], evaluator: Evaluator) -> None:
        self.name, self.evaluator = name, evaluator
        parameters = evaluator.parameters()
        self.device = parameters[0].device if parameters else torch.device("cpu")
        self.is_large = sum(p.numel() for p in parameters) >= _LARGE
        self.is_sharded = any(map(is_sharded, parameters))
        batches = take(name, data, 512 if self.is_large else 2048)
        batches = batches[: int(self._agreed([len(batches)])[0])]
        finite = self._agreed(
            [math.isfinite(each["loss"]) for each in evaluator.scores(map(Batch.copy, batches))]
        )
        self.batches = [batch for batch, flag in zip(batches, finite, strict=True) if flag]
        self.left_out = sorted(batch.number for batch, flag in zip(batches, finite, strict=True) if not flag)
        if not self.batches:
            raise ValueError(
                f"The loss is NaN or infinite on {name} batch {self.left_out[0]}, and on all others. Check "
                "that data for NaN, and the loss in eval mode."
            )
        self.first_batch = FirstBatch()
        self._samples: list[Tensor | None] = []
        self.ranks: distributed.ProcessGroup | None = None  # whose examples count too
        self._last: tuple[int, dict[str, float]] | None = None

    def _agreed(self, numbers: list[float]) -> list[float]:
        """The ranks of a sharded model must run it equally often."""
        if not self.is_sharded:
            return numbers
        distributed.all_reduce(
            least := torch.tensor(numbers, device=self.device).float(), distributed.ReduceOp.MIN
        )
        return least.tolist()

    def follow_training(self) -> None:
        """From the next forward pass on, a batch is cut to the size of training's."""
        if first := next(iter(self.evaluator.called or ()), None):
            seen: list[tuple[int | None, Tensor | None]] = []

            def note(module: object, *call: object) -> None:
                seen.append((examples_in(call), sample_of(call)))

            with first.register_forward_pre_hook(note, with_kwargs=True):
                self.evaluator.scores(map(Batch.copy, self.batches))
            if seen and seen[0][0] == self.batches[0].examples:  # so its first axis counts the examples
                self.first_batch, self._samples = FirstBatch(first), [sample for _, sample in seen]

    @property
    def input_width(self) -> int:
        """The numbers in an example, as far as a sample has them."""
        return next((sample.shape[1] for sample in self._samples if sample is not None), 0)

    def is_shifted(self) -> bool:
        """Whether its inputs differ from those of the first training batch."""
        return are_shifted(self.first_batch.sample, self._samples)

    def parts(self) -> list[Batch]:
        """All examples, in batches no larger than training's."""
        most = None if self.is_sharded else self.first_batch.examples
        return [part for batch in self.batches for part in batch.cut(most)]

    def _checked(self) -> list[Batch]:
        step = self.first_batch.examples or self.batches[0].examples
        wanted = max(8 * step, min(16 * step, 256)) if self.is_large else max(1024, 2 * step)
        if self.is_sharded:
            return self.batches[:8]
        chosen: list[Batch] = []
        for batch in self.batches:
            if wanted > 0:
                chosen.append(batch.cut(wanted)[0] if batch.examples > 2 * wanted else batch)
                wanted -= chosen[-1].examples
        return chosen

    def examples(self) -> int:
        """In a check on this rank."""
        return sum(batch.examples for batch in self._checked())

    def next_check(self, step: int) -> int:
        """The first step after this one at which a check is due. Checks get rarer as the run goes on."""
        cost = self.examples() / (self.first_batch.examples or self.batches[0].examples)  # in batches
        if self.ranks is not None:
            cost = self._summed([cost])[0] / self.ranks.size()
        due = 4
        while due <= step:
            usual = due / 2 if self.is_large else max(due / 8, min(due / 2, cost))
            due += max(4, int(min(usual, 70 * cost)))
        return due

    def check(self, step: int | None = None) -> dict[str, float]:
        """The mean of each number that the loss returns. Those who ask at one step share the result."""
        if self._last is not None and self._last[0] == step:
            return self._last[1]
        batches = self._checked()
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for batch, values in zip(batches, self.evaluator.scores(map(Batch.copy, batches)), strict=True):
            for key, value in values.items():
                sums[key], counts[key] = sums[key] + batch.examples * value, counts[key] + batch.examples
        totals = self._summed([*sums.values(), *counts.values()])
        means = {key: totals[index] / totals[len(sums) + index] for index, key in enumerate(sums)}
        self._last = self._last if step is None else (step, means)
        return means

    def resume(self, batch_size: int | None) -> None:
        """The first batch after a resume may be a short one, so the stored size counts."""
        self._last = None
        if batch_size is not None:
            self.first_batch.remove()
            self.first_batch.examples = batch_size

    def _summed(self, numbers: list[float]) -> list[float]:
        if self.ranks is None:
            return numbers
        total: Tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        distributed.all_reduce(total, group=self.ranks)
        return total.tolist()

    def remarks(self) -> list[str]:
        numbers, are_several = ", ".join(map(str, self.left_out)), len(self.left_out) > 1
        batches = f"batches {numbers}, which were" if are_several else f"batch {numbers}, which was"
        return [f"The loss was NaN or infinite on {self.name} {batches} left out."] * bool(self.left_out)
