"""Looking into a user's batch, whatever object holds its tensors."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .libraries import is_instance
from .model.preserve import preserve_tensors

_LARGE = 1 << 20  # entries; such a tensor is copied only if the loss writes to it


def _members(holder: object) -> list[Any]:
    if isinstance(holder, Mapping):
        return list(holder.values())
    if isinstance(holder, list | tuple):
        return list(holder)
    return [] if isinstance(holder, Tensor) else list(getattr(holder, "__dict__", {}).values())


def _leaves(batch: object) -> list[Any]:
    return tree_leaves(_members(batch) or batch)


def first_tensor(batch: object) -> Tensor | None:
    return next((part for part in _leaves(batch) if isinstance(part, Tensor) and part.ndim), None)


def examples_in(batch: object) -> int | None:
    """The length that most of its parts have, and of several such, the first."""
    parts = [batch] if _length(batch) is not None else _members(batch)
    votes = Counter(length for part in parts for length in dict.fromkeys(_lengths(part)))
    if len(votes) > 1 and max(votes.values()) == 1:  # as where a sequence has its steps first, and one label
        votes.update({leaf.shape[1] for leaf in _leaves(batch) if _axes(leaf) > 1} & votes.keys())
    return max(votes, key=votes.__getitem__, default=None)


def _axes(part: Any) -> int:
    is_array = (isinstance(part, Tensor) and not part.is_nested) or is_instance(part, "numpy.ndarray")
    return part.ndim if is_array else 0


def _length(part: Any) -> int | None:
    if isinstance(part, PackedSequence):
        return int(part.batch_sizes[0])
    if is_instance(part, "torch_geometric.data.Batch"):
        return part.num_graphs
    if isinstance(part, Tensor) and part.ndim:
        return part.size(0)
    return len(part) if _axes(part) else None


def _lengths(part: object) -> list[int]:
    """A list of like items may have one for each example, or be inputs that each have all of them."""
    if (own := _length(part)) is not None:
        return [own]
    if not (isinstance(part, Mapping | list | tuple) and part):
        return []
    members = _members(part)
    first, *others = [each for each in map(_lengths, members) if each] or [[]]
    shared = [length for length in first if all(length in other for other in others)]
    forms = {(type(member), _axes(member), getattr(member, "dtype", None)) for member in members}
    return [*shared, len(part)] if len(forms) == 1 and not isinstance(part, Mapping) else shared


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
