"""Pooling and resampling."""

import math
from typing import Any

import torch
from torch import fx

from ..._linalg.bounds import nonnegative_norm
from ..._linalg.convolution import Convolution
from ..flow import Flow
from .call import Call, NoBound, rule, shape_of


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
    "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d sum mean "
    "cumsum upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d pad constant_pad_nd expand repeat tile repeat_interleave index index_select "
    "im2col unfold"
)
def _averaging(call: Call) -> Flow:
    x = call.x
    if any(isinstance(index, Flow) for index in call.args.get("indices", ())):
        raise NoBound("its indices depend on the input")
    if "torchreg_gain" not in call.node.meta:
        with torch.inference_mode(False):  # autograd has to keep the indices
            args, kwargs = fx.node.map_arg(
                (call.node.args[1:], call.node.kwargs), lambda n: call.values[n].to("cpu", copy=True)
            )
        operation: Any = call.node.target
        gain = nonnegative_norm(lambda tensor: operation(tensor, *args, **kwargs), call.input_shape)
        call.node.meta["torchreg_gain"] = gain
    return x.times(call.node.meta["torchreg_gain"])
