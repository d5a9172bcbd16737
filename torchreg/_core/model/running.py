"""Running a user's model without leaving a trace in it."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_module
from ..tensors import has_float64, is_sharded
from .shared_copy import shared_weight_copy
from .wrappers import is_fully_sharded, unwrap


def runnable(model: object, purpose: str) -> nn.Module:
    """The bare module, checked for uses that run a forward pass of their own."""
    module = unwrap(check_module(purpose, model))
    if any(map(is_fully_sharded, module.modules())) or any(map(is_sharded, module.parameters())):
        raise ValueError(
            f"{purpose} runs the model, which would disturb its sharding. "
            "Use an unsharded copy, DDP, or SpectralNorm without input_shape."
        )
    refuse_lazy(module.parameters(), purpose)
    return module


def refuse_lazy(parameters: Iterable[Tensor], purpose: str) -> None:
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ValueError(f"{purpose} found a lazy layer with no weights yet. Run one forward pass first.")


def provable(module: nn.Module) -> nn.Module:
    """The module where float64 is: itself, or a stand-in on the CPU."""
    if all(has_float64(each.device) for each in (*module.parameters(), *module.buffers())):
        return module
    stand_in, copies = shared_weight_copy(module, training=True), {}
    for part in stand_in.modules():
        holders: tuple[dict[str, Any], ...] = part._parameters, part._buffers, vars(part)
        for holder in holders:
            for name, tensor in [pair for pair in holder.items() if isinstance(pair[1], Tensor)]:
                if tensor not in copies:
                    moved = tensor.detach().cpu()
                    is_parameter = isinstance(tensor, nn.Parameter)
                    copies[tensor] = nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
                holder[name] = copies[tensor]
    return stand_in


def forked_generators(device: torch.device) -> AbstractContextManager[object]:
    """PyTorch's global generators get their states back afterwards."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Loaders, augmentations and dropout draw from the global generators, which training must keep."""
    numpy = sys.modules.get("numpy")
    with forked_generators(device), ExitStack() as undo:
        torch.default_generator.manual_seed(seed)
        if device.type not in ("cpu", "meta"):
            _seed_device(seed, device)
        undo.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy is not None:
            undo.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed % 2**32)
        yield


def _seed_device(seed: int, device: torch.device) -> None:
    """Only this one, since the others' states are not put back."""
    backend = torch.get_device_module(device)
    if generators := getattr(backend, "default_generators", None):
        generators[device.index or 0].manual_seed(seed)
    else:
        (getattr(backend, "manual_seed", None) or backend.manual_seed_all)(seed)


def example_input(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    like = next((p for p in (*model.parameters(), *model.buffers()) if p.is_floating_point()), torch.empty(0))
    return torch.zeros(1, *shape, dtype=like.dtype, device=like.device)


def run_example(model: nn.Module, shape: tuple[int, ...]) -> None:
    example = example_input(model, shape)
    try:
        with torch.no_grad(), forked_generators(example.device):
            model(example)
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(
            f"The model does not run on a float input of input_shape={shape}, which is one example's shape "
            f"without the batch axis: {error}"
        ) from error
