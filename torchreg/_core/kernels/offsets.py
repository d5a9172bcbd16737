"""The tuned gradient of Σ F·(w − w₀)²."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..tensors import Scalar
from .batching import spans, worklist
from .device import on_host


def add(
    weights: Sequence[Tensor],
    starts: Sequence[Tensor],
    factors: Sequence[Tensor],
    targets: Sequence[Tensor],
    scale: Scalar,
) -> None:
    """target += scale · factor · (weight − start), where no `factors` stand for ones.

    The difference comes first. Two scaled adds would leave rounding at w = w₀, which Adam amplifies.
    """
    if on_host(weights[0]):
        alpha, importances = float(scale), [factors] if factors else []
        for (weight, start, target, *factor), scratch in worklist(weights, starts, targets, *importances):
            offset = torch.sub(weight, start, out=scratch)
            target.add_(offset.mul_(*factor) if factor else offset, alpha=alpha)
        return
    for span in spans(weights):
        differences = torch._foreach_sub(list(weights[span]), list(starts[span]))
        if factors:
            torch._foreach_mul_(differences, list(factors[span]))
        if isinstance(scale, Tensor):
            torch._foreach_mul_(differences, scale)
        torch._foreach_add_(list(targets[span]), differences, alpha=1 if isinstance(scale, Tensor) else scale)
