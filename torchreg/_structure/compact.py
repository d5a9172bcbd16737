"""Removing dead channels."""

import copy
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._checks import check_shape
from .._model.running import own_randomness, runnable
from .._model.twin import twin
from .._model.wrappers import module_at
from .._tensors import unrounded
from .graph import Flags, Graph, Ids, Port, Reasons
from .tracing import probe, trace

_SIZES = {
    "in": ["in_features", "in_channels"],
    "out": ["out_features", "out_channels"],
    "through": ["in_channels", "out_channels", "groups", "num_features", "num_parameters"],
}


def compact(model: nn.Module, input_shape: Sequence[int], *, verbose: bool = True) -> nn.Module:
    """A copy without the dead channels, with the same outputs in eval mode.

    A channel is dead if it does not depend on the input, or if nothing reads it. A constant one is folded
    into the next layer's bias. Channels that look dead but have to stay are named in a warning.

    Args:
        model: It is left as it is.
        input_shape: One example's shape, without the batch axis.
        verbose: Prints the parameters and the multiply-adds (MACs) per example, before and after.

    Raises:
        ValueError: The model does not run on this shape, is sharded or cannot be copied.

    >>> model = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid(), nn.Linear(3, 1))
    >>> model[0].weight.data[1] = 0
    >>> compact(model, (4,))[0]
    Parameters: 19 → 13. MACs: 15 → 10.
    Linear(in_features=4, out_features=2, bias=True)
    """
    original, shape = runnable(model, "compact"), check_shape(input_shape)
    with torch.inference_mode(False), torch.no_grad():
        graph = trace(original, shape)
        labels = graph.labels()
        reasons = _reasons_to_stay(original, graph, labels)
        smaller = _narrowed(original, graph, labels, reasons == "")
        if not _same_outputs(original, smaller, shape):
            _keep_what_fails(original, shape, graph, labels, reasons)
            smaller = _narrowed(original, graph, labels, reasons == "")
    _warn_of_survivors(graph, labels, reasons)
    if verbose:
        before, after = (sum(p.numel() for p in each.parameters()) for each in (original, smaller))
        print(f"Parameters: {before:,} → {after:,}. MACs: {graph.macs:,} → {trace(smaller, shape).macs:,}.")
    return smaller


def _reasons_to_stay(model: nn.Module, graph: Graph, labels: Ids) -> Reasons:
    """For each channel, a text that is empty if it can go."""
    reasons = np.full(graph.size, "", dtype=object)
    calls = Counter(reading.layer for reading in graph.readings)
    for reading in graph.readings:
        channels = labels[graph.ports[Port(reading.layer, "in")]]
        weight = module_at(model, reading.layer).weight
        is_read = (weight.transpose(0, 1).flatten(1) != 0).any(1).cpu().numpy()
        folds = reading.is_even & ((reading.values == 0).cpu().numpy() | (calls[reading.layer] == 1))
        reasons[channels[is_read & reading.fixed & ~folds]] = (
            f"they hold a constant that {reading.layer!r} cannot take as a bias, as at a zero-padded border"
        )
        reasons[channels[is_read & ~reading.fixed]] = "a sum ties them to channels that are alive"
    obstacles = graph.obstacles(labels)
    reasons = np.where(obstacles == "", reasons, obstacles)
    for ids in graph.ports.values():
        if (reasons[labels[ids]] == "").all():
            reasons[labels[ids[0]]] = "a layer needs one channel"
    return reasons


def _narrowed(original: nn.Module, graph: Graph, labels: Ids, goes: Flags) -> nn.Module:
    # Pruning and weight_norm leave computed tensors behind, which deepcopy refuses.
    computed = [
        t for m in original.modules() for t in vars(m).values() if isinstance(t, Tensor) and not t.is_leaf
    ]
    try:
        model = copy.deepcopy(original, {id(tensor): tensor.detach().clone() for tensor in computed})
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"compact returns a copy, and this model cannot be copied: {error}") from error
    for reading in graph.readings:
        layer = module_at(model, reading.layer)
        folded = goes[labels[graph.ports[Port(reading.layer, "in")]]] & reading.fixed
        values = reading.values.double() * torch.tensor(folded, device=reading.values.device)
        shift = layer.weight.double().reshape(*layer.weight.shape[:2], -1).sum(2) @ values.nan_to_num()
        if shift.any():
            bias = shift if layer.bias is None else shift + layer.bias
            layer.bias = nn.Parameter(bias.to(layer.weight.dtype), layer.weight.requires_grad)
    for port, ids in graph.ports.items():
        if goes[labels[ids]].any():
            _keep(module_at(model, port.layer), port.side, torch.tensor(np.flatnonzero(~goes[labels[ids]])))
    return model


def _keep(layer: nn.Module, side: str, kept: Tensor) -> None:
    for name in ("weight",) if side == "in" else ("weight", "bias", "running_mean", "running_var"):
        if (tensor := getattr(layer, name, None)) is not None:
            part = tensor.detach().index_select(int(side == "in"), kept.to(tensor.device))
            setattr(
                layer,
                name,
                nn.Parameter(part, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else part,
            )
    for name in _SIZES[side]:
        if hasattr(layer, name):
            setattr(layer, name, len(kept))


def _same_outputs(original: nn.Module, smaller: nn.Module, shape: tuple[int, ...]) -> bool:
    """The graph does not show everything, such as a size that is written into `forward`."""
    inputs = torch.cat([probe(original, shape, 1), 3 * probe(original, shape, 2)[:1]])

    def outputs(model: nn.Module) -> list[Tensor]:
        with own_randomness(0, inputs.device), unrounded(inputs.device):
            return [leaf for leaf in tree_leaves(twin(model)(inputs.clone())) if isinstance(leaf, Tensor)]

    expected = outputs(original)
    try:
        found = outputs(smaller)
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return False
    tolerance = max(2e-5, 8 * torch.finfo(inputs.dtype).eps)
    return all(
        a.shape == b.shape
        and torch.allclose(a, b, 0, tolerance * b.nan_to_num().abs().max().item(), equal_nan=True)
        for a, b in zip(found, expected, strict=True)
    )


def _keep_what_fails(
    model: nn.Module, shape: tuple[int, ...], graph: Graph, labels: Ids, reasons: Reasons
) -> None:
    """Tries each layer's removals in turn."""
    goes = np.zeros(graph.size, bool)
    for port, ids in graph.ports.items():
        new = labels[ids][(reasons[labels[ids]] == "") & ~goes[labels[ids]]]
        if port.side == "out" and len(new):
            goes[new] = True
            if not _same_outputs(model, _narrowed(model, graph, labels, goes), shape):
                goes[new], reasons[new] = False, "without them, the model fails or gives other outputs"


def _warn_of_survivors(graph: Graph, labels: Ids, reasons: Reasons) -> None:
    looks_dead = np.zeros(graph.size, bool)
    for ids in graph.constants:
        looks_dead[labels[ids]] = True
    layers = defaultdict(list)
    for port, ids in graph.ports.items():
        channels = labels[ids][looks_dead[labels[ids]]] if port.side == "out" else ids[:0]
        for reason, count in Counter(filter(None, reasons[channels])).items():
            layers[reason].append(f"{count} of {port.layer!r}")
    if layers:
        lines = [f"{', '.join(where)}: {reason}" for reason, where in layers.items()]
        warnings.warn(
            "compact has kept some channels that look dead. " + ". ".join(lines) + ".", stacklevel=3
        )
