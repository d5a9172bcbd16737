"""Pooling and resampling."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor, fx

from ..._core.linalg.bounds import collatz_norm, nonnegative_norm
from ..._core.linalg.convolution import Convolution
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
        changes = [0] * (size + 1)
        for window in range(count):
            changes[window * size // count] += 1
            changes[-(-(window + 1) * size // count)] -= 1
        return max(accumulate(changes))

    return call.x.times(math.sqrt(math.prod(map(covering, call.input_shape, shape_of(call.node)))))


@rule(
    "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d sum mean "
    "cumsum pad constant_pad_nd expand repeat tile repeat_interleave index index_select im2col unfold"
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
        if gain is None:
            raise NoBound("its backward pass is not the transpose of its forward pass")
        call.node.meta["torchreg_gain"] = gain
    return x.times(call.node.meta["torchreg_gain"])


@rule(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d"
)
def _resampling(call: Call) -> Flow:
    """Its backward pass may round indices in another way, so its matrix is read from forward passes."""
    if "torchreg_gain" not in call.node.meta:
        operation: Any = call.node.target
        like, size = call.node.meta["val"], call.input_shape[2:]
        # The choice of kernel, and so of rounding, depends on the memory format and the channels.
        others = {2: [torch.channels_last], 3: [torch.channels_last_3d]}.get(len(size), [])

        def resample(memory_format: torch.memory_format, image: Tensor) -> Tensor:
            batch = image.to(like.device, call.wide_dtype).expand(1, min(call.input_shape[1], 4), *size)
            batch = batch.contiguous(memory_format=memory_format)
            return operation(batch, *call.node.args[1:], **call.node.kwargs)[0, 0].flatten().cpu().double()

        norms = [_norm_by_combs(partial(resample, each), size) for each in (torch.contiguous_format, *others)]
        call.node.meta["torchreg_gain"] = max(norms)
    return call.x.times(call.node.meta["torchreg_gain"])


def _norm_by_combs(resample: Callable[[Tensor], Tensor], size: torch.Size) -> float:
    """An output reads at most two neighbours per axis, so it sees one tooth of a comb."""
    grid = torch.stack(torch.meshgrid([torch.arange(n) for n in size], indexing="ij"))
    found = []
    for phase in product(range(2), repeat=len(size)):
        comb = torch.stack([axis % 2 == start for axis, start in zip(grid, phase, strict=True)]).all(0)
        weights = resample(comb)
        (seen,) = weights.nonzero(as_tuple=True)
        column = torch.zeros_like(seen)
        for axis, length in zip(grid, size, strict=True):
            column = column * length + (resample(comb * axis)[seen] / weights[seen]).round().long()
        found.append((seen, column, weights[seen]))
    row, column, entry = map(torch.cat, zip(*found, strict=True))

    def gram(x: Tensor) -> Tensor:
        image = x.new_zeros(len(weights)).index_add_(0, row, entry * x[column])
        return torch.zeros_like(x).index_add_(0, column, entry * image[row])

    return collatz_norm(gram, [size.numel()])
