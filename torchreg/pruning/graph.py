"""Which channels of a model are one and the same, and what reads them."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]
Reasons = NDArray[np.object_]

# What the weights and the graph prove of a channel. Each state implies the ones before it.
LIVE = 0  # nothing
INPUT_INDEPENDENT = 1  # it does not depend on the input's values
CONSTANT = 2  # it is one number, at every position and for any size of input
ZERO = 3
_STATES = 4


class Port(NamedTuple):
    """A layer's channels on one side. A layer such as BatchNorm has only "through"."""

    layer: str
    side: str  # "in", "out" or "through"


class Channels(NamedTuple):
    """What is known of a tensor. `ids` and `states` are on the CPU, and broadcast to its shape."""

    ids: Tensor
    states: Tensor
    sources: frozenset[Port]  # the layers that reach it without passing a normalisation's γ and β

    @classmethod
    def along(cls, axis: int, ndim: int, ids: Ids, states: Tensor, sources: frozenset[Port]) -> Self:
        shape = [-1 if each == axis else 1 for each in range(ndim)]
        return cls(torch.from_numpy(ids).view(shape), states.view(shape), sources)

    @classmethod
    def decoded(cls, codes: Tensor, sources: frozenset[Port]) -> Self:
        """The inverse of `codes`."""
        for axis in reversed(range(codes.ndim)):
            first = codes.narrow(axis, 0, 1)
            if codes.stride(axis) == 0 or codes.equal(first.expand_as(codes)):
                codes = first
        codes = codes.cpu().long()
        return cls(codes // _STATES, codes % _STATES, sources)

    def codes(self, like: Tensor) -> Tensor:
        """One number for each entry of the tensor, which any operation that only moves entries can move."""
        return (self.ids * _STATES + self.states).to(like.device, torch.int32).expand(like.shape)

    @property
    def axes(self) -> list[int]:
        """Those along which the channel changes. Attention has two: the head, and the entry within it."""
        return [axis for axis, size in enumerate(self.ids.shape) if size > 1]

    @property
    def flat(self) -> Ids:
        return self.ids.flatten().numpy()

    def keeping_only_zeros(self, others: int = INPUT_INDEPENDENT) -> Self:
        """After an operation that leaves zeros alone, and proves at most `others` of the rest."""
        return self._replace(states=self.states.where(self.states == ZERO, self.states.clamp(max=others)))


class Reading(NamedTuple):
    """One call of a layer that mixes channels."""

    layer: str
    states: Ids  # where the layer pads, an even channel counts as merely fixed
    values: Tensor  # what each even channel holds


class Work(NamedTuple):
    """One call's multiply-adds per example. They shrink with the share of channels that each port keeps."""

    macs: int
    ports: list[Ids]


@dataclass
class Graph:
    ports: dict[Port, Ids] = field(default_factory=dict)
    ties: list[tuple[Ids, Ids]] = field(default_factory=list)
    blocks: list[tuple[Ids, str]] = field(default_factory=list)  # channels that must stay, and why
    cuts: list[tuple[Ids, str]] = field(default_factory=list)  # the same, unless they are heads
    halves: list[tuple[list[Ids], str]] = field(default_factory=list)  # a cut, unless the parts get tied
    heads: list[Ids] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    makers: dict[Port, None] = field(default_factory=dict)  # whose parameters make a channel exist
    constants: list[Ids] = field(default_factory=list)  # channels that do not depend on the input
    outputs: list[Ids] = field(default_factory=list)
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

    def tie(self, first: Tensor, second: Tensor) -> None:
        first, second = torch.broadcast_tensors(first, second)
        self.ties.append((first.flatten().numpy(), second.flatten().numpy()))

    def joined(self, x: Channels, axes: list[int]) -> Channels | None:
        """Ties the channels along some axes into one. None if that would leave a single channel."""
        if set(x.axes) <= set(axes):
            return None
        for axis in set(axes) & set(x.axes):
            self.tie(x.ids, first := x.ids.narrow(axis, 0, 1))
            x = x._replace(ids=first, states=x.states.amin(axis, keepdim=True)).keeping_only_zeros()
        return x

    def labels(self) -> Ids:
        """For each id, the number of its channel."""
        from scipy.sparse import coo_array, csgraph

        nothing = np.zeros(0, dtype=np.int64)
        ends = [np.concatenate([nothing, *(tie[end] for tie in self.ties)]) for end in (0, 1)]
        edges = coo_array((np.ones(len(ends[0])), tuple(ends)), shape=(self.size, self.size))
        return csgraph.connected_components(edges, directed=False)[1].astype(np.int64)

    def flagged(self, labels: Ids, lists: list[Ids]) -> Flags:
        """For each channel, whether one of its ids is listed."""
        flags = np.zeros(self.size, bool)
        for ids in lists:
            flags[labels[ids]] = True
        return flags

    def obstacles(self, labels: Ids) -> Reasons:
        """For each channel, why it must stay, or an empty text."""
        reasons, is_head = np.full(self.size, "", dtype=object), self.flagged(labels, self.heads)
        uneven = [
            (np.concatenate(parts), reason)
            for parts, reason in self.halves
            if not all(np.array_equal(labels[part], labels[parts[0]]) for part in parts)
        ]
        for ids, reason in (*self.cuts, *uneven):
            reasons[labels[ids][~is_head[labels[ids]]]] = reason
        for ids, reason in reversed(self.blocks):
            reasons[labels[ids]] = reason
        return reasons
