"""`keep_best`: the best of the weights and of their running average, by the validation loss."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core.checks import State, StoredState
from .._core.hook import Hook
from .._core.model.wrappers import module_at, parameters_by_name, plain_name
from .._core.optimizers.dispatch import Listener, Phases, Scaling
from .._core.optimizers.schedule_free import is_schedule_free
from .._core.stored import owner_of
from .._core.tensors import is_sharded, outside_autograd, upcast
from .scheduled import Validation

_EVERY, _WINDOW = 2, 0.15  # the average moves every second step, and covers the last 15% of the run
_SMALL_BUFFER, _SAMPLE = 1 << 16, 256


class Kept(NamedTuple):
    """docs/formats.md lists these fields."""

    step: int
    is_average: bool
    loss: float
    weights: dict[str, Tensor]  # on the CPU


class BestWeights(Listener):
    """It follows a hook's steps, and changes none of them."""

    def __init__(self, hook: Hook, validation: Validation) -> None:
        self._hook, self.validation = hook, validation
        if not isinstance(model := self._hook.model, nn.Module):
            raise TypeError("keep_best needs the nn.Module, not its tensors.")
        if any(map(is_sharded, model.parameters())):
            raise ValueError("keep_best cannot keep a sharded model. Use DDP, or save checkpoints instead.")
        if is_schedule_free(self._hook.optimizer) or any(
            "ScheduleFree" in type(w).__name__ for w in self._hook.wrappers
        ):
            raise ValueError("A schedule-free optimizer averages the weights itself. Leave out keep_best.")
        self._model = model
        self._average: dict[str, Tensor] = {}  # of all that training changes
        self._samples: dict[str, Tensor] = {}  # of the rest, to notice if it changes after all
        self._places: list[tuple[dict[str, Tensor], str]] = []  # where the model has each of `_average`
        self._trained = self._checked_at = -1
        self._limits: list[object] | None = None
        self.kept: Kept | None = None
        self._last: tuple[int, float] | None = None  # the latest check of the weights
        self._is_loaded = False
        validation.watch_training()

    @property
    def step(self) -> int:
        return self._hook.step

    def _tensors(self) -> dict[str, Tensor]:
        stored = {plain_name(name) for name in self._model.state_dict(keep_vars=True)}
        buffers = {plain_name(name): buffer for name, buffer in self._model.named_buffers()}
        return parameters_by_name(self._model) | {name: buffers[name] for name in buffers if name in stored}

    def _follow(self) -> dict[str, Tensor]:
        """Adds what has begun to train. Returns the model's tensors."""
        tensors = self._tensors()
        if any(
            name not in tensors or tensors[name].shape != mean.shape for name, mean in self._average.items()
        ):
            self._average, self._samples, self.kept = {}, {}, None  # it is another model now
        for name, tensor in tensors.items():
            if name in self._average:
                self._average[name] = self._average[name].to(tensor.device)
                continue
            is_statistic = not isinstance(tensor, nn.Parameter) and tensor.numel() <= _SMALL_BUFFER
            has_moved = not self._samples.setdefault(name, sample := _sample(tensor)).equal(sample)
            self.kept = None if has_moved else self.kept  # its earlier values are gone
            if tensor.requires_grad or is_statistic or has_moved:
                self._average[name] = upcast(tensor.detach()).clone()
                if self.kept is not None:
                    self.kept.weights[name] = tensor.detach().to("cpu", copy=True)
        self._places = [_place(self._model, name) for name in self._average]
        return tensors

    def begin_step(self, scaling: Scaling) -> Phases | None:
        if not self._hook.is_acting:
            return None
        trained = sum(p.requires_grad for group in self._hook.optimizer.param_groups for p in group["params"])
        if trained != self._trained:
            self._trained = trained
            with outside_autograd():
                self._follow()
        self._is_loaded = False
        return Phases(end_step=self._end_step)

    def _end_step(self, scaling: Scaling) -> None:
        step = self._hook.step
        if not scaling.taken:
            return
        if step % _EVERY == 0:
            self._move_average(min(_EVERY / (_WINDOW * step), 1.0))
        if self.validation.is_due(step):
            self.check()

    def _move_average(self, rate: float) -> None:
        with outside_autograd():
            if any(name not in holder for holder, name in self._places):
                self._follow()
            for mean, (holder, name) in zip(self._average.values(), self._places, strict=True):
                if holder[name].shape == mean.shape:  # if not, the next check starts afresh
                    _move(mean, holder[name], rate)

    def check(self, is_last: bool = False) -> None:
        """Scores the weights and their average, and keeps one if it is the best so far."""
        step, replicas = self._hook.step, self._hook.replicas
        if step == self._checked_at and not is_last:
            return
        self._checked_at = step
        with outside_autograd():
            tensors = self._follow()
            # A mask or a constraint that is new does not hold for earlier weights.
            limits: list[object] = [
                each for each in self._hook.dispatcher.listeners if each.limits().projects
            ]
            if self._limits is not None and any(each not in self._limits for each in limits):
                self.kept = None
            self._limits = limits if self in self._hook.dispatcher.listeners else self._limits
            since = step - (self._last[0] if self._last else 0)
            may_average = not (self._limits or self._makes_zeros())
            for is_average in (False, True) if may_average and step >= _EVERY else (False,):
                with self._averaged(tensors) if is_average else nullcontext(), replicas.with_equal_buffers():
                    loss = self.validation.check(None if is_last or is_average else step)["loss"]
                    if not is_average:
                        self._last = step, loss
                    if self._hook.limits().are_met and self._is_better(loss):
                        self.kept = None  # so that there is one copy at a time
                        weights = {
                            name: tensors[name].detach().to("cpu", copy=True) for name in self._average
                        }
                        self.kept = Kept(step, is_average, loss, weights)
            if self.kept is not None and since > 0 and not is_last:
                # Later checks then score a blend of the best and the recent weights, which often beats both.
                for name, mean in self._average.items():
                    _move(mean, self.kept.weights[name], min(since / (_WINDOW * step), 1.0))

    def _makes_zeros(self) -> bool:
        modes = [getattr(each, "mode", None) for each in (self._hook, *self._hook.dispatcher.listeners)]
        return any(mode is not None and mode.shrunk for mode in modes)

    def _is_better(self, loss: float) -> bool:
        return math.isfinite(loss) and (self.kept is None or loss < self.kept.loss)

    @contextmanager
    def _averaged(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        with ExitStack() as undo:
            for name, mean in self._average.items():
                undo.callback(setattr, tensors[name], "data", tensors[name].data)
                tensors[name].data = mean.to(tensors[name].dtype)
            yield

    def load(self) -> None:
        if self.kept is not None:
            with outside_autograd():
                tensors = self._tensors()
                for name, weight in self.kept.weights.items():
                    tensors[name].copy_(weight)
            self._is_loaded = True

    def check_last(self) -> None:
        if not self._is_loaded:
            self.check(is_last=True)

    def report(self) -> list[str]:
        return [*self._what_was_kept(), *self.validation.remarks()]

    def _what_was_kept(self) -> list[str]:
        if self._last is None:
            return []
        if self.kept is None:
            return ["keep_best has kept no weights: no check was finite and met the target."]
        kind = "running average of the weights at" if self.kept.is_average else "weights of"
        then = (
            "The model has them now." if self._is_loaded else "Call load_best() to put them into the model."
        )
        return [
            f"keep_best kept the {kind} step {self.kept.step:,}: validation loss {self.kept.loss:.4g}, "
            f"against {self._last[1]:.4g} at step {self._last[0]:,}. {then}"
        ]

    def state_dict(self) -> State:
        return {
            "average": {name: mean.to("cpu", copy=True) for name, mean in self._average.items()},
            "kept": self.kept and self.kept._replace(weights=dict(self.kept.weights))._asdict(),
            "last": self._last,
            "batch_size": self.validation.batch_size,
        }

    def check_state(self, state: StoredState) -> None:
        tensors = self._tensors()
        for name, mean in state["average"].items():
            owner_of(name, mean, tensors)

    def load_state_dict(self, state: StoredState) -> None:
        self._average = {name: mean.clone() for name, mean in state["average"].items()}
        kept = state["kept"]
        self.kept = kept and Kept(**kept)._replace(weights={k: w.cpu() for k, w in kept["weights"].items()})
        self._last = state["last"] and tuple(state["last"])
        self._samples, self._places, self._limits, self._trained = {}, [], None, -1
        self._is_loaded, self._checked_at = False, self._last[0] if self._last else -1
        self.validation.resume(state["batch_size"])


def _move(mean: Tensor, toward: Tensor, share: float) -> None:
    if mean.is_floating_point() or mean.is_complex():
        mean.lerp_(toward.to(mean), share)
    else:
        mean.copy_(toward)


def _place(model: nn.Module, name: str) -> tuple[dict[str, Tensor], str]:
    """A buffer may be replaced in each step, so it is looked up."""
    path, _, attribute = name.rpartition(".")
    module = module_at(model, path)
    return module._parameters if attribute in module._parameters else module._buffers, attribute


def _sample(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return torch.zeros(())
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLE | 1].to("cpu", torch.float32).nan_to_num()
