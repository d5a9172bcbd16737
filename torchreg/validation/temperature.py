"""A classifier's *temperature*: the one factor on its last layer that gives the lowest validation loss.

The raw loss rises from overconfidence while accuracy still improves, so choosing by it stops too early.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core.evaluation import AsWithoutGraph, Evaluator, Values, copying_saved_tensors
from .._core.linalg.operators import fixed_block
from .._core.tensors import upcast
from .sample import Rows, Sample

_SLOPE, _CURVATURE = "#loss slope", "#loss curvature"
_LOWEST, HIGHEST, _STRIDE = 1 / 64, 4.0, 3.0  # of the factor, and of its change from one pass to the next
_MOST_LOGITS = 1 << 25  # in a batch, since their graph holds a few copies
_PROBED_ROWS, _MISMATCH = 4, 0.05


class Head(NamedTuple):
    """The last layer, whose output the loss reads as logits."""

    layer: nn.Linear
    loss_scale: float  # an example's loss over its mean cross-entropy
    labels_examples: bool  # and not each token or pixel

    def with_slopes(self, run: Callable[[], Values]) -> Values:
        """A batch's numbers, with its loss's two derivatives by a further factor on the logits."""
        factor = torch.ones((), device=self.layer.weight.device, requires_grad=True)
        with _graph_from(self.layer, lambda logits: (upcast(logits) * factor).to(logits.dtype)):
            values = run()
            slope = curvature = torch.zeros(())
            if _has_graph(loss := values["loss"]):
                (slope,) = torch.autograd.grad(loss, factor, create_graph=True, materialize_grads=True)
            if slope.requires_grad:
                (curvature,) = torch.autograd.grad(slope, factor, materialize_grads=True)
        return {**values, _SLOPE: slope, _CURVATURE: curvature}


@contextmanager
def scaled(layer: nn.Module, factor: float) -> Iterator[None]:
    with ExitStack() as undo:
        for parameter in layer.parameters():
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data * factor
        yield


def better_factor(factor: float, scores: Mapping[str, float], highest: float) -> tuple[float, float]:
    """With the loss expected there. Errors cost in proportion to the factor, and doubt to its inverse."""
    doubt = scores[_CURVATURE] / 2
    errors = scores[_SLOPE] + doubt
    if not (doubt >= 0 and math.isfinite(errors)) or errors == doubt:
        return factor, scores["loss"]
    change = min(max(math.sqrt(doubt / errors), 1 / _STRIDE), _STRIDE) if errors > 0 else _STRIDE
    change = min(max(factor * change, _LOWEST), highest) / factor
    return factor * change, scores["loss"] + errors * (change - 1) + doubt * (1 / change - 1)


@contextmanager
def _graph_from(layer: nn.Module, logits: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within a pass with no gradient, only what follows the layer gets a graph."""

    def replace(module: nn.Module, args: object, output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)
        return logits(output.detach())

    with torch.no_grad(), AsWithoutGraph(), copying_saved_tensors(), layer.register_forward_hook(replace):
        yield


def _has_graph(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def find_head(evaluator: Evaluator, sample: Sample, rows: Rows) -> Head | None:
    """The last layer that ran, if it is a trained `nn.Linear` of its own and passes for logits."""
    layers = [each for each in evaluator.called or () if next(each.parameters(False), None) is not None]
    layer = layers[-1] if layers else None
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        return None
    owners = Counter(id(p) for module in {*layers, *evaluator.modules()} for p in module.parameters(False))
    is_its_own = all(p.requires_grad and owners[id(p)] == 1 for p in layer.parameters())
    if not is_its_own or "weight" not in layer._parameters:
        return None
    batch = sample.first_rows(_PROBED_ROWS)
    probes: list[_Probe] = []
    for size, factor in ((0.0, 1.0), (1.5, 1.0), (-0.5, 2.0)):
        with scaled(layer, factor):
            evaluator.scores([batch.in_place()], partial(_probe, layer, size, probes))
    if len(probes) != 3 or probes[0].logits.numel() / batch.examples * sample.largest > _MOST_LOGITS:
        return None
    once, twice = probes[0].output, probes[-1].output
    if (twice - 2 * once).norm() > _MISMATCH * once.norm():  # the loss swaps in other weights, or norms them
        return None
    scale = _cross_entropy_weight(probes) / (batch.examples if rows.are_summed else 1)
    return Head(layer, scale, once[..., 0].numel() == batch.examples) if scale else None


class _Probe(NamedTuple):
    output: Tensor  # the layer's own
    logits: Tensor  # what stood in its place
    gradient: Tensor  # the loss's, by those


def _probe(layer: nn.Module, size: float, probes: list[_Probe], run: Callable[[], Values]) -> Values:
    """Puts made-up logits in the place of the layer's."""
    calls: list[tuple[Tensor, Tensor]] = []

    def make_up(output: Tensor) -> Tensor:
        noise = fixed_block((1, output.numel()), torch.float32, output.device).view(output.shape)
        logits = (size * noise / noise.square().mean().sqrt()).to(output.dtype).requires_grad_()
        calls.append((output, logits))
        return logits.clone()

    with _graph_from(layer, make_up):
        values = run()
        if len(calls) == 1 and _has_graph(values["loss"]):
            (gradient,) = torch.autograd.grad(values["loss"], calls[0][1], materialize_grads=True)
            probes.append(_Probe(*(upcast(each.detach()) for each in (*calls[0], gradient))))
    return values


def _cross_entropy_weight(probes: list[_Probe]) -> float:
    """The sum of the examples' weights, or 0 if the loss is no cross-entropy of these logits.

    Its gradient is weight × (probability − target), so its change shows the weight, whatever the target.
    That fails for a regression, and for logits that anything is added to.
    """
    _, logits, gradients = map(torch.stack, zip(*probes, strict=True))
    change = gradients[1:] - gradients[0]
    for probabilities, axes in ((logits.softmax(-1), (0, -1)), (logits.sigmoid(), (0,))):
        expected = probabilities[1:] - probabilities[0]
        squares = expected.square().sum(axes, keepdim=True).clamp_min(1e-12)
        weights = (change * expected).sum(axes, keepdim=True) / squares
        if (change - weights * expected).norm() < _MISMATCH * change.norm() and weights.sum() > 0:
            return float(weights.sum())
    return 0.0
