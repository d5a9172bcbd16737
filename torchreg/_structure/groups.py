"""For each removable channel, the parameters that make it exist."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._model.wrappers import plain_name
from .macs import Macs
from .tracing import trace


class Block(NamedTuple):
    """Parameters with rows of one length, one after the other, and the group of each row."""

    names: list[str]
    groups: Tensor


class ChannelGroups(NamedTuple):
    """It names the model's parameters and holds none. Group `number` collects rows that belong to none."""

    number: int
    blocks: list[Block]
    sizes: Tensor
    layers: list[Tensor]  # the groups of each layer that could lose all of its channels
    macs: Macs


def parameters_by_name(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def channel_groups(
    model: nn.Module, input_shape: tuple[int, ...], selected: Iterable[Tensor]
) -> ChannelGroups:
    """A channel has a group if all that makes it is selected."""
    graph, parameters, chosen = trace(model, input_shape), parameters_by_name(model), set(map(id, selected))
    labels = graph.labels()
    members = {
        name: labels[graph.ports[port]]
        for port in sorted(graph.makers)
        for name in (f"{port.layer}.weight", f"{port.layer}.bias")
        if name in parameters
    }
    is_group = np.zeros(graph.size, bool)
    for channels in members.values():
        is_group[channels] = True
    is_group &= graph.obstacles(labels) == ""
    for name, channels in members.items():
        is_group[channels] &= id(parameters[name]) in chosen
    count = int(is_group.sum())
    numbers = np.where(is_group, is_group.cumsum() - 1, count)
    by_width, sizes = defaultdict(list), np.zeros(count + 1)
    for name, channels in members.items():
        if is_group[channels].any():
            by_width[width := parameters[name][0].numel()].append(name)
            np.add.at(sizes, numbers[channels], width)
    device = next(iter(parameters.values()), torch.empty(0)).device
    blocks = [
        Block(names, torch.tensor(np.concatenate([numbers[members[name]] for name in names]), device=device))
        for names in by_width.values()
    ]
    outputs = {tuple(numbers[labels[ids]]) for port, ids in graph.ports.items() if port.side == "out"}
    layers = [torch.tensor(groups, device=device) for groups in sorted(outputs) if max(groups) < count]
    work = [call._replace(ports=[numbers[labels[ids]] for ids in call.ports]) for call in graph.work]
    return ChannelGroups(count, blocks, torch.tensor(sizes[:count], device=device), layers, Macs(work, count))
