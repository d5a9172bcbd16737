"""A stand-in for a model, which can be run without a trace and from any thread.

It shares the model's parameters. Its modes, buffers and other attributes are its own, and whatever leads
to a layer of the model (a list, a bound method, a hook, a closure) leads to the copy's layer instead.
"""

import copy
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .wrappers import refuse_torchscript, unwrap

_PLAIN = frozenset([type(None), bool, int, float, str, bytes, torch.Size, torch.device, torch.dtype])
_BUILT_IN = frozenset([dict, OrderedDict, list, set])  # a subclass's `copy` may forget its class
_MOST_ITEMS = 1024  # a longer container is data, such as a vocabulary, and is not searched for layers


def shared_weight_copy(model: nn.Module, *, training: bool = False) -> nn.Module:
    """In eval mode, or with `training` in the modes that the model has."""
    stand_in = _Copier().module(model)
    if not training:
        try:
            with _NoTensorOperations():
                stand_in.eval()
        except _TensorOperation:
            _evaluate_on_copies(stand_in)
    return stand_in


def has_own_modes(model: nn.Module) -> bool:
    """Whether going to eval mode may do more than set flags."""
    kinds = {type(module) for module in model.modules()}
    return any(kind.train is not nn.Module.train or kind.eval is not nn.Module.eval for kind in kinds)


class _TensorOperation(BaseException):
    """Not an Exception, which the model's own code might catch."""


class _NoTensorOperations(TorchFunctionMode):
    """Stops a `train(False)` that merges or freezes weights, before it reaches a shared one."""

    def __torch_function__(
        self, func: object, types: object, args: object = (), kwargs: object = None
    ) -> None:
        raise _TensorOperation


def _evaluate_on_copies(stand_in: nn.Module) -> None:
    """Only the parameters that eval mode changes stay copies, and gradients pass through them."""
    places = [(module, name, p) for module in stand_in.modules() for name, p in _own_parameters(module)]
    copies = {id(p): nn.Parameter(p.detach().clone(), p.requires_grad) for *_, p in places}
    for module, name, parameter in places:
        module._parameters[name] = copies[id(parameter)]
    stand_in.eval()
    for module, name, parameter in places:
        changed: Any = module._parameters.get(name)
        if changed is None or changed.shape != parameter.shape:
            continue
        if torch.equal(changed, parameter):
            changed = parameter
        elif torch.is_grad_enabled():
            changed = changed.detach() + (parameter - parameter.detach())
        module._parameters[name] = changed


def _own_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [(name, p) for name, p in module._parameters.items() if p is not None]


class _Copier:
    """Like `copy.deepcopy`, but it copies only what holds state or leads to a layer."""

    def __init__(self) -> None:
        self._done: dict[int, Any] = {}
        self._alive: list[object] = []  # so that no id is used twice

    def module(self, original: nn.Module) -> nn.Module:
        original = unwrap(original)
        if id(original) in self._done:
            return self._done[id(original)]
        refuse_torchscript(original)
        stand_in = self._done[id(original)] = object.__new__(original.__class__)
        attributes = vars(stand_in)
        for name, value in list(vars(original).items()):
            attributes[name] = self._attribute(value)
        attributes["_compiled_call_impl"] = None
        for name, buffer in stand_in._buffers.items():
            stand_in._buffers[name] = self._attribute(buffer)
        if getattr(stand_in, "max_norm", None) is not None and "weight" in stand_in._parameters:
            # Such an embedding rescales its rows in place.
            attributes["_parameters"]["weight"] = attributes["_parameters"]["weight"].clone()
        return stand_in

    def _attribute(self, value: Any) -> Any:
        """Tensors and containers are always copied, because a forward pass may write to them."""
        if type(value) in _PLAIN:
            return value
        if type(value) in _BUILT_IN and not value:  # as most of a module's are
            return type(value)()
        if isinstance(value, dict | list | set | deque):
            rebound = self.rebound(value) if value else value
            if rebound is not value:
                return rebound
            return value.copy() if type(value) in _BUILT_IN else copy.copy(value)
        if isinstance(value, Tensor) and not value.requires_grad and not isinstance(value, nn.Parameter):
            if id(value) not in self._done:
                self._done[id(value)] = value.clone()
            return self._done[id(value)]
        return self.rebound(value)

    def rebound(self, value: Any, enters_objects: bool = True) -> Any:
        """The value itself, unless it leads to a module."""
        if type(value) in _PLAIN or isinstance(value, Tensor | type | ModuleType):
            return value
        if isinstance(value, nn.Module):
            return self.module(value)
        if id(value) not in self._done:
            self._alive.append(value)
            self._done[id(value)] = value  # ends a cycle
            self._done[id(value)] = self._rebuilt(value, partial(self.rebound, enters_objects=enters_objects))
            if self._done[id(value)] is value and not enters_objects:
                return self._done.pop(id(value))  # by a shorter way, it may still be entered
            if self._done[id(value)] is value and _is_plain_object(value):
                self._done[id(value)] = self._object(value)
        return self._done[id(value)]

    def _rebuilt(self, value: Any, rebound: Callable[[Any], Any]) -> Any:
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
            return _container(value, rebound)
        if isinstance(value, MethodType):
            return _if_changed(value, MethodType, [value.__func__, value.__self__], rebound)
        if isinstance(value, partial):
            parts = [value.func, value.args, value.keywords]
            return _if_changed(value, lambda f, args, keywords: partial(f, *args, **keywords), parts, rebound)
        if isinstance(value, FunctionType):
            return self._function(value, rebound)
        if isinstance(value, weakref.ref) and isinstance(target := value(), nn.Module):
            return weakref.ref(self.module(target))
        return value

    def _function(self, function: FunctionType, rebound: Callable[[Any], Any]) -> Any:
        if hasattr(function, "_torchdynamo_orig_callable"):  # each shared-weight copy would be compiled anew
            return rebound(function._torchdynamo_orig_callable)
        named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        layers = {name: self.module(value) for name, value in named.items() if isinstance(value, nn.Module)}
        cells = [_cell(cell, rebound) for cell in function.__closure__ or ()]
        defaults = rebound(function.__defaults__)
        if not layers and _same(cells, function.__closure__ or ()) and defaults is function.__defaults__:
            return function
        scope = function.__globals__ | layers if layers else function.__globals__
        result = FunctionType(function.__code__, scope, function.__name__, defaults, tuple(cells))
        result.__kwdefaults__ = function.__kwdefaults__
        vars(result).update(vars(function))
        return result

    def _object(self, value: object) -> object:
        """Such as a hook with a `__call__`. One level only: a trainer leads to everything."""
        attributes = self.rebound(dict(vars(value)), enters_objects=False)
        if _same(attributes.values(), vars(value).values()):
            return value
        with suppress(TypeError):  # an extension type, which Python cannot copy
            value = object.__new__(type(value))
            vars(value).update(attributes)
        return value


def _is_plain_object(value: object) -> bool:
    return type(getattr(value, "__dict__", None)) is dict and not isinstance(value, FunctionType | MethodType)


def _same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))


def _if_changed(
    value: Any, build: Callable[..., Any], parts: list[Any], rebound: Callable[[Any], Any]
) -> Any:
    new = [rebound(part) for part in parts]
    return value if _same(new, parts) else build(*new)


def _container(value: list[Any] | tuple[Any, ...] | dict[Any, Any], rebound: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        keys, items = list(value), list(value.values())
        new = [rebound(item) for item in items]
        if _same(new, items):
            return value
        result = copy.copy(value)
        result.update(zip(keys, new, strict=True))
        return result
    make = getattr(type(value), "_make", type(value))  # a named tuple has its own way
    return _if_changed(value, lambda *items: make(items), list(value), rebound)


def _cell(cell: CellType, rebound: Callable[[Any], Any]) -> CellType:
    try:
        content = cell.cell_contents
    except ValueError:  # not assigned yet
        return cell
    new = rebound(content)
    return cell if new is content else CellType(new)
