"""The sizes at which a model calls its convolutions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..linalg.convolution import Convolution
from .layouts import CONVOLUTIONS
from .running import run_example
from .shared_copy import shared_weight_copy
from .stock import geometry_of, has_own_forward

_Shapes = tuple[torch.Size, torch.Size]


def convolutions_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, CONVOLUTIONS)]


def trace_calls(model: nn.Module, input_shape: tuple[int, ...]) -> list[list[Convolution]]:
    """The distinct calls of each of `convolutions_of(model)`."""

    def record(calls: set[_Shapes], layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        calls.add(((*args, *kwargs.values())[0].shape, output.shape))

    stand_in = shared_weight_copy(model)
    found: list[set[_Shapes]] = []
    for layer in convolutions_of(stand_in):
        found.append(set())
        layer.register_forward_hook(partial(record, found[-1]), with_kwargs=True, prepend=True)
    run_example(stand_in, input_shape)
    layers = zip(convolutions_of(stand_in), found, strict=True)
    return [[_geometry(layer, shapes) for shapes in sorted(calls)] for layer, calls in layers]


def _geometry(layer: nn.Module, shapes: _Shapes) -> Convolution:
    if has_own_forward(layer) and (own := geometry_of(layer, tuple(shapes[0]))) is not None:
        return own
    return Convolution.of_layer(layer).between(*shapes)
