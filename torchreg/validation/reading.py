"""Reading a user's loader as their own loop would, and leaving it as it was."""

import copy
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .._core.batches import mapped
from .._core.model.preserve import restore_later, rewind_later

_DEPTH, _MOST_PARTS = 6, 64  # a longer container is data


def check_batches(name: str, data: object) -> None:
    if isinstance(data, Iterator):
        raise ValueError(
            f"{name} is a {type(data).__name__}, which can be read only once. Pass a DataLoader or a list of "
            "batches."
        )
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"{name} is a {type(data).__name__}. Pass a DataLoader or a list of batches.")
    if isinstance(data, Mapping) or _is_one_batch(data):
        raise TypeError(f"{name} is a single batch. Pass a list of batches, as in [(inputs, targets)].")


def _is_one_batch(data: object) -> bool:
    """Inputs and targets have one length, and differ as two batches would not. A list's may vary in width."""
    if not isinstance(data, tuple | list) or not all(isinstance(part, Tensor) and part.ndim for part in data):
        return False
    forms = {(part.dtype, part.shape[1:] if isinstance(data, tuple) else part.ndim) for part in data}
    return len(forms) > 1 and len(set(map(len, data))) == 1


@contextmanager
def reading(data: Any, limit: int | None = None) -> Iterator[Iterator[object]]:
    """The batches of one pass. The caller guards the global generators."""
    with left_as_it_was(data):
        yield islice(batches_of(data), limit)


def batches_of(data: Any) -> Iterator[object]:
    # The loaders of Accelerate and Fabric tell their trainer of each pass, and move each batch.
    for inner, place in (("base_dataloader", "device"), ("_dataloader", "_device")):
        if (loader := getattr(data, "__dict__", {}).get(inner)) is not None:
            device = getattr(data, place, None)
            return (mapped(batch, lambda tensor: tensor.to(device)) for batch in batches_of(loader))  # noqa: B023
    is_read_here = isinstance(data, DataLoader) and not data.num_workers
    stream = data.dataset if is_read_here and isinstance(data.dataset, IterableDataset) else data
    if not isinstance(stream, DataLoader) and (first := iter(stream)) is not stream and first is iter(stream):
        raise ValueError(
            f"This {type(stream).__name__} can be read only once, so reading it would use it up. Pass a "
            "list of its batches."
        )
    return iter(data)


def is_shuffled(data: object) -> bool:
    return any(isinstance(part, RandomSampler) for part in _parts(data, {}))


@contextmanager
def left_as_it_was(data: object) -> Iterator[None]:
    """Training may be in the middle of a pass over it, or share a generator with its transforms."""
    with ExitStack() as undo:
        parts = list(_parts(data, {}))
        for part in parts:
            rewind_later(part, undo)
            if isinstance(part, Iterable) and _attributes(part):  # a loader, a sampler or a stream
                restore_later(vars(part), undo)
                vars(part).update({name: _own_position(value) for name, value in vars(part).items()})
        for loader in (part for part in parts if isinstance(part, DataLoader)):
            vars(loader).update(_iterator=None, persistent_workers=False)
            for name, value in list(vars(loader).items()):
                if isinstance(value, _BaseDataLoaderIter):  # timm's loader has one for all epochs
                    vars(loader)[name] = DataLoader.__iter__(loader)
        yield


def _own_position(value: object) -> object:
    """A copy of what a pass may shuffle or use up in place."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, Tensor):
        return value.clone() if value.ndim == 1 else value
    is_order = numpy is not None and isinstance(value, numpy.ndarray) and value.ndim == 1
    if type(value) in (list, dict) and len(value) <= _MOST_PARTS:  # type: ignore[arg-type]
        own: Any = copy.copy(value)
        for key in list(own) if isinstance(own, dict) else range(len(own)):
            own[key] = copy.copy(own[key]) if isinstance(own[key], list) else own[key]  # a bucket
        return own
    return copy.copy(value) if is_order or isinstance(value, list | deque) else value


def _attributes(owner: object) -> dict[str, object]:
    is_opaque = isinstance(owner, type | ModuleType | Tensor | _BaseDataLoaderIter)
    return {} if is_opaque else getattr(owner, "__dict__", {})


def _parts(owner: object, seen: dict[int, object], depth: int = _DEPTH) -> Iterator[object]:
    """It and all that it holds, each once."""
    if id(owner) in seen or isinstance(owner, torch.nn.Module):
        return
    yield seen.setdefault(id(owner), owner)
    parts = owner if isinstance(owner, list | tuple) else _attributes(owner).values()
    if depth and len(parts) <= _MOST_PARTS:
        for part in parts:
            yield from _parts(part, seen, depth - 1)
