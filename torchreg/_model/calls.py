"""The sizes at which a model calls its convolutions."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .layouts import CONVOLUTIONS
from .running import run_example
from .twin import twin


class Call(NamedTuple):
    input_shape: torch.Size
    output_shape: torch.Size


def convolutions_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, CONVOLUTIONS)]


def trace_calls(model: nn.Module, input_shape: tuple[int, ...]) -> list[list[Call]]:
    """The distinct calls of each of `convolutions_of(model)`."""

    def record(calls: set[Call], layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        calls.add(Call((*args, *kwargs.values())[0].shape, output.shape))

    stand_in = twin(model)
    found: list[set[Call]] = []
    for layer in convolutions_of(stand_in):
        found.append(set())
        layer.register_forward_hook(partial(record, found[-1]), with_kwargs=True, prepend=True)
    run_example(stand_in, input_shape)
    return [sorted(calls) for calls in found]
