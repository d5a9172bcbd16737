"""λ found within one training run."""

import copy
import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, Self

from torch import Tensor

from .._checks import State, StoredState, check_count, check_state
from .._tensors import Scalar, is_sharded, outside_autograd
from ._controller import ByController, Context, Controller
from ._probe import Probe
from ._search import Search
from ._steering import Run, Steering
from ._trials import TrialCuts
from ._validation import Batches, Loss, check_validation, validation_gradient

_FORMAT = 1
_LOSS_SCALE = 1024.0  # keeps small gradients from vanishing in float16; a power of two rounds nothing


class Auto(Controller):
    """Finds each term's λ during training, from the gradient of the validation loss.

    The penalty's strength does not matter, as long as it is positive. The validation data now steers
    training, so report results on a test set. `handle.metrics()` gains "<Term>/pull", the norm of λ∇Ω over
    that of the data's gradient.

    Args:
        validation: Batches that can be read again, such as a DataLoader. A callback defaults to the
            trainer's validation data.
        loss: `loss(model, batch)` gives a batch's mean loss, on the scale of the training loss. It gets an
            eval-mode stand-in for the model. A callback defaults to the training loss.
        every: Optimizer steps per validation batch.

    Raises:
        ValueError: The validation data is missing, empty or can be read only once. Or the loss has no
            gradient, or the model is sharded.

    >>> import torch, torchreg
    >>> _ = torch.manual_seed(0)
    >>> model, x, y = torch.nn.Linear(50, 1), torch.randn(80, 50), torch.randn(80, 1)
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

    def __init__(
        self, validation: Iterable[Any] | None = None, loss: Loss | None = None, every: int = 8
    ) -> None:
        if validation is not None:
            check_validation(validation)
        if not (loss is None or callable(loss)):
            raise TypeError(f"loss is a {type(loss).__name__}. Pass a function of (model, batch).")
        self.validation, self.loss, self.every = validation, loss, check_count("every", every)

    def start(self, context: Context) -> float:
        if self.validation is None or self.loss is None:
            raise ValueError(
                "Outside a callback, Auto needs both validation data and a loss, as in "
                "Auto(val_loader, lambda model, batch: criterion(model(batch[0]), batch[1]))."
            )
        if context._run is None:
            raise TypeError("Pass Auto itself as the schedule of torchreg.attach.")
        if context.strength == 0:
            raise ValueError(
                "The penalty's strength is 0, which turns it off. Leave it out, and Auto sets it."
            )
        parameters = context._run.penalised()
        if any(map(is_sharded, parameters)):
            raise ValueError(
                "Auto runs the model on validation data, which would disturb its sharding. Use DDP, or "
                "find λ on an unsharded model and pass it as the strength."
            )
        self._run = context._run
        self._searches = {name: Search() for name in self._run.given_strengths()}
        self._trials, self._loss_scale = TrialCuts(), _LOSS_SCALE
        self._batches = Batches(self.validation)
        self._probe: Probe | None = None
        if parameters:
            self._gradients(self._batches.peek(parameters[0].device), parameters)  # a bad loss fails now
        return 1.0

    def _gradients(self, batch: object, parameters: list[Tensor]) -> tuple[Tensor, dict[int, Tensor | None]]:
        assert self.loss is not None
        loss, gradients = validation_gradient(self._run.model, self.loss, batch, parameters, self._loss_scale)
        return loss.to(parameters[0].device), dict(zip(map(id, parameters), gradients, strict=True))

    def _observe(self, step: int, gradient_scale: Scalar) -> None:
        self._probe = None
        if step % self.every == 0 and (parameters := self._run.penalised()):
            loss, gradients = self._gradients(self._batches.take(parameters[0].device), parameters)
            self._probe = Probe(self._run, loss, gradients, (self._loss_scale, gradient_scale))

    def update(self, context: Context) -> float:
        probe, self._probe = self._probe, None
        if probe is None:
            return 1.0
        loss, starts_round, readings = probe.finish(starts_round=self._batches.position == 1)
        if math.isfinite(loss) and not all(math.isfinite(reading.validation_norm) for reading in readings):
            self._loss_scale = max(self._loss_scale / 16, 1.0)
        if not all(math.isfinite(number) for reading in readings for number in (loss, *reading)):
            return 1.0
        names = list(self._run.given_strengths())
        if names != list(self._searches):
            self._searches, self._trials = (
                {name: self._searches.get(name, Search()) for name in names},
                TrialCuts(),
            )
        self._trials.update(list(self._searches.values()), loss, starts_round)
        for search, reading in zip(self._searches.values(), readings, strict=True):
            search.update(reading, self.every)
        return 1.0

    def _steering(self, run: Run) -> Steering:
        return _ByAuto(run, self)

    def state_dict(self) -> State:
        return {
            "format": _FORMAT,
            "searches": {name: asdict(search) for name, search in self._searches.items()},
            "trials": asdict(self._trials),
            "loss_scale": self._loss_scale,
            "rounds": self._batches.rounds,
            "position": self._batches.position,
        }

    def load_state_dict(self, state: StoredState) -> None:
        check_state("Auto", state, _FORMAT, ("searches", "trials", "loss_scale", "rounds", "position"))
        assert self.validation is not None
        searches = {name: Search.from_dict(saved) for name, saved in state["searches"].items()}
        self._searches, self._trials = searches, TrialCuts(**copy.deepcopy(state["trials"]))
        self._loss_scale = state["loss_scale"]
        self._batches = Batches(self.validation, state["rounds"], state["position"])

    def __getstate__(self) -> State:
        """A copy is an `Auto` that has not started."""
        return {name: value for name, value in vars(self).items() if name not in _RUNNING}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """It shares the data and the loss, which may lead to the whole model."""
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"Auto(every={self.every})"


_RUNNING = ("_run", "_searches", "_trials", "_loss_scale", "_batches", "_probe")


class _ByAuto(ByController):
    """Each term has a λ of its own, and the factor only reports their sum."""

    _controller: Auto

    def strengths(self) -> list[float]:
        searches, given = self._controller._searches, self.run.given_strengths()
        return [searches[name].strength if given[name] and name in searches else 0.0 for name in given]

    def factor(self) -> float:
        return sum(self.strengths()) / (sum(self.run.given_strengths().values()) or 1)

    def before_step(self, gradient_scale: Scalar) -> None:
        with outside_autograd():
            self._controller._observe(self.run.step, gradient_scale)

    def metrics(self) -> dict[str, float]:
        return {f"{name}/pull": search.pull for name, search in self._controller._searches.items()}
