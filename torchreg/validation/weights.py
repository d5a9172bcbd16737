"""All that training changes in a model: its running average, and copies of it."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._core.kernels.device import on_the_host
from .._core.model.slots import pruning_hooks
from .._core.model.wrappers import plain_name
from .._core.tensors import eagerly, outside_autograd, parameters_of, upcast

_SMALL_BUFFER, _SAMPLE = 1 << 20, 256  # entries


class Snapshot(NamedTuple):
    weights: dict[str, Tensor]  # on the CPU
    extra: dict[str, object]  # by module, what its `get_extra_state` gave


class TrainedWeights:
    """It follows a tensor from just before any optimizer first steps it, so frozen ones cost nothing."""

    _listening: ClassVar["WeakSet[TrainedWeights]"] = WeakSet()
    _hook: ClassVar[RemovableHandle | None] = None

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, called: Iterable[nn.Module], head: nn.Module | None
    ) -> None:
        """`called` are the modules that the loss runs, which may lie outside of the model.

        The `head` gets a factor each time that it is loaded, so it is kept even if no optimizer steps it.
        """
        self._model, self._optimizer, self._head = model, optimizer, head
        inside = set(model.modules())
        self._outside = [module for module in called if module not in inside]
        self.average: dict[str, Tensor] = {}
        self.kept: Snapshot | None = None
        self.dropped: str | None = None  # why the kept weights last had to go
        self.optimizers: WeakSet[Optimizer] = WeakSet([optimizer])  # all that step a part of it
        self._trained: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # their counts of weights
        self._samples: dict[str, Tensor] = {}  # of the other tensors, to notice if they change after all
        self._followed: list[tuple[Mapping[str, Tensor], str]] = []  # where each of `average` lies

    def listen(self) -> None:
        cls = TrainedWeights
        cls._listening.add(self)
        cls._hook = cls._hook or register_optimizer_step_pre_hook(eagerly(cls._before_any_step))

    def remove(self) -> None:
        cls = TrainedWeights
        cls._listening.discard(self)
        if cls._hook is not None and not cls._listening:
            cls._hook = cls._hook.remove()  # type: ignore[func-returns-value]

    @classmethod
    def _before_any_step(cls, optimizer: Optimizer, *arguments: object) -> None:
        trained = [p for p in parameters_of(optimizer) if p.requires_grad]
        for each in [each for each in cls._listening if each._trained.get(optimizer) != len(trained)]:
            each._trained[optimizer] = len(trained)
            if not set(trained).isdisjoint(each.tensors().values()):
                each.optimizers.add(optimizer)
                with outside_autograd():
                    each.follow()

    def _modules(self) -> list[tuple[str, nn.Module]]:
        outside = [(f"#module {index}", module) for index, module in enumerate(self._outside)]
        return [(plain_name(path), module) for path, module in (*self._model.named_modules(), *outside)]

    def _places(self) -> dict[str, tuple[Mapping[str, Tensor], str]]:
        """A buffer may be replaced in each step, so it is looked up. A tied weight has its first name."""
        places: dict[int, tuple[str, Any, str]] = {}
        for path, module in self._modules():
            for holder in (module._parameters, module._buffers):
                for key, tensor in holder.items():
                    if tensor is not None and key not in module._non_persistent_buffers_set:
                        places.setdefault(id(tensor), (f"{path}.{key}".lstrip("."), holder, key))
        for index, p in enumerate(parameters_of(self._optimizer)):
            places.setdefault(id(p), (f"#{index}", {"": p}, ""))
        return {name: (holder, key) for name, holder, key in places.values()}

    def tensors(self) -> dict[str, Tensor]:
        return {name: holder[key] for name, (holder, key) in self._places().items()}

    def _masks(self) -> set[str]:
        pruned = ((path, name) for path, module in self._modules() for name in pruning_hooks(module))
        return {f"{path}.{name}_mask".lstrip(".") for path, name in pruned}

    def follow(self) -> None:
        """Adds what is about to train, or has changed."""
        places = self._places()
        tensors = {name: holder[key] for name, (holder, key) in places.items()}
        for name, mean in list(self.average.items()):
            is_alike = name in tensors and tensors[name].shape == mean.shape
            if not is_alike and (name not in tensors or isinstance(tensors[name], nn.Parameter)):
                self.drop(f"{name!r} was replaced")
                self.average, self._samples = {}, {}
                break
            self.average[name] = mean.to(tensors[name].device) if is_alike else _own(tensors[name])
        changing = {p for p in parameters_of(*self.optimizers) if p.requires_grad}
        changing.update(self._head.parameters() if self._head else ())
        others = {name: tensor for name, tensor in tensors.items() if name not in self.average}
        samples, masks = on_the_host(map(_sample, others.values())), self._masks()
        for (name, tensor), sample in zip(others.items(), samples, strict=True):
            has_moved = not self._samples.setdefault(name, sample).equal(sample)
            if has_moved:
                self.drop(f"{name!r} changed with no optimizer's step")
            is_statistic = not isinstance(tensor, nn.Parameter) and tensor.numel() <= _SMALL_BUFFER
            if name in masks:  # an average of masks is no mask
                self._samples[name] = sample
            elif has_moved or is_statistic or tensor in changing:
                self.average[name] = _own(tensor)
                if self.kept is not None:
                    self.kept.weights[name] = tensor.detach().to("cpu", copy=True)
        self._followed = [places[name] for name in self.average]

    def drop(self, reason: str) -> None:
        if self.kept is not None:
            self.kept, self.dropped = None, reason

    def move_average(self, share: float) -> None:
        if sum(key in holder for holder, key in self._followed) != len(self.average):
            self.follow()
        _move(self.average.values(), [holder[key] for holder, key in self._followed], share)

    def draw_average_to_kept(self, share: float) -> None:
        if self.kept is not None:
            _move(self.average.values(), [self.kept.weights[name] for name in self.average], share)

    def keep(self) -> None:
        """The weights that the model has now."""
        copies = on_the_host(holder[key].detach() for holder, key in self._followed)
        extra = {
            path: copy.deepcopy(module.get_extra_state())
            for path, module in self._modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        self.kept = Snapshot(dict(zip(self.average, copies, strict=True)), extra)

    @contextmanager
    def using(self, snapshot: Snapshot) -> Iterator[None]:
        """The model has these weights for a while."""
        tensors, modules = self.tensors(), dict(self._modules())
        with ExitStack() as undo:
            for name, weight in snapshot.weights.items():
                undo.callback(setattr, tensors[name], "data", tensors[name].data)
                tensors[name].data = weight.to(tensors[name])
            for path, state in snapshot.extra.items():
                undo.callback(modules[path].set_extra_state, copy.deepcopy(modules[path].get_extra_state()))
                modules[path].set_extra_state(copy.deepcopy(state))
            yield

    def load(self, snapshot: Snapshot) -> None:
        tensors, modules = self.tensors(), dict(self._modules())
        for name, weight in snapshot.weights.items():
            if tensors[name].shape == weight.shape:
                tensors[name].copy_(weight)
            else:  # a buffer that has grown since
                tensors[name].data = weight.to(tensors[name], copy=True)
        for path, state in snapshot.extra.items():
            modules[path].set_extra_state(copy.deepcopy(state))

    def resume(self, average: Mapping[str, Tensor], kept: Snapshot | None) -> None:
        self.average, self.kept = {name: mean.clone() for name, mean in average.items()}, kept
        self._samples, self._followed, self.dropped = {}, [], None
        self._trained.clear()


def _own(tensor: Tensor) -> Tensor:
    return upcast(tensor.detach()).clone()


def _move(means: Iterable[Tensor], towards: list[Tensor], share: float) -> None:
    pairs = zip(means, towards, strict=True)
    alike = []  # one call moves them all, since on an accelerator each call is a launch
    for mean, toward in (pair for pair in pairs if pair[0].shape == pair[1].shape):  # a buffer may grow
        if not (mean.is_floating_point() or mean.is_complex()):
            mean.copy_(toward, non_blocking=True)
        elif (mean.dtype, mean.device) == (toward.dtype, toward.device):
            alike.append((mean, toward))
        else:
            mean.lerp_(toward.to(mean, non_blocking=True), share)
    if alike:
        torch._foreach_lerp_([mean for mean, _ in alike], [toward for _, toward in alike], share)


def _sample(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return torch.zeros(())
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLE | 1].real.float().nan_to_num()
