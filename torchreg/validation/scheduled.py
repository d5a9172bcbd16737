"""The validation data of a running training: what it knows of training's batches, and when checks are due."""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.batches import examples_in
from .._core.evaluation import Evaluator, Loss
from .._core.model.wrappers import Model, as_model
from .._core.replicas import Replicas
from .held_out import HeldOut, Scores
from .inputs import are_shifted, sample_of
from .reading import left_as_it_was
from .sample import Batch
from .temperature import Head, find_head

_FIRST_CHECK = 4
_LOOK, _LARGE_LOOK = 2048, 8  # examples, and a large model's training batches


class Measure(NamedTuple):
    """What chooses the best weights in place of the loss."""

    name: str
    sign: int  # 1 if higher is better
    read: Callable[[], float | None]  # of the model as it is; None if only the trainer can tell
    is_loss: bool = False  # as a trainer reduces it, in some way of its own


class Validation(HeldOut):
    """`Auto` and `keep_best` share one."""

    measure: Measure | None = None
    obstacle: str | None = None  # why only the trainer can tell the measure
    loss_name: str | None = None  # a trainer's

    def __init__(
        self,
        model: Model,
        data: Iterable[object],
        loss: Loss,
        user: str = "Auto",
        score: Callable[[Any], Any] | None = None,
    ) -> None:
        if score is not None and not callable(score):
            raise TypeError(f"score is a {type(score).__name__}. Pass a function of the model.")
        self.replicas = Replicas(model if isinstance(model, nn.Module) else as_model(model))
        self.batch_size: int | None = None  # training's
        self._training_sample: Tensor | None = None
        self._first_batch = FirstBatch()
        self._due: dict[int, int] = {}  # by the examples of a pass, the step after which the next one comes
        self._latest: tuple[int, Scores] | None = None
        super().__init__("validation", data, Evaluator(model, loss, user), self.replicas.group_or_world)
        if score is not None:
            self.measure = Measure("score", 1, partial(self._score, score))
            self.measure.read()  # one that cannot work fails now
        self.replicas.forget()

    def _score(self, score: Callable[[Any], Any]) -> float:
        """It may read the validation data, whose generator training may share."""
        with self.evaluator.without_trace(), left_as_it_was([self._data, *_used_by(score)]):
            value = score(self.evaluator.model)
        if not (isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))):
            kind = type(value).__name__
            raise TypeError(f"score(model) gave a {kind}. Return one number, where higher is better.")
        return self._over_ranks(float(value))  # type: ignore[arg-type]

    def _over_ranks(self, number: float) -> float:
        total, ranks = self._summed([number, 1])
        return total / ranks

    @property
    def identity(self) -> object:
        """Scores can be compared while it stays the same."""
        return self.digest, self.measure and self.measure.name

    def _first_scores(self) -> list[Scores]:
        """The pass that finds faulty batches also samples the first layer's inputs."""
        self._samples: list[Tensor | None] = []
        self._first_layer: nn.Module | None = None
        if (first := next(iter(self.evaluator.called or ()), None)) is None:
            return super()._first_scores()
        seen: list[tuple[int | None, Tensor | None]] = []

        def note(module: object, args: Any, kwargs: Any) -> None:
            inputs = [*args, *kwargs.values()]
            seen.append((examples_in(inputs), sample_of(inputs)))

        with first.register_forward_pre_hook(note, with_kwargs=True):
            scores = super()._first_scores()
        if seen and seen[0][0] == self.sample.batches[0].examples:  # so its first axis counts the examples
            self._first_layer = first
            self._samples = [each for _, each in seen if each is None or each.isfinite().all()]
        return scores

    @cached_property
    def head(self) -> Head | None:
        """A classifier's last layer, if every rank finds it."""
        head = None if self.is_sharded else find_head(self.evaluator, self.sample, self.rows)
        return None if self.on_any_rank(head is None) else head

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
        self._latest, self._due = None, {}
        if batch_size is not None:
            self.stop_watching()
            self.batch_size = batch_size

    def is_shifted(self) -> bool:
        """Whether its inputs differ from those of the first training batch."""
        return are_shifted(self._training_sample, self._samples)

    def probe_batch(self, position: int) -> Batch:
        """The sample's examples come in turn, in batches no larger than training's."""
        parts = self.sample.parts(self.batch_size)
        return parts[position % len(parts)]

    def check_at(self, step: int) -> Scores:
        """A check of the weights as the optimizer left them, which those who ask at this step share."""
        if self._latest is None or self._latest[0] != step:
            self._latest = step, self.check()
        return self._latest[1]

    @property
    def looked_at(self) -> int:
        """The examples of a *look*, which stands in for a check where that costs too much."""
        most = _LARGE_LOOK * (self.batch_size or self.sample.largest) if self.is_large else _LOOK
        is_small = self.is_whole and self.examples <= 2 * most
        return self.examples if is_small else min(self.sample.examples, most)

    def look(self, step: int) -> float:
        looked_at = self.looked_at
        if looked_at == self.examples:
            return self.check_at(step)["loss"]
        return self.mean(self.scored(self.sample.some(looked_at, self.batch_size)))["loss"]

    def next_due(self, step: int, examples: int) -> int:
        """The step, this or a later one, after which the next pass over so many examples comes."""
        if step > self._due.get(examples, -1):
            cost, due = self._over_ranks(examples / (self.batch_size or self.sample.largest)), 0
            while due < step:
                due += self._spacing(due, cost)
            self._due[examples] = due
        return self._due[examples]

    def _spacing(self, step: int, cost: float) -> int:
        """Passes get rarer as the run goes on. `cost` is in training's batches."""
        usual = max(0.6 * step, 4 * cost) if self.is_large else max(step / 8, min(step / 2, cost), cost / 4)
        return max(_FIRST_CHECK, int(min(usual, 70 * cost)))


def _used_by(function: object) -> list[object]:
    if not inspect.isfunction(function):
        return [function]
    used = inspect.getclosurevars(function)
    return [*used.nonlocals.values(), *used.globals.values()]


class FirstBatch:
    """A hook that passes on the inputs of one forward pass in training, and then removes itself."""

    def __init__(self, module: nn.Module | None = None, note: Callable[[object], object] = id) -> None:
        self._note = note
        self._hook = None if module is None else module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: Any = (), kwargs: Any = None) -> None:
        if self._hook and not torch.compiler.is_compiling() and torch.is_grad_enabled() and module.training:
            self._note([*args, *(kwargs or {}).values()])
            self.remove()

    def remove(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def __reduce__(self) -> tuple[type["FirstBatch"], tuple[()]]:
        """In a copy of the model it does nothing."""
        return FirstBatch, ()
