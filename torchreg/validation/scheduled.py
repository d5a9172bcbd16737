"""A hook's validation data: cut to the size of training's batches, and checked on a schedule."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from .._core.batches import Batch, examples_in
from .._core.evaluation import Evaluator, Loss
from .._core.model.wrappers import Model, as_model
from .._core.replicas import Replicas
from .held_out import HeldOut
from .inputs import are_pixels, are_shifted, sample_of


class Validation(HeldOut):
    """`Auto` and `keep_best` share one."""

    def __init__(self, model: Model, data: Iterable[object], loss: Loss, user: str = "Auto") -> None:
        self._samples: list[Tensor | None] = []  # of the first layer's inputs
        self._training_sample: Tensor | None = None
        self._first_layer: nn.Module | None = None
        ranks = Replicas(as_model(model)).group_or_world
        super().__init__("validation", data, Evaluator(model, loss, user), ranks)
        self._first_batch = FirstBatch()
        self._parts: dict[int | None, list[Batch]] = {}  # by the size of a training batch
        self.due = -1  # the step after which the next check comes

    def _first_scores(self, batches: list[Batch]) -> list[dict[str, float]]:
        """The pass that finds faulty batches also samples the inputs."""
        self.evaluator.scores([batches[0].copy()])
        if (first := next(iter(self.evaluator.called or ()), None)) is None:
            return super()._first_scores(batches)
        seen: list[tuple[int | None, Tensor | None]] = []

        def note(module: object, *inputs: object) -> None:
            seen.append((examples_in(inputs), sample_of(inputs)))

        with first.register_forward_pre_hook(note, with_kwargs=True):
            scores = super()._first_scores(batches)
        if seen and seen[0][0] == batches[0].examples:  # so its first axis counts the examples
            self._first_layer = first
            self._samples = [each for _, each in seen if each is None or each.isfinite().all()]
        return scores

    def watch_training(self) -> None:
        """Learns the size and the inputs of training's next batch."""
        self.stop_watching()
        if self.batch_size is None:
            self._first_batch = FirstBatch(self._first_layer, self._note_training)

    def _note_training(self, inputs: object) -> None:
        self.batch_size, self._training_sample = examples_in(inputs), sample_of(inputs)

    def stop_watching(self) -> None:
        self._first_batch.remove()

    def resume(self, batch_size: int | None) -> None:
        """The first batch after a resume may be a short one, so the stored size counts."""
        self._latest, self.due = None, -1
        if batch_size is not None:
            self.stop_watching()
            self.batch_size = batch_size

    def is_shifted(self) -> bool:
        """Whether its inputs differ from those of the first training batch."""
        return are_shifted(self._training_sample, self._samples)

    def has_flat_pixels(self) -> bool:
        """Whether pixels go straight into a dense layer. The ranks vote, since they must act alike."""
        if self.evaluator.dense_first_layer() is None:
            return False
        votes, ranks = self._summed([are_pixels([each for each in self._samples if each is not None]), 1])
        return 2 * votes > ranks

    def probe_batch(self, position: int) -> Batch:
        """All examples come in turn, in batches no larger than training's."""
        most = None if self.is_sharded else self.batch_size
        if most not in self._parts:
            self._parts[most] = [part for batch in self.batches for part in batch.cut(most)]
        return self._parts[most][position % len(self._parts[most])]

    def is_due(self, step: int) -> bool:
        """Whether a check comes after this step. Checks get rarer as the run goes on."""
        if step > self.due:
            cost = self.examples() / (self.batch_size or self.batches[0].examples)  # in batches
            total, ranks = self._summed([cost, 1])
            cost, self.due = total / ranks, 4
            while self.due < step:
                usual = self.due / 2 if self.is_large else max(self.due / 8, min(self.due / 2, cost))
                self.due += max(4, int(min(usual, 70 * cost)))
        return step == self.due

    def __iter__(self) -> Iterator[object]:
        return map(Batch.copy, self.batches)


class FirstBatch:
    """A hook that passes on the inputs of one forward pass in training, and then removes itself."""

    def __init__(self, module: nn.Module | None = None, note: Callable[[object], object] = id) -> None:
        self._note = note
        self._hook = None if module is None else module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: object = (), kwargs: object = None) -> None:
        if self._hook and not torch.compiler.is_compiling() and torch.is_grad_enabled() and module.training:
            self._note((args, kwargs))
            self.remove()

    def remove(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def __reduce__(self) -> tuple[type["FirstBatch"], tuple[()]]:
        """In a copy of the model it does nothing."""
        return FirstBatch, ()
