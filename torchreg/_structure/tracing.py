"""Following channels through one forward pass."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .._model.running import example_input, own_randomness, run_example
from .._model.twin import twin
from .._tensors import full_precision
from .graph import Channels, Graph, Port, Reading, Work, by_channel, flags_of
from .operations import RULES, Call

_MIXING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LAYERS = (*_MIXING, _BatchNorm, nn.PReLU)
_EXAMPLES = 2


def probe(model: nn.Module, input_shape: tuple[int, ...], seed: int = 0) -> Tensor:
    like = example_input(model, input_shape)
    return torch.randn(_EXAMPLES, *input_shape, generator=torch.Generator().manual_seed(seed)).to(like)


def trace(model: nn.Module, input_shape: tuple[int, ...]) -> Graph:
    graph, inputs = Graph(), probe(model, input_shape)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        own_randomness(0, inputs.device),
        full_precision(inputs.device),
    ):
        run_example(twin(model), input_shape)  # for its message
        _Tracer(graph, twin(model), in_eval_mode=True).run(inputs.clone())
        # Some layers, such as an auxiliary head, read channels in training alone.
        trainee = twin(model, training=True)
        for module in trainee.modules():
            module.training = True
        with suppress(Exception):  # there, a model may want targets too
            _Tracer(graph, trainee, in_eval_mode=False).run(inputs.clone())
    return graph


class _Tracer(TorchFunctionMode):
    def __init__(self, graph: Graph, model: nn.Module, in_eval_mode: bool) -> None:
        super().__init__()
        self._graph, self._model, self._in_eval_mode = graph, model, in_eval_mode
        self._known = WeakIdKeyDictionary()
        owners = [
            (name, m, t)
            for name, m in model.named_modules()
            for t in (*m.parameters(False), *m.buffers(False))
        ]
        uses = Counter(id(tensor) for *_, tensor in owners)
        self._owners = {
            id(t): (name, m)
            for name, m, t in owners
            if isinstance(m, _LAYERS) and uses[id(t)] == 1 and t.is_floating_point()
        }
        self._read_elsewhere: set[str] = set()

    def run(self, inputs: Tensor) -> None:
        with self:
            outputs = self._model(inputs)
        for leaf in tree_leaves(outputs):
            for output in [leaf] if isinstance(leaf, Tensor) else tree_leaves(getattr(leaf, "__dict__", {})):
                self._block(self.known(output), "they are outputs of the model")
        for port, ids in self._graph.ports.items():
            if port.layer in self._read_elsewhere:
                self._graph.blocks.append((ids, f"the weights of {port.layer!r} are also used elsewhere"))

    def known(self, value: object) -> Channels | None:
        return self._known.get(value) if isinstance(value, Tensor) else None

    def _block(self, channels: Channels | None, reason: str) -> None:
        if channels is not None:
            self._graph.blocks.append((channels.ids, reason))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        reveals_values = name in ("setitem", "item", "tolist", "numpy", "bool")
        if not (reveals_values or any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))):
            return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        tracked = [channels for channels in map(self.known, tensors) if channels is not None]
        owners = dict(self._owners[id(tensor)] for tensor in tensors if id(tensor) in self._owners)
        found = None
        if isinstance(result, Tensor) and args:
            call = Call(self._graph, self.known, name, args, kwargs or {}, result)
            if len(owners) == 1:
                found = self._through_layer(call, *next(iter(owners.items())))
            elif tracked and not owners and name in RULES and "out" not in call.kwargs:
                found = RULES[name](call, tracked[0])
            self._count_macs(call, list(owners))
            self._known.pop(result, None)
        if found is None:
            self._read_elsewhere.update(owners)
            for channels in tracked:
                self._block(channels, f"they pass through {name}, which does not take each channel alone")
        else:
            self._known[result] = found
        return result

    def _count_macs(self, call: Call, layers: list[str]) -> None:
        if self._in_eval_mode and (call.name == "linear" or call.name.startswith("conv")):
            wide = call.args[0] if "transpose" in call.name else call.result
            per_example = wide.numel() // _EXAMPLES
            ports = [Port(layer, side) for layer in layers for side in ("in", "out", "through")]
            ids = [self._graph.ports[port] for port in ports if port in self._graph.ports]
            self._graph.work.append(Work(per_example * call.argument(1, "weight").shape[1:].numel(), ids))

    def _through_layer(self, call: Call, name: str, layer: Any) -> Channels | None:
        inputs, x = call.args[0], self.known(call.args[0])
        is_mixing = call.name in ("linear", "conv1d", "conv2d", "conv3d") and isinstance(layer, _MIXING)
        if is_mixing and call.argument(1, "weight") is not layer._parameters.get("weight"):
            return None
        axis = inputs.ndim - layer.weight.ndim + 1 if is_mixing else 1
        if is_mixing and getattr(layer, "groups", 1) == 1:
            return self._mixed(call, name, layer, x, axis)
        if x is None or x.axis != axis:
            return None
        port = Port(name, "through")
        if is_mixing and layer.groups == layer.in_channels == layer.out_channels:
            fixed, sources = x.fixed | flags_of((layer.weight.flatten(1) == 0).all(1)), x.sources | {port}
        elif call.name == "batch_norm" and layer.weight is not None and layer.bias is not None:
            fixed, sources = x.fixed | flags_of(layer.weight == 0), frozenset([port])
        elif call.name == "prelu" and layer.weight.numel() == 1:
            return x
        elif call.name in ("batch_norm", "prelu"):
            fixed, sources = x.fixed, x.sources
        else:
            return None
        self._graph.ties.append((x.ids, self._graph.port(*port, len(x.ids))))
        return self._produced(x._replace(fixed=fixed, sources=sources))

    def _mixed(self, call: Call, name: str, layer: Any, x: Channels | None, axis: int) -> Channels:
        outputs, count = layer.weight.shape[:2]
        own = self._graph.port(name, "in", count)
        fixed = np.zeros(count, bool)
        if x is None or x.axis != axis:
            self._block(x, f"{name!r} reads them along another axis")
            self._graph.blocks.append((own, "they come from outside any layer that can be narrowed"))
        else:
            self._graph.ties.append((x.ids, own))
            self._graph.makers.update(dict.fromkeys(x.sources))
            rows, fixed = by_channel(call.args[0], axis), x.fixed
            padding = call.argument(4, "padding", 0)
            pads = padding != "valid" if isinstance(padding, str) else bool(np.any(padding))
            is_even = flags_of((rows == (0 if pads else rows[:, :1])).all(1))
            if self._in_eval_mode:
                self._graph.readings.append(Reading(name, fixed, rows[:, 0].clone(), is_even))
        reads = flags_of((layer.weight.reshape(outputs, count, -1) != 0).any(2))
        ids = self._graph.port(name, "out", outputs)
        return self._produced(Channels(axis, ids, ~(reads & ~fixed).any(1), frozenset([Port(name, "out")])))

    def _produced(self, channels: Channels) -> Channels:
        if self._in_eval_mode:
            self._graph.constants.append(channels.ids[channels.fixed])
        return channels
