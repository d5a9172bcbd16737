"""Reading a bounded set of batches once, and handing out copies. The user's loaders stay as they were."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from .model.preserve import rewind_later
from .model.running import own_randomness

_FEWEST, _MOST_BATCHES, _MOST_BYTES = 8, 256, 256 << 20
_CPU = torch.device("cpu")


def check_batches(name: str, data: object) -> None:
    if isinstance(data, Iterator):
        raise ValueError(
            f"{name} is a {type(data).__name__}, which can be read only once. Pass a DataLoader or a list of "
            "batches."
        )
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"{name} is a {type(data).__name__}. Pass a DataLoader or a list of batches.")


def _leaves(batch: object) -> list[object]:
    return tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)


def first_tensor(batch: object) -> Tensor | None:
    return next((part for part in _leaves(batch) if isinstance(part, Tensor) and part.ndim), None)


def examples_in(batch: object) -> int | None:
    return None if (tensor := first_tensor(batch)) is None else tensor.size(0)


class _Copying(TorchFunctionMode):
    """Within it, `copy.deepcopy` maps each tensor by a function, in whatever object it lies."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return (
            self._function(args[0].detach()) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
        )


def _copied(batch: object, function: Callable[[Tensor], Tensor]) -> object:
    with torch.inference_mode(False), _Copying(function):
        return copy.deepcopy(batch)


class Batch(NamedTuple):
    """It lies on the CPU."""

    content: object
    number: int  # in the order in which it was read, from 1
    examples: int  # 1 where that is not known
    is_counted: bool
    can_be_cut: bool
    devices: list[torch.device]  # where each tensor belongs
    size: int  # in bytes
    rows: slice | None = None

    @classmethod
    def of(cls, batch: object, number: int, device: torch.device | None) -> "Batch":
        seen: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            seen.append(tensor)
            return tensor.to(_CPU, copy=True)

        content, examples = _copied(batch, keep), examples_in(batch)
        is_even = all(
            isinstance(part, Tensor) and part.shape[:1] == (examples,) and part.layout == torch.strided
            for part in _leaves(batch)
        )
        size = sum(tensor.nbytes for tensor in seen if tensor.layout == torch.strided)
        return cls(
            content,
            number,
            examples or 1,
            examples is not None,
            is_even,
            [device or t.device for t in seen],
            size,
        )

    def cut(self, most: int | None) -> list["Batch"]:
        """Parts of about one size. Each takes every so many rows, in case they are sorted."""
        if not (self.can_be_cut and most and self.examples > most):
            return [self]
        count = -(-self.examples // most)
        return [
            self._replace(rows=slice(first, None, count), examples=len(range(first, self.examples, count)))
            for first in range(count)
        ]

    def copy(self) -> object:
        """A loss may change it as it likes."""
        devices, rows = iter(self.devices), self.rows
        return _copied(
            self.content, lambda t: (t[rows].contiguous() if rows else t).to(next(devices), copy=True)
        )


def take(name: str, data: Any, examples: int) -> list[Batch]:
    """About so many examples from all over the data, and the same ones each time."""
    check_batches(name, data)
    batches: list[Batch] = []
    total = size = 0
    # The loaders of Accelerate and Fabric count their rounds, and move each batch to the device.
    inner = getattr(data, "base_dataloader", None)
    device = getattr(data, "device", None) if inner is not None else getattr(data, "_device", None)
    with own_randomness(0, _CPU), ExitStack() as undo:
        _rewind_generators(data, undo)
        for number, content in _numbered(data):
            batches.append(
                batch := Batch.of(content, number, device if isinstance(device, torch.device) else None)
            )
            total, size = total + batch.examples, size + batch.size
            if (
                (total >= examples and len(batches) >= _FEWEST)
                or len(batches) == _MOST_BATCHES
                or size > _MOST_BYTES
            ):
                break
    if not batches:
        raise ValueError(f"The {name} data is empty. Pass a DataLoader or a list with at least one batch.")
    return batches


def _rewind_generators(owner: object, undo: ExitStack, depth: int = 5) -> None:
    """A data set or its transforms may share a generator with training."""
    rewind_later(owner, undo)
    parts = owner if isinstance(owner, list | tuple) else getattr(owner, "__dict__", {}).values()
    if depth and len(parts) <= 64 and not isinstance(owner, type | ModuleType):
        for part in parts:
            _rewind_generators(part, undo, depth - 1)


def _numbered(data: Any) -> Iterator[tuple[int, object]]:
    if isinstance(data, Sequence):
        return ((index + 1, data[index]) for index in _spread(len(data)))
    return enumerate(own_reader(data), 1)


def _spread(count: int) -> list[int]:
    """An order whose every beginning covers the range evenly, since validation data is often sorted."""
    order = list(range(count))
    return order if count <= _FEWEST else sorted(order, key=lambda index: f"{index:032b}"[::-1])


def own_reader(loader: Any) -> Any:
    """A loader over the same examples that has its own generator, sampler and workers."""
    for wrapped in ("base_dataloader", "_dataloader"):
        loader = vars(loader).get(wrapped, loader) if hasattr(loader, "__dict__") else loader
    if not isinstance(loader, DataLoader):
        return _own_stream(loader)
    reader, generator = copy.copy(loader), torch.Generator().manual_seed(0)
    vars(reader).update(generator=generator, persistent_workers=False, _iterator=None)
    if isinstance(loader.dataset, IterableDataset):
        vars(reader)["dataset"] = _own_stream(loader.dataset)
    else:
        order = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(reader)[order] = _indices(loader, getattr(loader, order), generator)
    return reader


def _own_stream(stream: Any) -> Any:
    """A copy keeps its own position. One iterator that all readers share cannot be copied."""
    own = copy.copy(stream)
    if isinstance(own, Iterable) and (first := iter(own)) is not own and first is iter(own):
        raise ValueError(
            f"This {type(stream).__name__} can be read only once, so reading it would use it up. Pass a "
            "list of its batches."
        )
    return own


def _indices(loader: DataLoader[Any], sampler: Any, generator: torch.Generator) -> list[Any]:
    if type(sampler) is BatchSampler and isinstance(sampler.sampler, SequentialSampler | RandomSampler):
        count = len(sampler.sampler.data_source)
        is_all_checked = len(sampler) <= 2 * _FEWEST
        rows = torch.arange(count) if is_all_checked else torch.randperm(count, generator=generator)
        batches = [
            part.tolist() for part in rows.split(sampler.batch_size)[: min(len(sampler), _MOST_BATCHES)]
        ]
    else:
        shared: dict[int, object] = {id(loader.dataset): loader.dataset}
        for owner in (sampler, getattr(sampler, "sampler", None)):
            if isinstance(own := getattr(owner, "generator", None), torch.Generator):
                shared[id(own)] = generator
        order = copy.deepcopy(sampler, shared)
        for owner in (order, getattr(order, "sampler", None)):
            getattr(owner, "set_epoch", lambda epoch: None)(0)
        batches = list(islice(order, _MOST_BATCHES**2))  # it may be endless
    return [batches[index] for index in _spread(len(batches))]
