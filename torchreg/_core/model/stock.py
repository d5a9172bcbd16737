"""Whether a layer uses its weight as the stock layer does."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..linalg.convolution import Convolution
from ..tensors import fixed_noise, full_precision, is_sharded, under_transform
from .layouts import CONVOLUTIONS
from .shared_copy import shared_weight_copy
from .sites import Site

_checked: WeakSet[nn.Module] = WeakSet()


def has_own_forward(layer: nn.Module | None) -> bool:
    stock = next((cls for cls in (nn.Linear, *CONVOLUTIONS) if isinstance(layer, cls)), None)
    names = ("forward", "_conv_forward")
    return bool(stock) and any(getattr(type(layer), n, None) is not getattr(stock, n, None) for n in names)


def refuse_stack(site: Site, penalty: str) -> None:
    """Flattened, a stack of matrices would give another quantity."""
    layer, tensor = site.layer, site.tensor
    is_kernel = layer is None or hasattr(layer, "kernel_size")
    if tensor.ndim == 3 and len(tensor) > 1 and not (is_kernel or site.stacked):
        raise ValueError(
            f"{penalty} needs a matrix or a kernel, and {site.name!r} has the shape {tuple(tensor.shape)}. "
            f"If it is a stack of matrices, such as experts, pass stacked={site.name!r}. If not, exclude it."
        )


def refuse_own_forward(site: Site) -> None:
    """For the norm of a layer as an operator. A sharded layer cannot be tried."""
    layer = site.layer
    if layer is None or type(layer) in (nn.Linear, *CONVOLUTIONS) or torch.compiler.is_compiling():
        return
    if layer not in _checked and not (under_transform() or any(map(is_sharded, layer.parameters()))):
        if has_own_forward(layer) and not _acts_as_stock(shared_weight_copy(layer)):
            raise ValueError(
                f"{type(layer).__name__} has its own forward, which does not apply its weight as the stock "
                'layer does. Exclude it, or pass conv="reshape" for the norm of the weight as it is stored.'
            )
        _checked.add(layer)


def _acts_as_stock(layer: Any) -> bool:
    if isinstance(layer, nn.Linear):
        return _agrees(layer, (2, layer.in_features), lambda x: x @ layer.weight.mT)
    unbounded = Convolution.of_layer(layer)
    return geometry_of(layer, (1, layer.in_channels, *(2 * span + 1 for span in unbounded.spans))) is not None


def geometry_of(layer: Any, input_shape: tuple[int, ...]) -> Convolution | None:
    """The convolution that a layer with its own forward applies at this size, if any. Give it a copy."""
    try:
        with torch.no_grad():
            output_shape = layer.forward(layer.weight.new_zeros(input_shape)).shape
    except Exception:  # it is the user's code, on an input that it never asked for
        return None
    for candidate in _paddings(Convolution.of_layer(layer).between(input_shape, output_shape)):
        if _agrees(layer, input_shape, lambda x, apply=candidate: apply(x, layer.weight)):
            return candidate
    return None


def _paddings(stock: Convolution) -> Iterator[Convolution]:
    """The layer's own padding, then TensorFlow's "same", then a causal one."""
    yield stock
    assert stock.size is not None and stock.output_size is not None
    axes = zip(stock.size, stock.output_size, stock.stride, stock.spans, strict=True)
    totals = [max((out - 1) * stride + span - size, 0) for size, out, stride, span in axes]
    yield replace(stock, padding=tuple((total // 2, total - total // 2) for total in totals))
    yield replace(stock, padding=tuple((total, 0) for total in totals))


def _agrees(layer: Any, shape: tuple[int, ...], linear: Callable[..., Tensor]) -> bool:
    x: Tensor = fixed_noise(shape).to(layer.weight)
    try:
        with torch.no_grad(), full_precision(x.device):
            found, expected = layer.forward(x.clone()) - layer.forward(0 * x), linear(x)
    except Exception:  # as above
        return False
    tolerance = max(math.sqrt(torch.finfo(x.dtype).eps), 2e-3)  # TF32 is coarser than float32
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())
