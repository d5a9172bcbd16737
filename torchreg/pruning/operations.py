"""How each operation moves channels. A new operation is one rule here; any other keeps its channels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .graph import LIVE, ZERO, Channels, Graph


class Call(NamedTuple):
    graph: Graph
    known: Callable[[object], Channels | None]
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]

    @property
    def ndim(self) -> int:
        return self.results[0].ndim

    @property
    def obstacle(self) -> str:
        return f"they pass through {self.name}, which does not take each channel alone"

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    def aligned(self, x: Channels) -> Channels:
        """With as many axes as the result."""
        shape = (*[1] * (self.ndim - x.ids.ndim), *x.ids.shape)
        return x._replace(ids=x.ids.reshape(shape), states=x.states.reshape(shape))


Rule = Callable[[Call], Channels | Sequence[Channels] | None]
OfOne = Callable[[Call, Channels], Channels | Sequence[Channels] | None]
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _of_first(names: str, tensors: bool = False) -> Callable[[OfOne], Rule]:
    """For an operation that takes channels only as its first argument, and other tensors only if allowed."""

    def register(function: OfOne) -> Rule:
        @_rule(names)
        def rule(call: Call) -> Channels | Sequence[Channels] | None:
            x, others = call.known(call.args[0]), [*call.args[1:], *call.kwargs.values()]
            if x is None or (not tensors and any(isinstance(other, Tensor) for other in others)):
                return None
            return function(call, x)

        return rule

    return register


@_of_first(
    "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh softplus "
    "softsign clamp abs neg pow square sqrt rsqrt exp erf contiguous clone float double half bfloat16 type"
)
def _elementwise(call: Call, x: Channels) -> Channels:
    return x


@_of_first("to type_as", tensors=True)
def _conversion(call: Call, x: Channels) -> Channels:
    return x


@_of_first("dropout dropout1d dropout2d dropout3d alpha_dropout")
def _dropout(call: Call, x: Channels) -> Channels:
    is_random = call.argument(2, "training", call.kwargs.get("train", True)) and call.argument(1, "p", 0.5)
    return x._replace(states=torch.full_like(x.states, LIVE)) if is_random else x


def _within(call: Call, x: Channels, axes: int) -> Channels | None:
    """For an operation on the last so many axes."""
    return x if all(axis < call.ndim - axes for axis in x.axes) else None


@_of_first(
    " ".join(f"{a}{kind}_pool{n}d" for a in ("", "adaptive_") for kind in ("max", "avg") for n in (1, 2, 3))
)
def _pooling(call: Call, x: Channels) -> Channels | None:
    if call.name.startswith("avg"):  # padding and a fixed divisor count the positions
        padding, divisor = call.argument(3, "padding", 0), call.argument(6, "divisor_override")
        x = x.keeping_only_zeros() if torch.tensor(padding).any() or divisor else x
    return _within(call, x, int(call.name[-2]))


@_of_first("interpolate")
def _resampling(call: Call, x: Channels) -> Channels | None:
    return _within(call, x, call.ndim - 2)


@_of_first("pad")
def _padding(call: Call, x: Channels) -> Channels | None:
    if call.argument(2, "mode", "constant") == "constant":
        x = x._replace(states=x.states.clamp(max=ZERO - bool(call.argument(3, "value")))).keeping_only_zeros()
    return _within(call, x, len(call.argument(1, "pad")) // 2)


@_of_first("mean sum amax")
def _reduction(call: Call, x: Channels) -> Channels | None:
    given, rank = call.argument(1, "dim"), call.args[0].ndim
    axes = [axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank))]
    if (y := call.graph.joined(x, axes)) is None:
        return None
    y = y.keeping_only_zeros() if call.name == "sum" else y  # a sum grows with the input's size
    return y if call.ndim == rank else y._replace(ids=y.ids.squeeze(axes), states=y.states.squeeze(axes))


@_of_first("softmax layer_norm rms_norm", tensors=True)
def _normalisation(call: Call, x: Channels) -> Channels | None:
    """Within a head it is harmless, as on the queries or the scores."""
    if call.name == "softmax":
        axes = [call.argument(1, "dim", -1) or 0]
    else:
        axes = list(range(-torch.tensor(call.argument(1, "normalized_shape")).numel(), 0))
    y = call.graph.joined(x, [axis % call.ndim for axis in axes])
    return y and y._replace(states=torch.full_like(y.states, LIVE))


@_of_first(
    "view reshape flatten unflatten squeeze unsqueeze permute transpose movedim expand repeat_interleave "
    "getitem narrow split chunk unbind",
    tensors=True,
)
def _movement(call: Call, x: Channels) -> Sequence[Channels] | None:
    """The operation itself moves the channels' numbers."""
    if not any(result.numel() for result in call.results):
        return []
    if any(result.dtype != call.args[0].dtype or not result.numel() for result in call.results):
        return None
    function = Tensor.reshape if call.name == "view" else call.function
    moved = function(x.codes(call.args[0]), *call.args[1:], **call.kwargs)
    moved = [moved] if isinstance(moved, Tensor) else moved
    parts = [Channels.decoded(codes, x.sources) for codes in moved]
    is_sliced = call.name in ("getitem", "narrow", "split", "chunk", "unbind")
    # The code names the sizes of such parts, and only attention is known to keep them in attributes.
    is_cut = is_sliced and not all(y.ids.flatten().equal(x.ids.flatten()) for y in parts)
    if is_cut or any(len(y.axes) > len(x.axes) for y in parts):
        if call.name == "chunk":  # as in a gated block with one fused layer
            call.graph.halves.append(([part.flat for part in parts], call.obstacle))
        else:
            call.graph.cuts.append((x.flat, call.obstacle))
    return parts


@_rule("cat concat concatenate stack")
def _concatenation(call: Call) -> Channels | None:
    tensors = [tensor for tensor in call.argument(0, "tensors") if tensor.numel()]
    axis = call.argument(1, "dim", call.kwargs.get("axis", 0)) % call.ndim
    parts = [call.known(tensor) for tensor in tensors]
    known = [part for part in parts if part is not None]
    if not known or (None in parts and (call.name == "stack" or any(set(x.axes) - {axis} for x in known))):
        return None
    codes = []
    for tensor, part in zip(tensors, parts, strict=True):
        if part is None:
            ids = call.graph.fresh(tensor.shape[axis])
            part = Channels.along(axis, call.ndim, ids, torch.full((len(ids),), LIVE), frozenset())
            call.graph.blocks.append((ids, "they are joined with something that has no channels to remove"))
        codes.append(part.codes(tensor))
    y = Channels.decoded(call.function(codes, axis), frozenset().union(*(x.sources for x in known)))
    if len(y.axes) > max(1, *(len(x.axes) for x in known)) or (call.name == "stack" and axis in y.axes):
        call.graph.cuts.append((y.flat, call.obstacle))
    return y


def _beside(call: Call, x: Channels, other: object) -> Channels | None:
    """Channels along which another tensor changes cannot go one by one."""
    shape = other.shape if isinstance(other, Tensor) else ()
    axes = [call.ndim - len(shape) + axis for axis, size in enumerate(shape) if size > 1]
    return call.graph.joined(x, axes)


@_rule("add sub mul div truediv radd rsub rmul iadd isub imul itruediv")
def _arithmetic(call: Call) -> Channels | None:
    operands = call.args[0], call.argument(1, "other")
    x, y = (found and call.aligned(found) for found in map(call.known, operands))
    if x is not None and y is not None and x.axes and y.axes:
        return _combined(call, x, y)
    pairs = zip((x, y), operands, strict=True)
    (x, _), (y, other) = sorted(pairs, key=lambda pair: not (pair[0] and pair[0].axes))
    if x is None or not isinstance(other, Tensor):
        return x
    if y is not None:
        call.graph.blocks.append((y.flat, "a layer needs one channel"))
    x = _beside(call, x, other)  # it may follow the input
    if x is None or "mul" in call.name:
        return x and x.keeping_only_zeros(LIVE)
    return x._replace(states=torch.full_like(x.states, LIVE))


def _combined(call: Call, x: Channels, y: Channels) -> Channels | None:
    first = call.graph.joined(x, [axis for axis in x.axes if axis not in y.axes])
    second = call.graph.joined(y, [axis for axis in y.axes if axis not in x.axes])
    if first is None or second is None:
        return None
    call.graph.tie(first.ids, second.ids)
    states = first.states.minimum(second.states)
    if "mul" in call.name:
        states[(first.states == ZERO) | (second.states == ZERO)] = ZERO
    return Channels(first.ids, states, x.sources | y.sources)


@_of_first("masked_fill", tensors=True)
def _masking(call: Call, x: Channels) -> Channels | None:
    y = None if call.known(mask := call.argument(1, "mask")) else _beside(call, x, mask)
    return y and y._replace(states=torch.full_like(y.states, LIVE))


@_rule("matmul bmm scaled_dot_product_attention")
def _attention(call: Call) -> Channels | None:
    """Each head is one channel, and heads that share their keys and values are one too."""
    is_fused = "attention" in call.name
    names = ("query", "key", "value") if is_fused else ("input", "other")
    found = [call.known(call.argument(position, name)) for position, name in enumerate(names)]
    if call.ndim < 3 or None in found:
        return None
    inner = [call.ndim - 2, call.ndim - 1]
    heads = [y for x in found if x and (y := call.graph.joined(call.aligned(x), inner))]
    if len(heads) < len(found) or any(len(y.axes) != 1 or y.axes != heads[0].axes for y in heads):
        return None
    query, axis = heads[0], heads[0].axes[0]
    mask = call.argument(3, "attn_mask") if is_fused else None
    if call.known(mask) or _beside(call, query, mask) is None:
        return None
    states = torch.full_like(query.states, LIVE)
    for position, y in enumerate(heads):
        sharing = query.ids.numel() // y.ids.numel()
        call.graph.tie(query.ids, y.ids.repeat_interleave(sharing, axis))
        if position == 2 or not is_fused:
            states[y.states.repeat_interleave(sharing, axis) == ZERO] = ZERO
    call.graph.heads.append(query.flat)
    return Channels(query.ids, states, frozenset().union(*(y.sources for y in heads)))
