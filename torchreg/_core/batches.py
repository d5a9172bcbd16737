"""Looking into a user's batch, whatever object holds its tensors."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .libraries import is_instance
from .model.preserve import preserve_tensors

_LARGE = 1 << 20  # entries; such a tensor is copied only if the loss writes to it


def _leaves(batch: object) -> list[Any]:
    if isinstance(batch, Mapping):
        return tree_leaves(dict(batch))
    is_an_object = hasattr(batch, "__dict__") and not isinstance(batch, Tensor | Sequence)
    return tree_leaves(vars(batch) if is_an_object else batch)


def first_tensor(batch: object) -> Tensor | None:
    return next((part for part in _leaves(batch) if isinstance(part, Tensor) and part.ndim), None)


def examples_in(batch: object) -> int | None:
    """The length of its first tensor, or else of its first NumPy array."""
    if (tensor := first_tensor(batch)) is not None:
        return tensor.size(0)
    arrays = (part for part in _leaves(batch) if is_instance(part, "numpy.ndarray") and part.ndim)
    return next(map(len, arrays), None)


def has_rows(batch: object) -> bool:
    """Whether it is made of plain tensors of one length."""
    examples = examples_in(batch)
    return examples is not None and all(
        isinstance(part, Tensor) and part.layout == torch.strided and part.shape[:1] == (examples,)
        for part in _leaves(batch)
    )


class _Copying(TorchFunctionMode):
    """Within it, `copy.deepcopy` maps each tensor by a function, in whatever object it lies."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return (
            self._function(args[0].detach()) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
        )


def mapped(batch: object, function: Callable[[Tensor], Tensor]) -> object:
    with torch.inference_mode(False), _Copying(function):
        return copy.deepcopy(batch)


def copied(batch: object) -> object:
    return mapped(batch, Tensor.clone)


def rows_of(batch: object, rows: Sequence[int]) -> object:
    return mapped(batch, lambda tensor: tensor[list(rows)])


def tensors_in(batch: object) -> list[Tensor]:
    """In the order in which `mapped` meets them."""
    found: list[Tensor] = []
    mapped(batch, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


@contextmanager
def lent(batch: object) -> Iterator[object]:
    """A loss that needs no gradient may change it as it likes."""
    shared: list[Tensor] = []

    def lend(tensor: Tensor) -> Tensor:
        if tensor.numel() < _LARGE:
            return tensor.clone()
        shared.append(tensor)
        return tensor

    own = mapped(batch, lend)
    with preserve_tensors(shared):
        yield own
