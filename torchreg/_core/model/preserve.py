"""Running the real model in eval mode, and putting back whatever the run changes.

Unlike a shared-weight copy, it stays compiled and sharded. No other thread may use it meanwhile.
"""

import copy
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..tensors import is_sharded

_MACHINERY = frozenset(vars(nn.Module())) - {"training"}
_MOST_ITEMS = 1024  # a longer container is data, and what is in it is shared


@contextmanager
def preserve_state(modules: Iterable[nn.Module], parameters: Iterable[Tensor] = ()) -> Iterator[None]:
    """The modules' attributes and buffers, and these parameters' values, are copies for a while."""
    with ExitStack() as undo:
        copies = _Copies(undo)
        for module in modules:
            _stand_in(module, copies, undo)
        for parameter in parameters:
            _borrow(parameter, undo)
        yield


@contextmanager
def own_attributes(owner: object) -> Iterator[None]:
    """The same for an object that is no module, such as a trainer."""
    with ExitStack() as undo:
        _replace(vars(owner), list(vars(owner)), _Copies(undo), undo)
        yield


@contextmanager
def preserve_state_when_called(known: Iterable[nn.Module]) -> Iterator[Iterable[nn.Module]]:
    """Also protects any other module that runs, and lists all that do, in the order of their first calls."""
    called: dict[nn.Module, None] = {}
    protected, thread = set(known), threading.get_ident()
    with ExitStack() as undo, warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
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
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError(
            f"{module.original_name} is compiled by TorchScript, so running it would change it. "
            "Pass the Python module."
        )
    # In eval mode, PyTorch's own layers write nothing.
    is_stock = type(module).__module__.startswith("torch.nn.modules") and not (
        module._forward_hooks or module._forward_pre_hooks
    )
    _replace(attributes, [] if is_stock else attributes.keys() - _MACHINERY, copies, undo)
    if not is_stock:
        _replace(module._buffers, list(module._buffers), copies, undo)
    if attributes.get("max_norm") is not None and (weight := module._parameters.get("weight")) is not None:
        _borrow(weight, undo)  # such an embedding rescales its rows in place
    attributes["training"] = False  # not eval(), whose overrides may merge or freeze weights
    if isinstance(module, nn.RNNBase):  # cuDNN has their backward pass only in training mode
        attributes.update(training=True, dropout=0.0)


def _replace(attributes: dict, names: Iterable[str], copies: "_Copies", undo: ExitStack) -> None:
    undo.callback(_restore, attributes, dict(attributes))
    attributes.update({name: copies.of(attributes[name]) for name in names})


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
        self._tensors: dict[Tensor, Tensor] = {}

    def of(self, value: object, depth: int = 3) -> object:
        if isinstance(value, Tensor) and not (value.requires_grad or isinstance(value, nn.Parameter)):
            if value not in self._tensors:
                self._tensors[value] = value.clone()
            return self._tensors[value]
        if isinstance(value, dict | list | set | deque):
            container = copy.copy(value)
            if depth and len(value) <= _MOST_ITEMS and isinstance(container, dict | list):
                for key in list(container) if isinstance(container, dict) else range(len(container)):
                    if isinstance(container[key], dict | list | set | deque):
                        container[key] = self.of(container[key], depth - 1)
            return container
        numpy = sys.modules.get("numpy.random")
        if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
            self._undo.callback(value.set_state, value.get_state())
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.callback(value.setstate, value.getstate())
        elif numpy and isinstance(value, numpy.Generator):
            self._undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        return value
