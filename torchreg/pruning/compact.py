"""Removing dead channels."""

import copy
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from .._core.model.running import runnable
from .._core.model.shared_copy import shared_weight_copy
from .._core.model.wrappers import module_at
from .._core.tensors import in_float64
from .examples import Example, agree, check_inputs
from .graph import CONSTANT, INPUT_INDEPENDENT, LIVE, ZERO, Flags, Graph, Ids, Port, Reasons
from .layers import Mixing
from .narrowing import narrow, without
from .tracing import trace


def compact(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    *,
    example_inputs: object = None,
    verbose: bool = True,
) -> nn.Module:
    """A copy without the dead channels and attention heads, with the same outputs in eval mode.

    A channel is dead if the weights and the graph show that it does not depend on the input, or that nothing
    reads it. A constant one is folded into the next layer's bias. Channels that look dead but have to stay
    are named in a warning. `load_compact` loads the copy's state dict.

    Args:
        model: It is left as it is.
        input_shape: One example's shape, without the batch axis.
        example_inputs: In place of `input_shape`, a small batch: a tensor, a tuple of arguments or a dict of
            keywords.
        verbose: Prints the parameters and the multiply-adds (MACs) per example, before and after.

    Raises:
        ValueError: The model does not run on these inputs, is sharded, cannot be copied, or returns nothing
            that the copy could be checked by.

    >>> model = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid(), nn.Linear(3, 1))
    >>> model[0].weight.data[1] = 0
    >>> compact(model, (4,))[0]
    Parameters: 19 -> 13. MACs: 15 -> 10.
    Linear(in_features=4, out_features=2, bias=True)
    """
    original, shape = runnable(model, "compact"), check_inputs(input_shape, example_inputs)
    with torch.inference_mode(False), torch.no_grad():
        if "_original_forward" in vars(original):  # Accelerate has put autocast around it
            own = vars(original := _copied(original))
            own["forward"] = own.pop("_original_forward")
            if getattr(own["forward"], "__func__", None) is type(original).forward:
                del own["forward"]
        example = Example.of(original, shape, example_inputs)
        check = _Check(original, Example.of(original, shape, example_inputs, seed=1))
        graph = trace(original, example)
        labels = graph.labels()
        reasons = _reasons_to_stay(original, graph, labels)
        smaller = _narrowed(_copied(original), graph, labels, reasons == "")
        if not check.passes(smaller):
            _keep_what_fails(original, check, graph, labels, reasons)
            smaller = _narrowed(_copied(original), graph, labels, reasons == "")
    _warn_of_survivors(graph, labels, reasons)
    if verbose:
        before, after = (sum(p.numel() for p in each.parameters()) for each in (original, smaller))
        macs = trace(smaller, example).macs
        print(f"Parameters: {before:,} -> {after:,}. MACs: {graph.macs:,} -> {macs:,}.")
    return smaller


def _reasons_to_stay(model: nn.Module, graph: Graph, labels: Ids) -> Reasons:
    """For each channel, a text that is empty if it can go."""
    reasons = np.full(graph.size, "", dtype=object)
    calls = Counter(reading.layer for reading in graph.readings)
    for layer, states, _ in graph.readings:
        channels = labels[graph.ports[Port(layer, "in")]]
        is_read = (Mixing(module_at(model, layer)).matrix() != 0).any(2).any(0).cpu().numpy()
        folds = states >= (CONSTANT if calls[layer] == 1 else ZERO)
        reasons[channels[is_read & (states >= INPUT_INDEPENDENT) & ~folds]] = (
            f"they hold a constant that {layer!r} cannot take as a bias, as at a zero-padded border"
        )
        reasons[channels[is_read & (states == LIVE)]] = "they are tied to channels that are alive"
    is_passed_on = graph.flagged(labels, [ids for port, ids in graph.ports.items() if port.side == "in"])
    reasons[~is_passed_on] = "no layer takes them, so they count as outputs"
    obstacles = graph.obstacles(labels)
    reasons = np.where(obstacles == "", reasons, obstacles)
    for ids in graph.ports.values():
        if (reasons[labels[ids]] == "").all():
            reasons[labels[ids[0]]] = "a layer needs one channel"
    return reasons


def _copied(original: nn.Module) -> nn.Module:
    # Pruning and weight_norm leave computed tensors behind, which deepcopy refuses.
    attributes = (value for module in original.modules() for value in vars(module).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    try:
        return copy.deepcopy(original, {id(tensor): tensor.detach().clone() for tensor in computed})
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"compact returns a copy, and this model cannot be copied: {error}") from error


def _narrowed(model: nn.Module, graph: Graph, labels: Ids, goes: Flags) -> nn.Module:
    """It replaces the model's parameters and writes to none, so a shared-weight copy will do."""
    for path, states, values in graph.readings:
        layer = module_at(model, path)
        if (folded := goes[labels[graph.ports[Port(path, "in")]]] & (states == CONSTANT)).any():
            constants = in_float64(values.where(torch.tensor(folded, device=values.device), 0))
            if (shift := in_float64(Mixing(layer).matrix()).sum(2) @ constants.nan_to_num()).any():
                bias = shift if layer.bias is None else shift + layer.bias.to(shift.device)
                bias = bias.to(layer.weight.dtype).to(values.device)
                layer.bias = nn.Parameter(bias, layer.weight.requires_grad)
    narrow(model, without(graph, labels, goes))
    return model


class _Check:
    """The graph does not show everything, such as a size that is written into `forward`."""

    def __init__(self, original: nn.Module, example: Example) -> None:
        self._cases = [(example, example.outputs(shared_weight_copy(original)))]
        if not any(output.numel() for output in self._cases[0][1]):
            raise ValueError(
                "The model returns no tensor with entries, so compact cannot check its copy. Wrap the model "
                "in one that returns its tensors, or pass inputs that give some."
            )
        for variation in example.variations():
            with suppress(Exception):
                self._cases.append((variation, variation.outputs(shared_weight_copy(original))))

    def passes(self, smaller: nn.Module) -> bool:
        with suppress(Exception):
            return all(agree(case.outputs(shared_weight_copy(smaller)), own) for case, own in self._cases)
        return False


def _keep_what_fails(model: nn.Module, check: _Check, graph: Graph, labels: Ids, reasons: Reasons) -> None:
    """Tries each layer's removals in turn."""
    goes = np.zeros(graph.size, bool)
    for port, ids in graph.ports.items():
        new = labels[ids][(reasons[labels[ids]] == "") & ~goes[labels[ids]]]
        if port.side == "out" and len(new):
            goes[new] = True
            if not check.passes(_narrowed(shared_weight_copy(model), graph, labels, goes)):
                goes[new], reasons[new] = False, "without them, the model fails or gives other outputs"


def _warn_of_survivors(graph: Graph, labels: Ids, reasons: Reasons) -> None:
    looks_dead = graph.flagged(labels, graph.constants)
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
