"""How much work one kernel call gets."""

import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# On a CPU, a piece and its temporaries stay in cache, so several operations cost one pass over memory.
CPU_PIECE = 1 << 20
_ACCELERATOR_PIECE = 1 << 22
OWN_LAUNCH = 1 << 18  # from this size on, a pass over memory costs an accelerator more than a launch
_scratch = threading.local()


def spans(tensors: Sequence[Tensor], accelerator_piece: int = _ACCELERATOR_PIECE) -> Iterator[slice]:
    """Runs of whole tensors, none much larger than the largest, so temporaries never add up to a model."""
    sizes = [tensor.numel() for tensor in tensors]
    budget = CPU_PIECE if tensors[0].is_cpu else max(accelerator_piece, *sizes)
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
    if size <= CPU_PIECE or not first.is_cpu:
        return iter([tensors])
    if all(tensor.is_contiguous() for tensor in tensors):
        return zip(*(tensor.view(-1).split_with_sizes(_lengths(size)) for tensor in tensors), strict=True)
    rows = max(1, CPU_PIECE * len(first) // size)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _lengths(size: int) -> list[int]:
    count, rest = divmod(size, CPU_PIECE)
    return [CPU_PIECE] * count + [rest] * (rest > 0)


def worklist(*lists: Sequence[Tensor]) -> list[tuple[Sequence[Tensor], Tensor | None]]:
    """The pieces of matching CPU tensors, each with scratch memory if that fits.

    Each kernel drives Python out of the cache, so the views take half as long when they are made first.
    """
    return [
        (piece, _scratch_for(piece[0])) for tensors in zip(*lists, strict=True) for piece in pieces(*tensors)
    ]


def scratch_like(piece: Tensor) -> Tensor:
    """Memory for one CPU temporary at a time. It is kept: paging in fresh memory costs more than the work."""
    return torch.empty_like(piece) if (kept := _scratch_for(piece)) is None else kept


def _scratch_for(piece: Tensor) -> Tensor | None:
    fits = piece.is_cpu and piece.dtype == torch.float32 and piece.is_contiguous()
    if not (fits and 1 << 15 < piece.numel() <= CPU_PIECE):
        return None
    if not hasattr(_scratch, "buffer"):
        with torch.inference_mode(False):
            _scratch.buffer = torch.empty(CPU_PIECE, dtype=torch.float32, device="cpu")
    return _scratch.buffer.as_strided(piece.shape, piece.stride())
