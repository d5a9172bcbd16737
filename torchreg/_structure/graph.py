"""Which channels of a model are one and the same, and what reads them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]
Reasons = NDArray[np.object_]


def by_channel(tensor: Tensor, axis: int) -> Tensor:
    """With a row for each channel."""
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def flags_of(tensor: Tensor) -> Flags:
    return tensor.cpu().numpy()


class Port(NamedTuple):
    """A layer's channels on one side. A layer such as BatchNorm has only "through"."""

    layer: str
    side: str  # "in", "out" or "through"


class Channels(NamedTuple):
    """What is known of a tensor."""

    axis: int
    ids: Ids
    fixed: Flags  # which of them do not depend on the model's input
    sources: frozenset[Port]  # the layers that reach it without passing a BatchNorm's γ and β


class Reading(NamedTuple):
    """One call of a layer that mixes channels."""

    layer: str
    fixed: Flags
    values: Tensor  # what each channel holds, where it is fixed and even
    is_even: Flags  # whether that is the same at every position, padding included


class Work(NamedTuple):
    """One call's multiply-adds per example. They shrink with the share of channels that each port keeps."""

    macs: int
    ports: list[Ids]


@dataclass
class Graph:
    ports: dict[Port, Ids] = field(default_factory=dict)
    ties: list[tuple[Ids, Ids]] = field(default_factory=list)
    blocks: list[tuple[Ids, str]] = field(default_factory=list)  # channels that must stay, and why
    readings: list[Reading] = field(default_factory=list)
    makers: dict[Port, None] = field(default_factory=dict)  # whose parameters make a channel exist
    constants: list[Ids] = field(default_factory=list)  # channels that were seen not to depend on the input
    work: list[Work] = field(default_factory=list)
    size: int = 0

    @property
    def macs(self) -> int:
        return sum(work.macs for work in self.work)

    def fresh(self, count: int) -> Ids:
        self.size += count
        return np.arange(self.size - count, self.size)

    def port(self, layer: str, side: str, count: int) -> Ids:
        if (port := Port(layer, side)) not in self.ports:
            self.ports[port] = self.fresh(count)
        return self.ports[port]

    def labels(self) -> Ids:
        """For each id, the number of its channel."""
        from scipy.sparse import coo_array, csgraph

        nothing = np.zeros(0, dtype=np.int64)
        ends = [np.concatenate([nothing, *(tie[end] for tie in self.ties)]) for end in (0, 1)]
        edges = coo_array((np.ones(len(ends[0])), tuple(ends)), shape=(self.size, self.size))
        return csgraph.connected_components(edges, directed=False)[1].astype(np.int64)

    def obstacles(self, labels: Ids) -> Reasons:
        """For each channel, why it must stay, or an empty text."""
        reasons = np.full(self.size, "", dtype=object)
        for ids, reason in reversed(self.blocks):
            reasons[labels[ids]] = reason
        return reasons
