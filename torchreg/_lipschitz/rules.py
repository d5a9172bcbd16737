"""The ℓ2 Lipschitz constant of each operation. A new operation is one function here."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from .._linalg.bounds import nonnegative_norm
from .._linalg.convolution import Convolution
from .._tensors import widen
from .flow import Flow, log_norm


class NoBound(Exception):
    """Raised by a rule, with the reason."""


@dataclass(frozen=True)
class Call:
    """One operation. Its arguments are Flows where they depend on the input, and values where not."""

    node: fx.Node
    args: dict[str, Any]  # by their names in the ATen schema, defaults filled in
    nodes: dict[str, Any]  # the same, as graph nodes
    values: dict[fx.Node, Any]

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def x(self) -> Flow:
        """The first argument, which must be the only one that depends on the input."""
        first, *rest = self.args.values()
        if not isinstance(first, Flow) or any(isinstance(value, Flow) for value in rest):
            raise NoBound("an argument other than its first depends on the input")
        return first

    @property
    def input_shape(self) -> torch.Size:
        return shape_of(next(iter(self.nodes.values())))

    def broadcast(self, name: str) -> float:
        """The gain from repeating an argument to the result's shape."""
        return math.sqrt(shape_of(self.node).numel() / max(shape_of(self.nodes[name]).numel(), 1))

    def flows(self, *names: str) -> list[str]:
        return [name for name in names if isinstance(self.args.get(name), Flow)]


def shape_of(node: fx.Node) -> torch.Size:
    value = node.meta["val"]
    return (value if isinstance(value, Tensor) else value[0]).shape


Rule = Callable[[Call], Flow]
RULES: dict[str, Rule] = {}
_PRODUCT = "it is a product of two input-dependent tensors, as in attention or a gate"


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Moving and selecting entries


@rule("alias clone contiguous detach to _to_copy type_as")
def _identity(call: Call) -> Flow:
    return call.x


@rule("view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(call: Call) -> Flow:
    x = call.x
    if "dtype" in call.args:
        raise NoBound("it reinterprets bits")
    return x if call.input_shape == shape_of(call.node) else x.times(1)


@rule(
    "permute transpose swapaxes movedim t numpy_T mT flip roll slice select narrow chunk split split_with_sizes "
    "unbind tensor_split pixel_shuffle pixel_unshuffle channel_shuffle neg amax amin sort"
)
def _selection(call: Call) -> Flow:
    return call.x.times(1)


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(call: Call) -> Flow:
    if call["train"] and call["p"] > 0:
        raise NoBound("it stays random in eval mode; pass training=self.training")
    return call.x


@rule("cat concat concatenate stack hstack vstack")
def _concatenation(call: Call) -> Flow:
    return joined(call["tensors"])


def joined(parts: Iterable[Any]) -> Flow:
    flows = [part for part in parts if isinstance(part, Flow)]
    return flows[0].restart(log_norm([flow.settle() for flow in flows], 2))


# Arithmetic


@rule("add sub rsub")
def _sum(call: Call) -> Flow:
    scaled = "self" if "rsub" in str(call.node.target) else "other"
    gains = {
        name: call.broadcast(name) * (abs(call["alpha"]) if name == scaled else 1)
        for name in call.flows("self", "other")
    }
    flows = [call[name] if gain == 1 else call[name].times(gain) for name, gain in gains.items()]
    # A sign on a whole tensor changes no norm, here or later in a chain.
    return flows[0] if len(flows) == 1 else flows[0].restart(log_norm([flow.settle() for flow in flows], 1))


@rule("mul multiply")
def _product(call: Call) -> Flow:
    name, *others = call.flows("self", "other")
    if others:
        raise NoBound(_PRODUCT)
    return _scaled(call, name, call["other" if name == "self" else "self"])


@rule("div divide true_divide")
def _quotient(call: Call) -> Flow:
    if call.flows("other") or call.args.get("rounding_mode"):
        raise NoBound("it rounds, or divides by an input-dependent tensor")
    return _scaled(call, "self", 1 / call["other"])


def _scaled(call: Call, name: str, factor: float | Tensor) -> Flow:
    x = call[name] if call.broadcast(name) == 1 else call[name].times(call.broadcast(name))
    return x.scaled(call.node.name, widen(factor)) if isinstance(factor, Tensor) else x.sloped(abs(factor))


@rule("maximum minimum max min")
def _extremum(call: Call) -> Flow:
    if "other" not in call.args:
        return call.x.times(1)
    return joined([call[name].times(call.broadcast(name)) for name in call.flows("self", "other")])


# Layers


@rule("linear")
def _linear(call: Call) -> Flow:
    if call.flows("weight"):
        raise NoBound(_PRODUCT)
    x = call.x.through(call.node.name, widen(torch.atleast_2d(call["weight"])))
    return x if call["weight"].ndim == 2 else x.times(1)


@rule("matmul mm bmm mv addmm")
def _matrix_product(call: Call) -> Flow:
    left, right = [name for name, value in call.args.items() if isinstance(value, Flow | Tensor)][-2:]
    if len(call.flows(left, right)) == 2:
        raise NoBound(_PRODUCT)
    constant = call[right if call.flows(left) else left]
    if constant.ndim > 2 or len(call.flows(*call.args)) > 1 or not call.flows(left, right):
        raise NoBound("only a product with one constant matrix has a rule")
    if call.flows(left):
        x = call[left].through(call.node.name, widen(constant.reshape(len(constant), -1).T))
    else:
        x = call[right].times(1).through(call.node.name, widen(torch.atleast_2d(constant)))
    # Unless the last axis holds the matrix's outputs, later layers cannot join its chain.
    chains = call.flows(left) and constant.ndim == 2
    return (x if chains else x.times(1)).sloped(abs(call.args.get("alpha", 1)))


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(call: Call) -> Flow:
    x, source, weight = call.x, call.nodes["input"], widen(call["weight"])
    layer = Convolution.of(
        weight.shape[2:],
        call["stride"],
        call["dilation"],
        call["padding"],
        groups=call["groups"],
        transposed="output_padding" in call.args,
    )
    # Layers with a padding_mode pad first. Taken together, the two operations have a far tighter bound.
    if (
        source.target is torch.ops.aten.pad.default
        and not layer.transposed
        and not any(map(any, layer.padding))
    ):
        inner, sides, mode = (*source.args, "constant")[:3]
        if mode != "constant" and len(sides) == 2 * len(layer.kernel) and min(sides) >= 0:
            layer = replace(
                layer, padding=tuple(zip(sides[-2::-2], sides[::-2], strict=True)), padding_mode=mode
            )
            x, source = call.values[inner], inner
    return x.through(call.node.name, weight, layer.between(shape_of(source), shape_of(call.node)))


@rule("batch_norm instance_norm")
def _batch_norm(call: Call) -> Flow:
    if call.args.get("use_input_stats"):
        return _normalisation(call)
    if call.args.get("training"):
        raise NoBound("without running statistics it mixes the examples of a batch")
    scale = (widen(call["running_var"]) + call["eps"]).rsqrt()
    scale = scale if call["weight"] is None else scale * call["weight"]
    return call.x.scaled(call.node.name, scale.reshape(-1, *[1] * (len(call.input_shape) - 2)))


@rule("layer_norm group_norm rms_norm")
def _normalisation(call: Call) -> Flow:
    """Reached where the input has no variance, so it is large but not loose."""
    eps = torch.finfo(call.node.meta["val"].dtype).eps if call["eps"] is None else call["eps"]
    if eps <= 0:
        raise NoBound("eps is 0")
    x = call.x.times(eps**-0.5)
    return x if call["weight"] is None else x.times(call["weight"].abs().amax())


# Activations

_SLOPES_FROM_ZERO_TO = {
    **dict.fromkeys(["relu", "relu6", "hardtanh", "tanh", "atan", "softshrink", "log_sigmoid"], 1.0),
    "sigmoid": 1 / 4,
    "hardsigmoid": 1 / 6,
    "selu": 1.7581,
}
# These also fall somewhere, so a chain of dense layers ends at them.
_STEEPEST = {
    "gelu": 1.129,
    "silu": 1.0999,
    "mish": 1.0886,
    "hardswish": 1.5,
    "abs": 1.0,
    "sin": 1.0,
    "cos": 1.0,
}

for _name, _slope in _SLOPES_FROM_ZERO_TO.items():
    RULES[_name] = lambda call, slope=_slope: call.x.sloped(slope)  # type: ignore[misc]
for _name, _slope in _STEEPEST.items():
    RULES[_name] = lambda call, slope=_slope: call.x.times(slope)  # type: ignore[misc]


def _with_slopes(x: Flow, *slopes: float) -> Flow:
    steepest = max(map(abs, slopes))
    return x.sloped(steepest) if min(slopes) >= 0 else x.times(steepest)


@rule("clamp clamp_min clamp_max clip expand_as")
def _clamp(call: Call) -> Flow:
    return call.x if call.broadcast("self") == 1 else call.x.times(call.broadcast("self"))


@rule("leaky_relu")
def _leaky_relu(call: Call) -> Flow:
    return _with_slopes(call.x, 1, call["negative_slope"])


@rule("rrelu")
def _rrelu(call: Call) -> Flow:
    return _with_slopes(call.x, 1, call["lower"], call["upper"])


@rule("prelu")
def _prelu(call: Call) -> Flow:
    return call.x.times(call["weight"].abs().amax().clamp_min(1))


@rule("elu")
def _elu(call: Call) -> Flow:
    return _with_slopes(call.x, call["scale"], call["alpha"] * call["scale"] * call["input_scale"])


@rule("celu")
def _celu(call: Call) -> Flow:
    if call["alpha"] < 0:
        raise NoBound("with a negative alpha it grows exponentially")
    return call.x


@rule("softplus")
def _softplus(call: Call) -> Flow:
    if call["threshold"] < 20:  # from the default on, the jump is below float32's resolution
        raise NoBound("it jumps at a threshold this low")
    return call.x


@rule("threshold")
def _threshold(call: Call) -> Flow:
    if call["threshold"] != call["value"]:
        raise NoBound("it jumps at its threshold")
    return call.x


@rule("softmax")
def _softmax(call: Call) -> Flow:
    return call.x.times(0.5)


@rule("log_softmax")
def _log_softmax(call: Call) -> Flow:
    return call.x.times(math.sqrt(call.input_shape[call["dim"]]))


# Pooling and resampling


@rule(" ".join(f"max_pool{n}d max_pool{n}d_with_indices" for n in (1, 2, 3)))
def _max_pool(call: Call) -> Flow:
    """One input can be the maximum of every window that covers it."""
    axes = int(str(call.node.target).split("max_pool")[1][0])
    kernel = list(call["kernel_size"]) * (axes // len(call["kernel_size"]))
    window = Convolution.of(kernel, call["stride"] or kernel, call["dilation"])
    covering = map(min, window.taps, shape_of(call.node)[-axes:])
    return call.x.times(math.sqrt(math.prod(covering)))


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(call: Call) -> Flow:
    def covering(size: int, count: int) -> int:
        if size % count == 0:
            return 1
        return max(
            sum(i * size // count <= j < -(-(i + 1) * size // count) for i in range(count))
            for j in range(size)
        )

    return call.x.times(math.sqrt(math.prod(map(covering, call.input_shape, shape_of(call.node)))))


@rule(
    "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d sum mean cumsum "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d pad constant_pad_nd expand repeat tile repeat_interleave index index_select im2col unfold"
)
def _averaging(call: Call) -> Flow:
    x = call.x
    if any(isinstance(index, Flow) for index in call.args.get("indices", ())):
        raise NoBound("its indices depend on the input")
    if "torchreg_gain" not in call.node.meta:
        args, kwargs = fx.node.map_arg((call.node.args[1:], call.node.kwargs), lambda n: call.values[n].cpu())
        operation: Any = call.node.target
        gain = nonnegative_norm(lambda tensor: operation(tensor, *args, **kwargs), call.input_shape)
        call.node.meta["torchreg_gain"] = gain
    return x.times(call.node.meta["torchreg_gain"])
