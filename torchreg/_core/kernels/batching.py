"""How much work one kernel call gets."""

import math
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .device import on_host

# On a CPU, a piece and its temporaries stay in cache, so several operations cost one pass over memory.
CPU_PIECE = 1 << 20
_ACCELERATOR_PIECE = 1 << 22
OWN_LAUNCH = 1 << 18  # from this size on, a pass over memory costs an accelerator more than a launch
_CHEAP_TO_ALLOCATE = 1 << 15
_scratch = threading.local()

Task = tuple[Sequence[Tensor], Tensor | None]


def spans(tensors: Sequence[Tensor], accelerator_piece: int = _ACCELERATOR_PIECE) -> Iterator[slice]:
    """Runs of whole tensors, none much larger than the largest, so temporaries never add up to a model."""
    sizes = [tensor.numel() for tensor in tensors]
    budget = CPU_PIECE if on_host(tensors[0]) else max(accelerator_piece, *sizes)
    start = filled = 0
    for index, size in enumerate(sizes):
        if filled and filled + size > budget:
            yield slice(start, index)
            start, filled = index, 0
        filled += size
    yield slice(start, len(sizes))


def pieces(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching views of tensors of one shape, cache-sized on a CPU."""
    first = tensors[0]
    size = first.numel()
    if size <= CPU_PIECE or not on_host(first):
        return iter([tensors])
    if all(tensor.is_contiguous() for tensor in tensors):
        lengths = _lengths(size, CPU_PIECE)
        return zip(*(tensor.view(-1).split_with_sizes(lengths) for tensor in tensors), strict=True)
    rows = max(1, CPU_PIECE * len(first) // size)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _lengths(size: int, longest: int) -> list[int]:
    count, rest = divmod(size, longest)
    return [longest] * count + [rest] * (rest > 0)


def worklist(*lists: Sequence[Tensor]) -> list[Task]:
    """The pieces of matching tensors, each with memory for one temporary if the kept buffer serves.

    Each kernel drives Python out of the cache, so the views take half as long when they are made first.
    """
    return [task for tensors in zip(*lists, strict=True) for task in _tasks(tensors)]


def _tasks(tensors: Sequence[Tensor]) -> list[Task]:
    first = tensors[0]
    size = first.numel()
    fits = size > _CHEAP_TO_ALLOCATE and on_host(first) and first.dtype == torch.float32
    if not (fits and all(map(Tensor.is_contiguous, tensors))):
        return [(piece, None) for piece in pieces(*tensors)]
    # A row per thread keeps each part of the buffer in one core's cache, whatever the size of the piece.
    rows = math.gcd(size, torch.get_num_threads())
    width = CPU_PIECE // rows
    tables = [tensor.view(rows, -1) for tensor in tensors]
    if size // rows <= width:
        return [(tables, _buffer().as_strided((rows, size // rows), (width, 1)))]
    lengths = _lengths(size // rows, width)
    parts = zip(*(table.split_with_sizes(lengths, 1) for table in tables), strict=True)
    return [(piece, _buffer().as_strided(piece[0].shape, (width, 1))) for piece in parts]


def _buffer() -> Tensor:
    """It is kept, because paging in fresh memory costs more than the work."""
    if not hasattr(_scratch, "buffer"):
        with torch.inference_mode(False):
            _scratch.buffer = torch.empty(CPU_PIECE, dtype=torch.float32, device="cpu")
    return _scratch.buffer
