"""How much work one kernel call gets."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from .device import on_host

# On a CPU, a piece and its temporaries stay in cache, so several operations cost one pass over memory.
CPU_PIECE = 1 << 20
_ACCELERATOR_PIECE = 1 << 22


def spans(tensors: Sequence[Tensor], accelerator_piece: int = _ACCELERATOR_PIECE) -> Iterator[slice]:
    """Runs of whole tensors, none much larger than the largest, so temporaries never add up to a model."""
    sizes = list(map(Tensor.numel, tensors))
    budget = CPU_PIECE if on_host(tensors[0]) else max(accelerator_piece, *sizes)
    start = filled = 0
    for index, size in enumerate(sizes):
        if index > start and filled + size > budget:
            yield slice(start, index)
            start, filled = index, 0
        filled += size
    yield slice(start, len(sizes))


def pieces(*lists: Sequence[Tensor]) -> Iterator[list[list[Tensor]]]:
    """Matching lists of tensors, a span at a time. On a CPU, a large tensor comes in cache-sized views."""
    for span in spans(lists[0]):
        first = lists[0][span.start]
        if first.numel() <= CPU_PIECE or not on_host(first):
            yield [list(tensors[span]) for tensors in lists]
            continue
        rows = max(1, CPU_PIECE * len(first) // first.numel())
        for views in zip(*(tensors[span.start].split(rows) for tensors in lists), strict=True):
            yield [[view] for view in views]
