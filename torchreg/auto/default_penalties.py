"""Which terms and which mode `regularize` uses, from the model and the optimizer."""

import glob
import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from .._core.hook import NoWeights
from .._core.linalg.operators import fixed_block
from .._core.model.layouts import CONVOLUTIONS
from .._core.model.selection import Catalogue, Selector
from .._core.model.slots import Slot
from .._core.optimizers.families import takes_decoupled_decay
from .._core.optimizers.wrappers import updater
from .._core.tensors import full_precision, gather, parameters_of, upcast
from ..penalties.base import Penalty, Sum
from ..penalties.features import FeatureLasso
from ..penalties.reference import L2SP
from ..penalties.shrinkage import L2
from ..penalties.spectral import SpectralNorm
from ..validation.scheduled import Validation

_TRAINED = 1.4  # of the largest singular value that random entries of the same size would have
_SMALLEST_SIDE = 8


class TrainerHints(NamedTuple):
    """What a trainer is going to do to the weights."""

    thaws: bool = False
    prunes: bool = False


class Choice(NamedTuple):
    """docs/formats.md lists these fields."""

    mode: str
    terms: dict[str, list[str]]  # each term's weights
    reference: dict[str, Tensor]  # L2SP's

    def penalty(self) -> Penalty:
        terms: list[Penalty] = []
        for kind, names in self.terms.items():
            include = list(map(glob.escape, names))
            if kind == "L2SP":
                terms.append(L2SP(reference=self.reference, include=include))
            elif kind == "SpectralNorm":
                terms.append(SpectralNorm(conv="reshape", include=include))
            else:
                terms.append({"L2": L2, "FeatureLasso": FeatureLasso}[kind](include=include))
        return Sum(terms)


def trained_slots(model: nn.Module, optimizer: Optimizer, hints: TrainerHints) -> list[Slot]:
    stepped = {p for p in parameters_of(optimizer) if p.requires_grad}
    every = Selector(norms=True).slots(Catalogue(model), exemptions=True)
    slots = [slot for slot in every if not slot.kind or (slot.is_an_adapter and slot.kind != "biases")]
    if chosen := {slot.name for slot in slots if not stepped.isdisjoint(slot.parameters.values())}:
        return [slot for slot in slots if slot.name in chosen or (hints.thaws and not slot.trainable)]
    raise NoWeights(
        f"{type(optimizer).__name__} trains none of this model's weight matrices. Build it from the model's "
        "parameters, after sharding or replacing them."
    )


@torch.no_grad()
def choose(slots: list[Slot], optimizer: Optimizer, validation: Validation, hints: TrainerHints) -> Choice:
    """`validation` has run the model, so it knows the order of the layers."""
    weights = {slot.name: gather(slot.site().tensor) for slot in slots}
    is_trained = {name: _looks_trained(weight) for name, weight in weights.items()}
    # A pretrained model has small matrices too, whose spectrum tells little.
    trained = sum(weight.numel() for name, weight in weights.items() if is_trained[name])
    is_pretrained = 2 * trained > sum(weight.numel() for weight in weights.values())
    *body, last = weights
    # An adapter's start is the pretrained model, whatever its factors are.
    adapters = {slot.name for slot in slots if slot.is_an_adapter}
    kept = {*body, *([last] if is_trained[last] else [])} if is_pretrained else set()
    anchored = [name for name in weights if name in adapters or name in kept or _is_a_scale(weights[name])]
    fresh = [name for name in weights if name not in anchored]
    is_sgd = isinstance(updater(optimizer), torch.optim.SGD)
    if is_sgd:  # an adaptive step suffers far less
        normalised = _before_batch_norm(validation.evaluator.called or ())
        free = [slot.name for slot in slots if slot.name in fresh and slot.owners[-1] not in normalised]
        fresh = free if free or anchored else fresh
    first = validation.evaluator.dense_first_layer()
    inputs = [slot.name for slot in slots if slot.owners[-1] is first and slot.name in fresh]
    terms = {"L2": fresh, "FeatureLasso": inputs, "L2SP": anchored}
    if not anchored and _classifies_from_scratch(validation):
        layers = [slot for slot in slots if isinstance(slot.owners[-1], (nn.Linear, *CONVOLUTIONS))]
        terms["SpectralNorm"] = [slot.name for slot in layers if slot.name in fresh and _is_plain(slot)]
    is_computed = hints.prunes or any(slot.computed for slot in slots)
    # Adam moves a useless feature's weights as fast as any, unless the penalty competes with their gradient.
    needs_gradient = is_computed or terms.get("SpectralNorm") or (terms["FeatureLasso"] and not is_sgd)
    return Choice(
        "decoupled" if takes_decoupled_decay(optimizer) and not needs_gradient else "gradient",
        {kind: names for kind, names in terms.items() if names},
        {name: weights[name].detach() for name in anchored},
    )


def _classifies_from_scratch(validation: Validation) -> bool:
    """A frozen layer is a pretrained one, and on a linear model a spectral term would only be a ridge."""
    layers = validation.evaluator.weight_layers()
    is_fresh = all(any(p.requires_grad for p in layer.parameters()) for layer in layers)
    return bool(len(layers) > 1 and is_fresh and validation.head and validation.head.labels_examples)


def _is_plain(slot: Slot) -> bool:
    """A subclass may hold a stack of matrices, and a weight that is computed may be normalised already."""
    layer = slot.owners[-1]
    return not slot.computed and slot.site().tensor.ndim == 2 + len(getattr(layer, "kernel_size", ()))


def _before_batch_norm(called: Iterable[nn.Module]) -> set[nn.Module]:
    """Shrinking these looks like a cure in eval mode, but in training it only raises their learning rate."""
    layers = [m for m in called if isinstance(m, _BatchNorm) or next(m.parameters(False), None) is not None]
    return {layer for layer, following in pairwise(layers) if isinstance(following, _BatchNorm)}


def _is_a_scale(weight: Tensor) -> bool:
    """Gates and gains start at one value, and 0 is no neutral one for them."""
    return bool(weight.numel() > 1 and weight.flatten()[0] != 0 and (weight == weight.flatten()[0]).all())


def _looks_trained(weight: Tensor) -> bool:
    """Training makes a few directions stand out, and no usual initialisation does."""
    matrix = upcast(weight).flatten(1)
    if min(matrix.shape) < _SMALLEST_SIDE:
        return False
    vector = fixed_block((1, len(matrix)), matrix.dtype, matrix.device)
    with full_precision(matrix.device):
        for _ in range(10):
            vector = nn.functional.normalize(vector @ matrix @ matrix.mH)
        largest = (vector @ matrix).norm()
    random = matrix.norm() / math.sqrt(matrix.numel()) * sum(map(math.sqrt, matrix.shape))
    return bool(largest > _TRAINED * random)
