"""Following channels through one forward pass."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.weak import WeakIdKeyDictionary

from .._core.model.running import example_input, own_randomness
from .._core.model.shared_copy import shared_weight_copy
from .._core.model.wrappers import module_at
from .._core.tensors import backend_flag, full_precision
from .examples import Example, tensors_in
from .graph import CONSTANT, INPUT_INDEPENDENT, ZERO, Channels, Graph, Port, Work
from .layers import Mixing, rule_for
from .operations import RULES, Call

# Counting the others is slow.
_MULTIPLYING = re.compile(r"linear|conv|mm$|matmul|einsum|attention|lstm|gru|rnn")
_DECIDED = "the forward pass branches on a value, and another branch may read them"
_REVEALING = ("item", "tolist", "numpy", "bool", "int", "float", "index")


def trace(model: nn.Module, example: Example) -> Graph:
    graph, device = Graph(), example_input(model, ()).device
    with torch.inference_mode(False), torch.no_grad(), own_randomness(0, device), full_precision(device):
        (evaluated := _Tracer(graph, shared_weight_copy(model))).run(example)
        counts = [len(found) for found in (graph.readings, graph.constants, graph.work)]
        # Some layers, such as an auxiliary head, read channels in training alone.
        trainee = shared_weight_copy(model, training=True)
        for module in trainee.modules():
            module.training = True
        trained = _Tracer(graph, trainee)
        with suppress(Exception):  # there, a model may want targets too
            trained.run(example)
    del graph.readings[counts[0] :], graph.constants[counts[1] :], graph.work[counts[2] :]
    for path in sorted(evaluated.unseen & trained.unseen):
        _keep_for(path, model, graph, evaluated.branches)
    return graph


def _keep_for(path: str, model: nn.Module, graph: Graph, may_join: bool) -> None:
    """A layer that never ran may read any channels that fit it, on another input."""
    rule = rule_for(module_at(model, path))
    assert rule is not None
    tensor, axis = next(iter(rule.tensors("in" if isinstance(rule, Mixing) else "through").values()))
    width = tensor.shape[axis]
    for port, ids in graph.ports.items():
        is_flattened = width % len(ids) == 0 and isinstance(rule, Mixing)
        if port.side == "out" and (width == len(ids) or is_flattened or (may_join and len(ids) < width)):
            graph.blocks.append((ids, f"{path!r} did not run on the example, and may read them"))


@contextmanager
def _counting() -> Iterator[FlopCounterMode]:
    """It does not know the fused kernels of attention and of recurrent layers."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        backend_flag(torch.backends.mkldnn, "enabled", False),
        backend_flag(torch.backends.cudnn, "enabled", False),
        FlopCounterMode(display=False) as counter,
    ):
        yield counter


class _Tracer(TorchFunctionMode):
    def __init__(self, graph: Graph, model: nn.Module) -> None:
        super().__init__()
        self._graph, self._model = graph, model
        self._known, self._from_floats = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._has_decided = False  # by a value that follows the float inputs or the layers' outputs
        owners = [
            (path, m, t)
            for path, m in model.named_modules()
            for t in (*m.parameters(False), *m.buffers(False))
        ]
        uses = Counter(id(tensor) for *_, tensor in owners)
        self._rules = {
            id(t): (path, rule)
            for path, layer, t in owners
            if uses[id(t)] == 1 and t.is_floating_point() and (rule := rule_for(layer))
        }
        self._read_elsewhere: set[str] = set()
        self.unseen, self.branches = {path for path, _ in self._rules.values()}, False

    def run(self, example: Example) -> None:
        (args, kwargs), self._examples = example.fresh(), example.size
        floats = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.is_floating_point()]
        self._from_floats.update(dict.fromkeys(floats, True))
        with self:
            outputs = self._model(*args, **kwargs)
        for channels in filter(None, map(self.known, tensors_in(outputs))):
            self._graph.outputs.append(channels.flat)
            self._graph.blocks.append((channels.flat, "they are outputs of the model"))
        for port, ids in self._graph.ports.items():
            if port.layer in self._read_elsewhere:
                self._graph.blocks.append((ids, f"the weights of {port.layer!r} are also used elsewhere"))

    def known(self, value: object) -> Channels | None:
        if not isinstance(value, Tensor) or value not in self._known:
            return None
        channels, version = self._known[value]
        if value._version != version:
            self._graph.blocks.append((channels.flat, "they are written to through a view"))
            del self._known[value]
            return None
        return channels

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        before = {id(tensor): self.known(tensor) for tensor in tensors}  # the call may write to them
        is_counted = _MULTIPLYING.search(name) and not self._model.training
        with _counting() if is_counted else nullcontext() as counter:
            result = func(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self.branches |= name in _REVEALING and not results
        if any(tensor in self._from_floats for tensor in tensors):
            self._from_floats.update(dict.fromkeys(results, True))
            self._has_decided |= name in _REVEALING and not results
        if self._has_decided:  # on another input, anything may come next
            self._graph.blocks += [(channels.flat, _DECIDED) for channels, _ in self._known.values()]
            self._known.clear()
        if not results and name not in (*_REVEALING, "setitem"):
            return result
        call = Call(self._graph, lambda value: before.get(id(value)), func, name, args, kwargs, results)
        layers = dict(self._rules[id(tensor)] for tensor in tensors if id(tensor) in self._rules)
        tracked = list(filter(None, before.values()))
        self.unseen -= layers.keys()
        found: Any = None
        if results and args and "out" not in kwargs:
            if len(layers) == 1 and name in (rule := next(iter(layers.values()))).operations:
                found = rule.passed(call, *layers)
            elif tracked and not layers and name in RULES:
                found = RULES[name](call)
        if found is None:
            self._read_elsewhere.update(layers if name != "type_as" else ())
            self._graph.blocks += [(channels.flat, call.obstacle) for channels in tracked]
        self._record(results, [found] if isinstance(found, Channels) else found or [], bool(layers))
        if counter and (flops := counter.get_total_flops()):
            self._graph.work.append(Work(flops // 2 // self._examples, self._ports(found, list(layers))))
        return result

    def _record(self, results: list[Tensor], found: list[Channels], is_made: bool) -> None:
        for result in results:
            self._known.pop(result, None)
        for result, channels in zip(results, found, strict=False):
            if (is_even := channels.states >= CONSTANT).any():  # then any one entry tells the value
                first = result[tuple(slice(None) if size > 1 else slice(1) for size in channels.ids.shape)]
                even = (first == 0).cpu() * (ZERO - CONSTANT) + CONSTANT
                channels = channels._replace(states=channels.states.where(~is_even, even))
            self._known[result], self._from_floats[result] = (channels, result._version), True
            if is_made:
                self._graph.constants.append(channels.ids[channels.states >= INPUT_INDEPENDENT].numpy())

    def _ports(self, found: object, layers: list[str]) -> list[np.ndarray]:
        if isinstance(found, Channels) and not layers:
            return [found.flat]
        ports = [Port(layer, side) for layer in layers for side in ("in", "out", "through")]
        return [self._graph.ports[port] for port in ports if port in self._graph.ports]
