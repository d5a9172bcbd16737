"""One rule for each kind of layer: its ports, how channels pass it, and how it is narrowed.

A layer's multiply-adds shrink with the share of channels that each of its ports keeps.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from .._core.model.layouts import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, is_transposed_linear
from .graph import CONSTANT, LIVE, Channels, Port, Reading
from .operations import Call


class Side(NamedTuple):
    """Where a port's channels are in the layer."""

    axes: Mapping[str, int]  # by the tensor's name
    sizes: tuple[str, ...]  # attributes that are in proportion to its width


class LayerRule:
    operations: ClassVar[tuple[str, ...]]

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def sides(self) -> dict[str, Side]:
        raise NotImplementedError

    def passed(self, call: Call, path: str) -> Channels | None:
        raise NotImplementedError

    def tensors(self, side: str) -> dict[str, tuple[Tensor, int]]:
        """With the axis of the port's channels."""
        axes = self.sides()[side].axes
        return {name: (t, axes[name]) for name in axes if (t := getattr(self.layer, name, None)) is not None}

    def narrow(self, side: str, kept: Tensor, width: int) -> None:
        for name, (tensor, axis) in self.tensors(side).items():
            part = tensor.detach().index_select(axis, kept.to(tensor.device))
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(self.layer, name, nn.Parameter(part, tensor.requires_grad) if is_parameter else part)
        for name in self.sides()[side].sizes:
            if hasattr(self.layer, name):
                setattr(self.layer, name, getattr(self.layer, name) * len(kept) // width)


class Mixing(LayerRule):
    """Every output reads every input: a dense layer or a convolution, which may be stored inputs first."""

    operations = ("linear", "addmm", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))

    @property
    def inputs_first(self) -> bool:
        return isinstance(self.layer, TRANSPOSED_CONVOLUTIONS) or is_transposed_linear(self.layer)

    def sides(self) -> dict[str, Side]:
        inputs = Side({"weight": int(not self.inputs_first)}, ("in_features", "in_channels", "nx"))
        outputs = Side({"weight": int(self.inputs_first), "bias": 0}, ("out_features", "out_channels", "nf"))
        return {"in": inputs, "out": outputs}

    def matrix(self) -> Tensor:
        """(outputs, inputs, kernel positions)."""
        weight = self.layer.weight.transpose(0, int(self.inputs_first))
        return weight.reshape(*weight.shape[:2], -1)

    def passed(self, call: Call, path: str) -> Channels | None:
        position, graph = int(call.name == "addmm"), call.graph
        if call.argument(position + 1, "weight") is not self.layer._parameters.get("weight"):
            return None
        inputs, reads = call.args[position], (self.matrix() != 0).any(2).cpu()
        x, axis = call.known(inputs), inputs.ndim - self.layer.weight.ndim + 1
        own, states = graph.port(path, "in", reads.shape[1]), torch.full(reads.shape[1:], LIVE)
        if x is None or set(x.axes) - {axis}:
            graph.blocks += [(x.flat, f"{path!r} reads them along another axis")] if x else []
            graph.blocks.append((own, "they come from outside any layer that can be narrowed"))
        else:
            graph.tie(x.ids.flatten(), torch.from_numpy(own))
            graph.makers.update(dict.fromkeys(x.sources))
            states = _as_convolved(call, x).states.flatten().expand(len(own))
            values = inputs.movedim(axis, 0).reshape(len(own), -1)[:, 0].clone()
            graph.readings.append(Reading(path, states.numpy(), values))
        made = states.to(torch.int8).where(reads, CONSTANT).amin(1).clamp(max=CONSTANT).long()
        ids = graph.port(path, "out", len(reads))
        return Channels.along(axis, inputs.ndim, ids, made, frozenset([Port(path, "out")]))


def _as_convolved(call: Call, x: Channels) -> Channels:
    """Zero padding makes a constant uneven, and so do the overlaps of a transposed convolution."""
    padding = call.argument(4, "padding", 0) if "conv" in call.name else 0
    pads = padding != "valid" if isinstance(padding, str) else bool(torch.tensor(padding).any())
    return x.keeping_only_zeros() if pads or "transpose" in call.name else x


class _Through(LayerRule):
    """Each channel stays where it is."""

    def passed(self, call: Call, path: str) -> Channels | None:
        x, width = call.known(call.args[0]), call.args[0].shape[axis := self.axis(call)]
        if x is None or set(x.axes) - {axis}:
            return None
        call.graph.tie(x.ids.flatten(), own := torch.from_numpy(call.graph.port(path, "through", width)))
        x = Channels.along(axis, call.ndim, own.numpy(), x.states.flatten().expand(width).clone(), x.sources)
        return self.changed(call, x, Port(path, "through"))

    def axis(self, call: Call) -> int:
        return 1

    def changed(self, call: Call, x: Channels, port: Port) -> Channels | None:
        return x


class Depthwise(_Through):
    operations = ("conv1d", "conv2d", "conv3d")

    def sides(self) -> dict[str, Side]:
        return {"through": Side({"weight": 0, "bias": 0}, ("in_channels", "out_channels", "groups"))}

    def axis(self, call: Call) -> int:
        return call.ndim - self.layer.weight.ndim + 1

    def changed(self, call: Call, x: Channels, port: Port) -> Channels:
        is_empty = (self.layer.weight.flatten(1) == 0).all(1).cpu().view_as(x.states)
        states = _as_convolved(call, x).states.masked_fill(is_empty, CONSTANT)
        return Channels(x.ids, states, x.sources | {port})


class Normalisation(_Through):
    operations = ("batch_norm", "instance_norm", "group_norm")

    def sides(self) -> dict[str, Side]:
        tensors = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], 0)
        return {"through": Side(tensors, ("num_features", "num_channels", "num_groups"))}

    def changed(self, call: Call, x: Channels, port: Port) -> Channels | None:
        layer, states = self.layer, x.states
        if call.name == "group_norm":  # a group shares its statistics, so it stays or goes as a whole
            if layer.num_groups == 1:
                return None
            call.graph.tie(groups := x.ids.view(layer.num_groups, -1), groups[:, :1])
            states = states.view_as(groups).amin(1, keepdim=True).expand_as(groups).reshape(states.shape)
        if layer.weight is None or layer.bias is None:
            return x._replace(states=states)
        is_empty = (layer.weight == 0).cpu().view_as(states)
        return Channels(x.ids, states.masked_fill(is_empty, CONSTANT), frozenset([port]))


class Slopes(_Through):
    operations = ("prelu",)

    def sides(self) -> dict[str, Side]:
        return {"through": Side({"weight": 0}, ("num_parameters",))}

    def passed(self, call: Call, path: str) -> Channels | None:
        return call.known(call.args[0]) if self.layer.weight.numel() == 1 else super().passed(call, path)


def rule_for(layer: nn.Module) -> LayerRule | None:
    if isinstance(layer, CONVOLUTIONS) and layer.groups > 1:
        is_depthwise = layer.groups == layer.in_channels == layer.out_channels and not layer.transposed
        return Depthwise(layer) if is_depthwise else None
    if isinstance(layer, (nn.Linear, *CONVOLUTIONS)) or is_transposed_linear(layer):
        return Mixing(layer)
    if isinstance(layer, _NormBase | nn.GroupNorm):
        return Normalisation(layer)
    return Slopes(layer) if isinstance(layer, nn.PReLU) else None
