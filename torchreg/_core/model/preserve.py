"""Running the real model in eval mode, and putting back whatever the run changes.

Unlike a shared-weight copy, it stays sharded. No other thread may use it meanwhile.
"""

import copy
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from ..libraries import is_decoder_cache, is_instance
from ..tensors import is_sharded
from .wrappers import refuse_torchscript

_MACHINERY = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = [name for name in _MACHINERY if name.startswith(("_forward_", "_backward_"))]
_PACKED = 1 << 16  # a larger matrix of integers is a quantized weight
_MOST_ITEMS = 1024  # a longer container is data, and what is in it is shared
_MOST_ARRAYS, _MOST_ENTRIES = 64, 1 << 22  # so are more arrays in one attribute, or larger ones


@contextmanager
def preserve_state(modules: Iterable[nn.Module]) -> Iterator[None]:
    """The modules' attributes, buffers and hooks are copies for a while."""
    with ExitStack() as undo:
        # That path makes nested tensors, which have no gradient.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        copies = _Copies(undo)
        for module in modules:
            _stand_in(module, copies, undo)
        yield


def preserve_parameters(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    """A loss may move a momentum teacher in place, and a forward pass may give a weight other `.data`."""
    return preserve_tensors(parameters, lambda p: p.grad is None)


@contextmanager
def preserve_tensors(
    tensors: Iterable[Tensor], is_watched: Callable[[Tensor], bool] = lambda tensor: True
) -> Iterator[None]:
    """Each is copied only when it is written to."""
    plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided]
    with ExitStack() as undo:
        for tensor in plain:
            undo.callback(setattr, tensor, "data", tensor.data)
        if watched := list(filter(is_watched, plain)):
            undo.enter_context(_CopyOnWrite(watched, undo))
        yield


class _CopyOnWrite(TorchFunctionMode):
    def __init__(self, parameters: list[Tensor], undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._watched: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            self._watched.setdefault(_memory(parameter), []).append(parameter.data)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = name.startswith(("__i", "__setitem")) if name.endswith("__") else name.endswith("_")
        if is_in_place or "out" in kwargs or kwargs.get("inplace"):
            for target in tree_leaves(kwargs.get("out", args[:1])):
                for data in self._watched.pop(_memory(target), ()):
                    self._undo.callback(data.copy_, data.clone())
        return func(*args, **kwargs)


def _memory(value: Any) -> int:
    is_plain = type(value) in (Tensor, nn.Parameter) and torch._C._has_storage(value)
    return value.untyped_storage()._cdata if is_plain else 0


@contextmanager
def own_attributes(*owners: object) -> Iterator[None]:
    """The same for objects that are no modules, such as a trainer or a meter."""
    with ExitStack() as undo:
        copies = _Copies(undo)
        for owner in owners:
            _replace(vars(owner), list(vars(owner)), copies.of, undo)
        yield


@contextmanager
def preserve_state_when_called(known: Iterable[nn.Module]) -> Iterator[Iterable[nn.Module]]:
    """Also protects any other module that runs, and lists all that do, in the order of their first calls."""
    called: dict[nn.Module, None] = {}
    protected, thread = set(known), threading.get_ident()
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*global hooks")

        def notice(module: nn.Module, args: object) -> None:
            if threading.get_ident() == thread and module not in called:
                called[module] = None
                if module not in protected:
                    _stand_in(module, _Copies(undo), undo)

        with nn.modules.module.register_module_forward_pre_hook(notice):
            yield called


def _stand_in(module: nn.Module, copies: "_Copies", undo: ExitStack) -> None:
    attributes = vars(module)
    refuse_torchscript(module)
    # PyTorch's own layers write to nothing but their buffers.
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    is_stock = type(module).__module__.startswith("torch.nn.modules") and not has_hooks
    _replace(attributes, [] if is_stock else attributes.keys() - _MACHINERY, copies.of_state, undo)
    for name in _HOOKS:  # transformers adds some when they are first needed
        attributes[name] = attributes[name].copy()
    if buffers := module._buffers:
        names = [name for name, buffer in buffers.items() if buffer is None or not _is_packed(buffer)]
        _replace(buffers, names, copies.of_state, undo)
    if _checkpoints(module) and module.training and not any(map(_checkpoints, list(module.modules())[1:])):
        attributes["forward"] = partial(_checkpointed, module.forward)
    if attributes.get("max_norm") is not None and (weight := module._parameters.get("weight")) is not None:
        _borrow(weight, undo)  # such an embedding rescales its rows in place
    attributes["training"] = False  # not eval(), whose overrides may merge or freeze weights
    if isinstance(module, nn.RNNBase):  # cuDNN has their backward pass only in training mode
        attributes.update(training=True, dropout=0.0)


def _is_packed(buffer: Tensor) -> bool:
    return buffer.ndim > 1 and buffer.numel() > _PACKED and not buffer.is_floating_point()


def _checkpoints(module: nn.Module) -> bool:
    """Such a layer of transformers does so only in training mode."""
    return vars(module).get("gradient_checkpointing") is True


def _checkpointed(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    def without_cache(value: object) -> object:  # the second run would add to it again
        return None if is_decoder_cache(value) else value

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    run = partial(forward, **{name: without_cache(value) for name, value in kwargs.items()})
    return checkpoint(run, *map(without_cache, args), use_reentrant=False)


def _replace(attributes: dict, names: Iterable[str], copy_of: Callable, undo: ExitStack) -> None:
    restore_later(attributes, undo)
    attributes.update({name: copy_of(attributes[name]) for name in names})


def restore_later(attributes: dict, undo: ExitStack) -> None:
    undo.callback(_restore, attributes, dict(attributes))


def _restore(attributes: dict, before: dict) -> None:
    for name in attributes.keys() - before.keys():
        del attributes[name]
    attributes.update(before)


def _borrow(parameter: Tensor, undo: ExitStack) -> None:
    if not is_sharded(parameter):
        undo.callback(setattr, parameter, "data", parameter.data)
        parameter.data = parameter.data.clone()


class _Copies:
    """What has two names gets one copy. A generator is not copied, but wound back."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._arrays: dict[int, object] = {}

    def of_state(self, value: object) -> object:
        """A module's own tensor is copied however large it is."""
        return self.of(value, value.numel() if isinstance(value, Tensor) else _MOST_ENTRIES)

    def of(self, value: Any, largest: int = _MOST_ENTRIES, depth: int = 3) -> object:
        if _is_array(value) and _entries(value) <= largest:
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value.clone() if isinstance(value, Tensor) else value.copy()
            return self._arrays[id(value)]
        if isinstance(value, dict | list | set | deque):
            container = copy.copy(value)
            largest = largest // len(value) if 0 < len(value) <= _MOST_ARRAYS else 0
            if depth and len(value) <= _MOST_ITEMS and isinstance(container, dict | list):
                for key in list(container) if isinstance(container, dict) else range(len(container)):
                    container[key] = self.of(container[key], largest, depth - 1)
            return container
        rewind_later(value, self._undo)
        return value


def _entries(array: Any) -> int:
    return array.numel() if isinstance(array, Tensor) else array.size


def _is_array(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.requires_grad or isinstance(value, nn.Parameter))
    return is_instance(value, "numpy.ndarray")


def rewind_later(value: object, undo: ExitStack) -> None:
    """If it is a random generator."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        undo.callback(value.setstate, value.getstate())
    elif numpy and isinstance(value, numpy.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
