"""For each removable channel, the parameters that make it exist."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._model.wrappers import parameters_by_name
from .macs import Macs
from .portions import Portion, portions_of
from .tracing import trace


class ChannelGroups(NamedTuple):
    """It names the model's parameters and holds none. Group `number` collects rows that belong to none."""

    number: int
    members: dict[str, Tensor]  # by parameter, the group of each row
    portions: list[Portion]
    sizes: Tensor
    layers: list[Tensor]  # the groups of each layer that could lose all of its channels
    macs: Macs


def channel_groups(
    model: nn.Module, input_shape: tuple[int, ...], selected: Iterable[Tensor]
) -> ChannelGroups:
    """A channel has a group if all that makes it is selected."""
    graph, parameters, chosen = trace(model, input_shape), parameters_by_name(model), set(map(id, selected))
    labels = graph.labels()
    makers = {
        name: labels[graph.ports[port]]
        for port in sorted(graph.makers)
        for name in (f"{port.layer}.weight", f"{port.layer}.bias")
        if name in parameters
    }
    is_group = np.zeros(graph.size, bool)
    for channels in makers.values():
        is_group[channels] = True
    is_group &= graph.obstacles(labels) == ""
    for name, channels in makers.items():
        is_group[channels] &= id(parameters[name]) in chosen
    count = int(is_group.sum())
    numbers = np.where(is_group, is_group.cumsum() - 1, count)
    members = {name: numbers[channels] for name, channels in makers.items() if is_group[channels].any()}
    sizes = np.zeros(count + 1, np.int64)
    for name, groups in members.items():
        np.add.at(sizes, groups, parameters[name].shape[1:].numel())
    on_device = partial(torch.tensor, device=next(iter(parameters.values()), torch.empty(0)).device)
    outputs = {tuple(numbers[labels[ids]]) for port, ids in graph.ports.items() if port.side == "out"}
    layers = [on_device(groups) for groups in sorted(outputs) if max(groups) < count]
    work = [call._replace(ports=[numbers[labels[ids]] for ids in call.ports]) for call in graph.work]
    return ChannelGroups(
        count,
        {name: on_device(groups) for name, groups in members.items()},
        portions_of(members, sizes[:count], parameters),
        on_device(sizes[:count], dtype=torch.float64),
        layers,
        Macs(work, count),
    )
