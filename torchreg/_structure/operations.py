"""How each operation moves channels. A new operation is one rule here; any other keeps its channels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .graph import Channels, Flags, Graph, by_channel, flags_of


class Call(NamedTuple):
    graph: Graph
    known: Callable[[object], Channels | None]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)


Rule = Callable[[Call, Channels], Channels | None]
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@_rule(
    "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh softplus "
    "softsign clamp abs neg dropout dropout1d dropout2d dropout3d alpha_dropout contiguous clone float to"
)
def _elementwise(call: Call, x: Channels) -> Channels | None:
    return None if any(isinstance(other, Tensor) for other in (*call.args[1:], *call.kwargs.values())) else x


@_rule(
    " ".join(f"{a}{kind}_pool{n}d" for a in ("", "adaptive_") for kind in ("max", "avg") for n in (1, 2, 3))
)
def _pooling(call: Call, x: Channels) -> Channels | None:
    return x if x.axis < call.result.ndim - int(call.name[-2]) else None


@_rule("interpolate")
def _resampling(call: Call, x: Channels) -> Channels | None:
    return x if x.axis == 1 else None


@_rule("pad")
def _padding(call: Call, x: Channels) -> Channels | None:
    return x if x.axis < call.result.ndim - len(call.argument(1, "pad")) // 2 else None


@_rule("mean sum amax")
def _reduction(call: Call, x: Channels) -> Channels | None:
    given, rank = call.argument(1, "dim"), call.args[0].ndim
    axes = [axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank))]
    if x.axis in axes:
        return None
    return x if call.result.ndim == rank else x._replace(axis=x.axis - sum(axis < x.axis for axis in axes))


@_rule("view reshape flatten squeeze unsqueeze")
def _reshaping(call: Call, x: Channels) -> Channels | None:
    """The channel axis may absorb later ones."""
    before, after = call.args[0].shape, call.result.shape
    for axis in reversed(range(len(after))):
        if math.prod(after[:axis]) == math.prod(before[: x.axis]) and after[axis] % before[x.axis] == 0:
            copies = after[axis] // before[x.axis]
            return Channels(axis, x.ids.repeat(copies), x.fixed.repeat(copies), x.sources)
    return None


@_rule("permute")
def _permutation(call: Call, x: Channels) -> Channels | None:
    order = call.args[1:] if isinstance(call.argument(1, "dims"), int) else call.argument(1, "dims")
    return x._replace(axis=[axis % len(order) for axis in order].index(x.axis))


@_rule("transpose")
def _transposition(call: Call, x: Channels) -> Channels | None:
    first, second = (call.argument(1 + i, f"dim{i}") % call.result.ndim for i in (0, 1))
    return x._replace(axis={first: second, second: first}.get(x.axis, x.axis))


@_rule("add sub mul div truediv radd rsub rmul iadd isub imul itruediv")
def _arithmetic(call: Call, x: Channels) -> Channels | None:
    operands = [call.args[0], call.argument(1, "other")]
    own = next(operand for operand in operands if call.known(operand) is x)
    other = operands[1] if own is operands[0] else operands[0]
    from_the_end = x.axis - own.ndim
    x = x._replace(axis=call.result.ndim + from_the_end)
    if not isinstance(other, Tensor):
        return x
    if len(x.ids) != call.result.shape[x.axis]:
        return None
    y = call.known(other)
    if y is None:  # it may follow the input, but must treat all channels alike
        is_shared = other.ndim < -from_the_end or other.shape[from_the_end] == 1
        return (
            x._replace(fixed=x.fixed & _is_zero(call.result, x.axis) & ("mul" in call.name))
            if is_shared
            else None
        )
    if y.axis - other.ndim != from_the_end or len(y.ids) != len(x.ids):
        return None
    call.graph.ties.append((x.ids, y.ids))
    fixed = x.fixed & y.fixed
    if "mul" in call.name and own is not call.result:  # zero times anything
        fixed = fixed | (x.fixed & _is_zero(own, from_the_end)) | (y.fixed & _is_zero(other, from_the_end))
    return x._replace(fixed=fixed, sources=x.sources | y.sources)


def _is_zero(tensor: Tensor, axis: int) -> Flags:
    return flags_of((by_channel(tensor, axis) == 0).all(1))


@_rule("cat concat concatenate")
def _concatenation(call: Call, x: Channels) -> Channels | None:
    tensors = call.argument(0, "tensors")
    axis = call.argument(1, "dim", call.kwargs.get("axis", 0)) % call.result.ndim
    parts = []
    for tensor in tensors:
        if (part := call.known(tensor)) is None:
            part = Channels(
                axis, call.graph.fresh(tensor.shape[axis]), np.zeros(tensor.shape[axis], bool), frozenset()
            )
            call.graph.blocks.append(
                (part.ids, "they are joined with something that has no channels to remove")
            )
        if part.axis != axis:
            return None
        parts.append(part)
    ids, fixed = np.concatenate([part.ids for part in parts]), np.concatenate([part.fixed for part in parts])
    return Channels(axis, ids, fixed, frozenset().union(*(part.sources for part in parts)))
