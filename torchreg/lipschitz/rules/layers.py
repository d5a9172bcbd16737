"""Layers with weights."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core.linalg.convolution import Convolution
from ..._core.tensors import upcast
from ..flow import Flow
from .call import PRODUCT, Call, NoBound, rule, shape_of


@rule("linear")
def _linear(call: Call) -> Flow:
    if call.flows("weight"):
        raise NoBound(PRODUCT)
    x = call.x.through(call.node.name, upcast(torch.atleast_2d(call["weight"])))
    return x if call["weight"].ndim == 2 else x.times(1)


@rule("matmul mm bmm mv addmm")
def _matrix_product(call: Call) -> Flow:
    left, right = [name for name, value in call.args.items() if isinstance(value, Flow | Tensor)][-2:]
    if len(call.flows(left, right)) == 2:
        raise NoBound(PRODUCT)
    constant = call[right if call.flows(left) else left]
    if constant.ndim > 2 or len(call.flows(*call.args)) > 1 or not call.flows(left, right):
        raise NoBound("only a product with one constant matrix has a rule")
    if call.flows(left):
        x = call[left].through(call.node.name, upcast(constant.reshape(len(constant), -1).T))
    else:
        x = call[right].times(1).through(call.node.name, upcast(torch.atleast_2d(constant)))
    # Unless the last axis holds the matrix's outputs, later layers cannot join its chain.
    chains = call.flows(left) and constant.ndim == 2
    return (x if chains else x.times(1)).sloped(abs(call.args.get("alpha", 1)))


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(call: Call) -> Flow:
    x, source, weight = call.x, call.nodes["input"], upcast(call["weight"])
    layer = Convolution.of(
        weight.shape[2:],
        call["stride"],
        call["dilation"],
        call["padding"],
        groups=call["groups"],
        transposed="output_padding" in call.args,
    )
    # Layers with a padding_mode pad first. Taken together, the two operations have a far tighter bound.
    is_padded = source.target is torch.ops.aten.pad.default
    if is_padded and not layer.transposed and not any(map(any, layer.padding)):
        arguments: tuple[Any, ...] = (*source.args, "constant")
        inner, sides, mode = arguments[:3]
        if mode != "constant" and len(sides) == 2 * len(layer.kernel) and min(sides) >= 0:
            padding = tuple(zip(sides[-2::-2], sides[::-2], strict=True))
            layer = replace(layer, padding=padding, padding_mode=mode)
            x, source = call.values[inner], inner
    return x.through(call.node.name, weight, layer.between(shape_of(source), shape_of(call.node)))


@rule("batch_norm instance_norm")
def _batch_norm(call: Call) -> Flow:
    if call.args.get("use_input_stats"):
        return _normalisation(call)
    if call.args.get("training"):
        raise NoBound("without running statistics it mixes the examples of a batch")
    scale = (upcast(call["running_var"]) + call["eps"]).rsqrt()
    scale = scale if call["weight"] is None else scale * call["weight"]
    return call.x.scaled(call.node.name, scale.reshape(-1, *[1] * (len(call.input_shape) - 2)))


@rule("layer_norm group_norm rms_norm")
def _normalisation(call: Call) -> Flow:
    """Reached where the input has no variance, so it is large but not loose."""
    eps = torch.finfo(call.wide_dtype).eps if call["eps"] is None else call["eps"]
    if eps <= 0:
        raise NoBound("eps is 0")
    x = call.x.times(eps**-0.5)
    return x if call["weight"] is None else x.times(call["weight"].abs().amax())
