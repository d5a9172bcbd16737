"""For each removable channel, the parameters that make it exist."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._core.model.shared_copy import shared_weight_copy
from .._core.model.wrappers import module_at, parameters_by_name
from .._core.tensors import has_float64
from .chunks import Chunk, chunks_of
from .examples import Example
from .graph import Graph, Ids, Reasons
from .layers import rule_for
from .macs import Macs
from .narrowing import narrow, without
from .tracing import trace


class Layer(NamedTuple):
    """The groups of a layer's outputs."""

    groups: Tensor
    each: int  # the channels that one group has in it, as a head has
    width: int
    is_whole: bool  # whether all of its channels are in groups


class ChannelGroups(NamedTuple):
    """It names the model's parameters and holds none. Group `number` collects rows that belong to none."""

    number: int
    members: dict[str, Tensor]  # by parameter, the group of each row
    axes: dict[str, int]  # by parameter, the axis that its rows lie along
    chunks: list[Chunk]
    sizes: Tensor
    layers: list[Layer]
    macs: Macs
    obstacles: dict[str, list[str]]  # why some hidden layers cannot be narrowed


def channel_groups(model: nn.Module, example: Example, selected: Iterable[Tensor]) -> ChannelGroups:
    """A channel has a group if all that makes it is selected."""
    graph, parameters, chosen = trace(model, example), parameters_by_name(model), set(map(id, selected))
    labels = graph.labels()
    reasons = graph.obstacles(labels)
    _try_heads(model, example, graph, labels, reasons)
    makers, axes = {}, {}
    for port in sorted(graph.makers):
        rule = rule_for(module_at(model, port.layer))
        for tensor, (_, axis) in rule.tensors(port.side).items() if rule else ():
            if (name := f"{port.layer}.{tensor}") in parameters:
                makers[name], axes[name] = labels[graph.ports[port]], axis
    rows = {name: parameters[name].transpose(0, axis) for name, axis in axes.items()}
    is_group = np.zeros(graph.size, bool)
    for channels in makers.values():
        is_group[channels] = True
    is_group &= reasons == ""
    for name, channels in makers.items():
        is_group[channels] &= id(parameters[name]) in chosen
    count = int(is_group.sum())
    numbers = np.where(is_group, is_group.cumsum() - 1, count)
    members = {name: numbers[channels] for name, channels in makers.items() if is_group[channels].any()}
    sizes = np.zeros(count + 1, np.int64)
    for name, groups in members.items():
        np.add.at(sizes, groups, rows[name].shape[1:].numel())
    device = next(iter(parameters.values()), torch.empty(0)).device
    on_device = partial(torch.tensor, device=device)
    outputs = {tuple(numbers[labels[ids]]) for port, ids in graph.ports.items() if port.side == "out"}
    layers = []
    for output in map(np.array, sorted(outputs)):
        own, counts = np.unique(output[output < count], return_counts=True)
        if len(own):
            layers.append(Layer(on_device(own), math.gcd(*counts), len(output), bool(output.max() < count)))
    work = [call._replace(ports=[numbers[labels[ids]] for ids in call.ports]) for call in graph.work]
    return ChannelGroups(
        count,
        {name: on_device(groups) for name, groups in members.items()},
        axes,
        chunks_of(members, sizes[:count], rows),
        on_device(sizes[:count], dtype=torch.float64 if has_float64(device) else torch.float32),
        layers,
        Macs(work, count),
        _obstacles(graph, labels, reasons),
    )


def _try_heads(model: nn.Module, example: Example, graph: Graph, labels: Ids, reasons: Reasons) -> None:
    """Attention may keep its sizes where they cannot be followed, so each kind loses a head on trial."""
    is_head = graph.flagged(labels, graph.heads)
    runs: dict[type, bool] = {}
    for port, ids in graph.ports.items():
        heads = labels[ids][is_head[labels[ids]] & (reasons[labels[ids]] == "")]
        if port.side != "out" or len(set(heads)) < 2:
            continue
        if (kind := type(module_at(model, port.layer.rpartition(".")[0]))) not in runs:
            trial = shared_weight_copy(model)
            narrow(trial, without(graph, labels, np.arange(graph.size) == heads[0]))
            try:
                runs[kind] = example.outputs(trial) is not None
            except Exception:  # it is the user's code
                runs[kind] = False
        if not runs[kind]:
            reasons[heads] = f"{kind.__name__} does not run with fewer heads"


def _obstacles(graph: Graph, labels: Ids, reasons: Reasons) -> dict[str, list[str]]:
    is_output, layers = graph.flagged(labels, graph.outputs), defaultdict(list)
    for port, ids in graph.ports.items():
        if port.side == "out" and (reasons[labels[ids]] != "").all() and not is_output[labels[ids]].any():
            layers[reasons[labels[ids[0]]]].append(port.layer)
    return dict(layers)
