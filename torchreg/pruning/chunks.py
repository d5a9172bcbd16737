"""Channel groups in chunks, so that work on them never needs a copy of the model."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .graph import Ids

_CHUNK = 1 << 18  # entries


class Rows(NamedTuple):
    """Some rows of a parameter."""

    name: str
    which: slice | Tensor
    number: int


class Block(NamedTuple):
    """Rows of one length, and each row's group, counted from the chunk's first."""

    members: list[Rows]
    groups: Tensor


class Chunk(NamedTuple):
    """Whole groups with consecutive numbers."""

    span: slice
    blocks: list[Block]


def chunks_of(members: Mapping[str, Ids], sizes: Ids, parameters: Mapping[str, Tensor]) -> list[Chunk]:
    """`members` has each row's group by parameter, where `len(sizes)` stands for none."""
    chunk_of = (sizes.cumsum() - sizes) // _CHUNK
    starts = np.unique(chunk_of, return_index=True)[1].tolist()
    spans = map(slice, starts, [*starts[1:], len(sizes)])
    return [Chunk(span, _blocks(span, members, parameters)) for span in spans]


def _blocks(span: slice, members: Mapping[str, Ids], parameters: Mapping[str, Tensor]) -> list[Block]:
    by_width: dict[int, list[tuple[Rows, Tensor]]] = defaultdict(list)
    for name, groups in members.items():
        (rows,) = np.nonzero((span.start <= groups) & (groups < span.stop))
        if len(rows):
            device, is_a_run = parameters[name].device, rows[-1] - rows[0] == len(rows) - 1
            which = slice(int(rows[0]), int(rows[-1]) + 1) if is_a_run else torch.tensor(rows, device=device)
            own = torch.tensor(groups[rows] - span.start, device=device)
            by_width[parameters[name].shape[1:].numel()].append((Rows(name, which, len(rows)), own))
    return [
        Block([rows for rows, _ in pairs], torch.cat([own for _, own in pairs]))
        for pairs in by_width.values()
    ]
