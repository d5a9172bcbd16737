"""Noticing that a graph which was captured from a model no longer describes it."""

import dis
from functools import cache
from types import CodeType, FunctionType

from torch import Tensor, nn

from .user_rules import user_rule

_MOST_ITEMS = 64


def structure(model: nn.Module) -> list[object]:
    """Changes with anything that `forward` may read, apart from the values of weights and buffers."""
    modules = list(model.modules())
    kinds: set[type] = {type(module) for module in modules}
    uses = [_attribute_uses(kind) for kind in kinds]
    read = frozenset().union(*(loads for loads, _ in uses)) - {"training"}
    settings = {kind: read - _attribute_uses(kind)[1] for kind in kinds}  # what forward writes is no setting
    return [_fingerprint(module, settings[type(module)]) for module in modules]


def _fingerprint(module: nn.Module, read: frozenset[str]) -> object:
    attributes = [
        (name, _frozen(value))
        for name, value in vars(module).items()
        if name in read or (isinstance(value, float) and not name.startswith("_"))
    ]
    shapes = [(name, p.shape, p.dtype, p.device) for name, p in module._parameters.items() if p is not None]
    hooks = [*module._forward_pre_hooks, *module._forward_hooks, id(vars(module).get("forward"))]
    return id(module), type(module), user_rule(module), attributes, shapes, hooks


def _frozen(value: object) -> object:
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, Tensor):  # the graph holds a copy; pruning's weights are computed in the graph
        return None if value.requires_grad or value.is_inference() else (id(value), value._version)
    if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        items = value.values() if isinstance(value, dict) else value
        return [None if isinstance(item, Tensor) else _frozen(item) for item in items]
    return id(value) if isinstance(value, FunctionType) else None


@cache
def _attribute_uses(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that `forward` and whatever it calls read, and those that they write."""
    loads, stores, seen = {"forward"}, set(), set()
    pending = _definitions(kind, "forward")
    while pending:
        if (function := pending.pop()) in seen:
            continue
        seen.add(function)
        for operation, name in _names(function.__code__):
            if operation == "STORE_ATTR":
                stores.add(name)
            elif operation == "LOAD_GLOBAL":
                helper = function.__globals__.get(name)
                pending += [helper] if isinstance(helper, FunctionType) else []
            else:
                loads.add(name)
                pending += _definitions(kind, name)
    return frozenset(loads), frozenset(stores)


def _definitions(kind: type, name: str) -> list[FunctionType]:
    members = [vars(cls).get(name) for cls in kind.__mro__ if cls is not nn.Module]
    members = [member.fget if isinstance(member, property) else member for member in members]
    members += [getattr(member, "__wrapped__", None) for member in members]
    return [member for member in members if isinstance(member, FunctionType)]


def _names(code: CodeType) -> list[tuple[str, str]]:
    """With its text constants, which `getattr` may be given."""
    names = [
        (step.opname, step.argval) for step in dis.get_instructions(code) if isinstance(step.argval, str)
    ]
    kept = [
        pair
        for pair in names
        if pair[0] in ("STORE_ATTR", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
    ]
    return kept + [pair for inner in code.co_consts if isinstance(inner, CodeType) for pair in _names(inner)]
