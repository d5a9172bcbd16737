"""Keeping data-parallel replicas equal."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from .model.wrappers import Resolved


class Replicas:
    def __init__(self, model: Resolved) -> None:
        self._model = model

    @cached_property
    def group(self) -> "distributed.ProcessGroup | None":
        """That of the DDP around the model. A module does not know its wrapper, so it is searched for."""
        if not (
            isinstance(self._model, nn.Module) and distributed.is_available() and distributed.is_initialized()
        ):
            return None
        own = set(map(id, self._model.parameters()))
        for item in gc.get_objects():
            if issubclass(type(item), DistributedDataParallel) and not own.isdisjoint(
                map(id, item.parameters())
            ):
                return item.process_group
        return None

    def group_or_world(self) -> "distributed.ProcessGroup | None":
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return (self.group or distributed.group.WORLD) if is_distributed else None

    def forget(self) -> None:
        vars(self).pop("group", None)

    @contextmanager
    def with_equal_buffers(self) -> Iterator[None]:
        """Lends every rank the first one's running statistics, which an Ω of the whole network may read."""
        buffers = list(self._model.buffers()) if self.group and isinstance(self._model, nn.Module) else []
        buffers = [buffer.data for buffer in buffers if buffer.is_floating_point()]
        if not (buffers and self.group):
            yield
            return
        own = torch.cat([buffer.flatten().double() for buffer in buffers])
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
