"""Keeping data-parallel replicas equal."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeAlias

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from .model.wrappers import Resolved
from .tensors import has_float64, in_float64

Ranks: TypeAlias = "distributed.ProcessGroup | None"


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def summed(numbers: list[float], group: Ranks, device: torch.device) -> list[float]:
    if group is None:
        return numbers
    total = torch.tensor(numbers, dtype=torch.float64, device=device if has_float64(device) else "cpu")
    distributed.all_reduce(total, group=group)
    return total.tolist()


class Replicas:
    def __init__(self, given: Resolved) -> None:
        """`given` is the model with the wrappers that the user passed."""
        self.given = given

    @cached_property
    def group(self) -> Ranks:
        """That of the DDP around the model. If it was not passed, only a search can find it."""
        if not (isinstance(self.given, nn.Module) and is_distributed()):
            return None
        if (declared := self.declared()) is not None:
            return declared
        own = set(self.given.parameters())
        wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        return next((each.process_group for each in wrappers if not own.isdisjoint(each.parameters())), None)

    def declared(self) -> Ranks:
        """That of a DDP that was passed."""
        modules = self.given.modules() if isinstance(self.given, nn.Module) else ()
        return next((m.process_group for m in modules if isinstance(m, DistributedDataParallel)), None)

    def group_or_world(self) -> Ranks:
        return (self.group or distributed.group.WORLD) if is_distributed() else None

    def forget(self) -> None:
        vars(self).pop("group", None)

    @contextmanager
    def with_equal_buffers(self) -> Iterator[None]:
        """Lends every rank the first one's running statistics, which an Ω of the whole network may read."""
        buffers = list(self.given.buffers()) if self.group and isinstance(self.given, nn.Module) else []
        buffers = [buffer.data for buffer in buffers if buffer.is_floating_point()]
        if not (buffers and self.group):
            yield
            return
        own = torch.cat([in_float64(buffer.flatten()) for buffer in buffers])
        first = own.clone()
        distributed.broadcast(first, group=self.group, group_src=0)
        try:
            _write(buffers, first)
            yield
        finally:
            _write(buffers, own)


def _write(buffers: list[torch.Tensor], flat: torch.Tensor) -> None:
    for buffer, values in zip(buffers, flat.split_with_sizes([b.numel() for b in buffers]), strict=True):
        buffer.copy_(values.view(buffer.shape))
