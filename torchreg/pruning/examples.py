"""The inputs that a model is traced and checked on, and its outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core.checks import check_shape
from .._core.libraries import is_decoder_cache
from .._core.model.running import example_input, own_randomness, run_example
from .._core.model.shared_copy import shared_weight_copy
from .._core.tensors import exact_arithmetic, fixed_noise

_EXAMPLES = 2


def check_inputs(input_shape: Sequence[int] | None, example_inputs: object) -> tuple[int, ...] | None:
    if (input_shape is None) == (example_inputs is None):
        raise ValueError(
            "Pass either input_shape, such as (3, 32, 32), or example_inputs, which is a batch: a tensor, a "
            "tuple of arguments or a dict of keywords."
        )
    return None if input_shape is None else check_shape(input_shape)


class Example(NamedTuple):
    """The arguments of one call."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    @classmethod
    def of(cls, model: nn.Module, input_shape: tuple[int, ...] | None, inputs: object, seed: int = 0) -> Self:
        """Raises if the model does not run on it."""
        like = example_input(model, input_shape or ())
        if input_shape is not None:
            run_example(shared_weight_copy(model), input_shape)
            return cls((fixed_noise((_EXAMPLES, *input_shape), seed).to(like),), {})
        args = inputs if isinstance(inputs, tuple) else (inputs,)
        example = cls((), dict(inputs)) if isinstance(inputs, Mapping) else cls(args, {})
        example = example.mapped(lambda t: t.to(like) if t.is_floating_point() else t.to(like.device))
        try:
            example.outputs(shared_weight_copy(model))
        except Exception as error:  # it is the user's code
            raise ValueError(f"The model does not run on example_inputs: {error}") from error
        return example

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self) if isinstance(leaf, Tensor) and leaf.ndim]

    @property
    def size(self) -> int:
        return len(tensors[0]) if (tensors := self.tensors()) else 1

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        return tree_map_only(Tensor, function, self)

    def fresh(self) -> Self:
        """A model may write to its inputs."""
        return self.mapped(Tensor.clone)

    def outputs(self, model: nn.Module) -> list[Tensor]:
        args, kwargs = self.fresh()
        device = example_input(model, ()).device
        with torch.no_grad(), own_randomness(0, device), exact_arithmetic(device):
            return list(tensors_in(model(*args, **kwargs)))

    def variations(self) -> Iterator[Self]:
        """At another scale, and at other sizes, on which the model need not run."""
        yield self.mapped(lambda t: 3 * t if t.is_floating_point() else t)
        # An example of zeros hides most faults.
        generator = torch.Generator().manual_seed(0)
        yield (noisy := self.mapped(partial(_noise, generator)))
        for base in (self, noisy):
            for axis in (1, -1):
                yield base.mapped(partial(_doubled, axis))
        for first_axis, extra in product((1, 2), (1, 2)):
            yield noisy.mapped(partial(_grown, first_axis, extra))
        # Attention over one token, or over copies of it, hides the scale of its scores.
        longer = self.mapped(lambda t: _doubled(1, _doubled(1, _doubled(1, t))))
        yield longer.mapped(partial(_noise, generator))
        yield longer.mapped(lambda t: t if t.is_floating_point() else _two_values(t))


def _two_values(like: Tensor) -> Tensor:
    """A token id of 1 cannot be told from a mask, and these are valid as either."""
    return (torch.arange(like.numel()) % 3 < 2).view(like.shape).to(like)


def _noise(generator: torch.Generator, like: Tensor) -> Tensor:
    if like.is_floating_point():
        return like + torch.randn(like.shape, generator=generator, device="cpu").to(like)
    if like.dtype == torch.bool or not like.numel() or like.max() == 1:  # a mask
        return like
    return torch.randint(max(int(like.max()) + 1, 2), like.shape, generator=generator, device="cpu").to(like)


def _doubled(axis: int, tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor.flip(0)], axis) if tensor.ndim > 1 else tensor


def _grown(first_axis: int, extra: int, tensor: Tensor) -> Tensor:
    """A sequence by a few tokens, or an image by a few pixels each way."""
    for axis in range(first_axis, min(tensor.ndim, 2) if first_axis == 1 else tensor.ndim):
        tensor = torch.cat([tensor, tensor.narrow(axis, 0, min(extra, tensor.shape[axis]))], axis)
    return tensor


def tensors_in(output: object, depth: int = 6) -> Iterator[Tensor]:
    """Also inside objects such as a Distribution, but not a decoder's cache, which narrows with its heads."""
    if isinstance(output, Tensor | int | float):
        yield torch.as_tensor(output)
    elif depth and not (isinstance(output, nn.Module | type | str) or is_decoder_cache(output)):
        parts = output if isinstance(output, Mapping | Sequence) else getattr(output, "__dict__", {})
        for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from () if key == "past_key_values" else tensors_in(part, depth - 1)


def agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    return len(found) == len(expected) and all(map(_is_same, found, expected))


def _is_same(found: Tensor, expected: Tensor) -> bool:
    is_rounded = expected.numel() and (expected.is_floating_point() or expected.is_complex())
    if found.shape != expected.shape or not is_rounded:
        return found.equal(expected)
    share = max(2e-5, 8 * torch.finfo(expected.dtype).eps)
    # A mask's value, such as −inf or the lowest float, says nothing of the others' scale.
    sizes = expected.abs().nan_to_num(0.0)
    scale = sizes.where(sizes < min(1e8, torch.finfo(sizes.dtype).max / 2), 0).max().item()
    return torch.allclose(found, expected, share, share * scale, equal_nan=True)
