"""λ found within one training run."""

import copy
import math
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Self

from .._core.checks import State, StoredState, check_count, check_state
from .._core.evaluation import Batches, Loss, ValidationLoss, check_validation, examples_in
from .._core.optimizers.dispatch import Phase, Scaling
from .._core.stored import AUTO_FORMAT, upgraded_auto
from .._core.tensors import outside_autograd
from ..hooks.controller import Context, Controller
from ..hooks.run import Run
from ..hooks.strength import StrengthPolicy
from . import overfitting
from .overfitting import Sample
from .probe import Probe
from .search import TRIAL_PULL, Reading, Search

_SPACING, _WIDEST = 16, 128  # the steps to the next probe are a sixteenth of those so far, up to 128
_FULL_BATCH = 32  # smaller batches tell less, so they are read more often
_PATIENCE = 4  # probes in a row that may fail in silence


@dataclass
class _Progress:
    """docs/formats.md lists these fields."""

    terms: dict[str, Search] = field(default_factory=dict)
    history: list[Sample] = field(default_factory=list)
    overfit_at: int | None = None
    next_probe: int = 0
    examples: float = 0.0  # in this rank's first round of the validation data
    failures: int = 0
    loss_scale: float = 1024.0  # keeps small gradients from vanishing in float16, and rounds nothing


class Auto(Controller, StrengthPolicy):
    """Finds each term's λ during training, from the gradient of the validation loss.

    The penalty stays off until the model overfits, and a term that does not help is turned off again. Its
    strength does not matter, as long as it is positive. The validation data now steers training, so report
    results on a test set. `handle.metrics()` gains "<Term>/pull": the norm of λ∇Ω over that of the data's
    gradient, or in decoupled mode the penalty's step over the optimizer's.

    Args:
        validation: Batches that can be read again, such as a DataLoader. A callback defaults to the
            trainer's validation data.
        loss: `loss(model, batch)` gives a batch's mean loss, on the scale of the training loss. It gets the
            model in eval mode. A callback defaults to the trainer's loss.
        every: The fewest optimizer steps per validation batch. Probes get rarer as the run goes on.

    Raises:
        ValueError: The validation data is missing, empty or can be read only once, or the loss has no
            gradient.

    >>> import torch, torchreg
    >>> _ = torch.manual_seed(0)
    >>> model, x, y = torch.nn.Linear(50, 1), torch.randn(240, 50), torch.randn(240, 1)
    >>> def loss(model, batch):
    ...     return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
    >>> optimizer = torch.optim.SGD(model.parameters(), 0.02)
    >>> handle = torchreg.attach(torchreg.L2(), model, optimizer, schedule=Auto([(x[40:], y[40:])], loss))
    >>> for _ in range(400):
    ...     optimizer.zero_grad()
    ...     loss(model, (x[:40], y[:40])).backward()
    ...     optimizer.step()
    >>> handle.strength > 0.05  # the targets are noise
    True
    """

    is_constant, reads_whole_model, label = False, True, " with Auto"
    collapse_advice = "The validation data asks for that, so the inputs may say nothing about its targets."

    def __init__(
        self, validation: Iterable[object] | None = None, loss: Loss | None = None, every: int = 8
    ) -> None:
        if validation is not None:
            check_validation(validation)
        if not (loss is None or callable(loss)):
            raise TypeError(f"loss is a {type(loss).__name__}. Pass a function of (model, batch).")
        self.validation, self.loss, self.every = validation, loss, check_count("every", every)

    def start(self, context: Context) -> float:
        raise TypeError(
            "Auto gives each term its own λ. Pass Auto itself as the schedule of torchreg.attach."
        )

    update = start

    def _policy(self) -> StrengthPolicy:
        return self

    def bind(self, run: Run) -> None:
        if self.validation is None or self.loss is None:
            raise ValueError(
                "Outside a callback, Auto needs both validation data and a loss, as in "
                "Auto(val_loader, lambda model, batch: criterion(model(batch[0]), batch[1]))."
            )
        if run.strength == 0:
            raise ValueError(
                "The penalty's strength is 0, which turns it off. Leave it out, and Auto sets it."
            )
        self.run, self._progress = run, _Progress()
        self._batches, self._loss = Batches(self.validation), ValidationLoss(run.hook.runner, self.loss)
        self._probe: Probe | None = None
        if weights := self.run.penalised():  # a bad loss fails now
            self._loss.with_gradient(self._batches.peek(weights[0].device), weights, 1.0)

    def strengths(self) -> list[float]:
        terms, pairs = self._progress.terms, zip(self.run.mode.plan.names, self.run.given, strict=True)
        return [terms[name].in_force if given and name in terms else 0.0 for name, given in pairs]

    def factor(self) -> float:
        return sum(self.strengths()) / (sum(self.run.given) or 1)

    def is_idle(self) -> bool:
        progress = self._progress
        return self.run.hook.step < progress.next_probe and not any(
            t.in_force for t in progress.terms.values()
        )

    def before_step(self, scaling: Scaling) -> Phase | None:
        self._probe, progress = None, self._progress
        if self.run.hook.step >= progress.next_probe and (weights := self.run.penalised()):
            with outside_autograd():
                batch = self._batches.take(weights[0].device)
                self._batch_size = examples_in(batch) or math.inf
                progress.examples += 0 if self._batches.rounds else self._batch_size
                loss, gradients = self._loss.with_gradient(batch, weights, progress.loss_scale)
                by_weight = dict(zip(weights, gradients, strict=True))
                scales = progress.loss_scale, scaling.gradient_scale
                self._probe = Probe(self.run, loss.to(weights[0].device), by_weight, scales)
        return None if self._probe is None else self._probe.before_update

    def after_step(self, scaling: Scaling) -> None:
        probe, self._probe, progress = self._probe, None, self._progress
        if probe is not None and scaling.taken and self.run.strength:
            with outside_autograd():
                sample, readings, (examples, batch_size) = probe.finish(progress.examples, self._batch_size)
            if all(math.isfinite(number) for figures in (sample, *readings) for number in figures):
                self._learn(sample, readings, examples)
            else:
                self._fail(sample)
            spacing = (sample.step - (progress.overfit_at or 0)) / _SPACING * min(batch_size / _FULL_BATCH, 1)
            progress.next_probe = sample.step + max(self.every, min(int(spacing), _WIDEST))

    def _learn(self, sample: Sample, readings: list[Reading], examples: float) -> None:
        progress = self._progress
        progress.failures, progress.history = 0, overfitting.worth_keeping([*progress.history, sample])
        progress.terms = {name: progress.terms.get(name, Search()) for name in self.run.mode.plan.names}
        is_linear = sum(any(p.ndim > 1 for p in m.parameters(False)) for m in self._loss.called or ()) == 1
        if progress.overfit_at is None and overfitting.overfits(progress.history, examples, is_linear):
            progress.overfit_at = sample.step
        underfits = progress.overfit_at is not None and overfitting.underfits(progress.history)
        for search, reading in zip(progress.terms.values(), readings, strict=True):
            search.observe(reading)
            if progress.overfit_at is not None:
                search.move(reading, underfits)
            else:  # a trace of the penalty at first, so that one which cannot work fails early
                search.strength = search.at_pull(TRIAL_PULL) if sample.step < overfitting.EARLIEST else 0.0

    def _fail(self, sample: Sample) -> None:
        progress = self._progress
        progress.failures += 1
        if math.isfinite(sample.loss):
            progress.loss_scale = max(progress.loss_scale / 16, 1.0)
        if progress.failures == _PATIENCE:
            warnings.warn(
                f"The validation loss or its gradient was NaN or infinite in {_PATIENCE} probes in a row, so "
                "Auto cannot set λ. Check the validation data, and the loss in eval mode.",
                stacklevel=2,
            )

    def _verdict(self) -> str:
        progress = self._progress
        if progress.failures and (progress.failures >= _PATIENCE or not progress.history):
            return "The validation loss or its gradient was not finite, so λ could not be set."
        if progress.overfit_at is not None:
            return f"The model overfitted, and λ has been steered since step {progress.overfit_at:,}."
        if not overfitting.can_tell(progress.history):
            return "The run was too short to tell whether the model overfits, so the penalty had no effect."
        return "No overfitting was seen, so the model has trained as without a penalty."

    def metrics(self) -> dict[str, float]:
        return {f"{name}/pull": term.pull for name, term in self._progress.terms.items()}

    def report(self) -> list[str]:
        return [self._verdict()]

    def handle_state(self) -> State:
        return {"factor": 1.0, "controller": self.state_dict()}

    def load_handle_state(self, state: StoredState) -> None:
        self.load_state_dict(state["controller"])

    def state_dict(self) -> State:
        state = asdict(self._progress) | {"history": list(map(list, self._progress.history))}
        return state | {
            "format": AUTO_FORMAT,
            "rounds": self._batches.rounds,
            "position": self._batches.position,
        }

    def load_state_dict(self, state: StoredState) -> None:
        state, keys = upgraded_auto(state), list(vars(_Progress()))
        check_state("Auto", state, AUTO_FORMAT, (*keys, "rounds", "position"))
        assert self.validation is not None
        progress = _Progress(**{key: state[key] for key in keys})
        progress.terms = {name: Search(**term) for name, term in state["terms"].items()}
        progress.history = [Sample(*sample) for sample in state["history"]]
        self._progress, self._batches = progress, Batches(self.validation, state["rounds"], state["position"])

    def __getstate__(self) -> State:
        """A copy is an `Auto` that has not started."""
        return {name: value for name, value in vars(self).items() if name in ("validation", "loss", "every")}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """It shares the data and the loss, which may lead to the whole model."""
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"Auto(every={self.every})"
