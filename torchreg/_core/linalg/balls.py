"""Euclidean projection on L1 and group-lasso balls."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..tensors import Scalar, in_float64


def soft_threshold(tensor: Tensor, threshold: Scalar) -> Tensor:
    return tensor.sgn() * (tensor.abs() - threshold).clamp_min(0)


def excess(magnitudes: Tensor, threshold: Tensor, cost: float = 1.0) -> Tensor:
    """For each row: Σ cost·(m − cost·θ)₊, and how fast that falls as θ grows."""
    over = (magnitudes - cost * threshold.to(magnitudes.dtype).to(magnitudes.device)).clamp_min_(0)
    total = cost * over.sum(-1, keepdim=True)
    return in_float64(torch.stack([total, cost**2 * over.sign_().sum(-1, keepdim=True)]))


def ball_threshold(parts: Sequence[Callable[[Tensor], Tensor]], bound: float) -> tuple[Tensor, Tensor]:
    """The θ at which the parts' `excess` adds up to `bound`, and a last rescaling that undoes rounding.

    The excess is convex and piecewise linear in θ, so Newton's method from 0 never overshoots and
    ends on the exact piece. Unlike sorting, it needs neither a copy of the model nor its shards in one place.
    """
    threshold = torch.zeros((), dtype=torch.float64, device="cpu")
    previous = None
    while True:
        measured = [part(threshold) for part in parts]
        total, slope = torch.stack([m.to(measured[0].device) for m in measured]).sum(0)
        move = ((total - bound) / slope.clamp_min(1)).nan_to_num(0.0, 0.0).clamp_min(0)
        if not move.any() or (previous is not None and torch.equal(slope, previous)):
            return threshold, (bound / total).nan_to_num(1.0).clamp_max(1)
        threshold, previous = threshold.to(move.device) + move, slope


def rescaling(omega: Tensor, bound: float, degree: int, fills: bool = False) -> Tensor:
    """The factor on the weights that brings a norm down to the bound, or with `fills` also up to it."""
    return torch.where(omega > (0 if fills else bound), (bound / omega) ** (1 / degree), 1)
