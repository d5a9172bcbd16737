"""Noticing that a graph which was traced from a model no longer describes it."""

from collections.abc import Callable
from contextlib import suppress
from types import FunctionType

import torch
from torch import Tensor, nn

from .shared_copy import shared_weight_copy

_MOST_ITEMS = 64


class Fingerprint:
    """Of all that a forward pass reads, apart from the values of weights and buffers. It holds no model."""

    def __init__(self, model: nn.Module, run: Callable[[nn.Module], object]) -> None:
        """`run` calls a copy of the model, which shows the attributes that matter."""
        self._settings = _settings(shared_weight_copy(model), run)
        self._value = self._of(model)

    def matches(self, model: nn.Module) -> bool:
        return self._of(model) == self._value

    def _of(self, model: nn.Module) -> list[object]:
        return [_describe(module, self._settings.get(type(module), set())) for module in model.modules()]


def _settings(copy: nn.Module, run: Callable[[nn.Module], object]) -> dict[type, set[str]]:
    """By class, the attributes that a forward pass reads and does not write."""
    read: dict[type, set[str]] = {type(module): set() for module in copy.modules()}
    recording = {kind: _recording(kind, names) for kind, names in read.items()}
    before = [(m, type(m), {name: _frozen(value) for name, value in vars(m).items()}) for m in copy.modules()]
    for module, kind, _ in before:
        module.__class__ = recording[kind]
    with suppress(Exception), torch.inference_mode(False):  # tracing it reports the error
        run(copy)
    for module, kind, values in before:
        read[kind] -= {name for name, value in values.items() if _frozen(vars(module).get(name)) != value}
    return {kind: names - vars(nn.Module()).keys() for kind, names in read.items()}


def _recording(kind: type[nn.Module], names: set[str]) -> type[nn.Module]:
    def read(module: nn.Module, name: str) -> object:
        names.add(name)
        return kind.__getattribute__(module, name)

    return type(kind.__name__, (kind,), {"__getattribute__": read, "__module__": kind.__module__})


def _describe(module: nn.Module, settings: set[str]) -> object:
    attributes = [(name, _frozen(value)) for name, value in vars(module).items() if name in settings]
    shapes = [(name, p.shape, p.dtype, p.device) for name, p in module._parameters.items() if p is not None]
    hooks = [*module._forward_pre_hooks, *module._forward_hooks, id(vars(module).get("forward"))]
    return id(module), type(module), attributes, shapes, hooks


def _frozen(value: object) -> object:
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, Tensor):  # the graph holds a copy; pruning's weights are computed in the graph
        return None if value.requires_grad or value.is_inference() else (id(value), value._version)
    if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        items = value.values() if isinstance(value, dict) else value
        return [None if isinstance(item, Tensor) else _frozen(item) for item in items]
    return id(value) if isinstance(value, FunctionType) else None
