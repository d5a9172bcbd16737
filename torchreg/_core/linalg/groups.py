"""Norms and proximal steps of groups, which are the rows of a matrix."""

import torch
from torch import Tensor

from ..kernels.device import has_converged, newton_steps
from ..tensors import Scalar


def sums_by_group(values: Tensor, groups: Tensor, number: int) -> Tensor:
    """Unlike index_add, this adds in a fixed order, so replicas stay equal."""
    return values.new_zeros(number).index_put((groups,), values, accumulate=True)


def group_norms(groups: Tensor) -> Tensor:
    # At a zero group the norm's second derivative is NaN, so such a group is kept out of the graph.
    nonzero = (groups != 0).any(dim=1, keepdim=True)
    return torch.linalg.vector_norm(groups.where(nonzero, 1), dim=1, keepdim=True) * nonzero


def shrink_groups(groups: Tensor, threshold: Scalar) -> Tensor:
    norms = torch.linalg.vector_norm(groups, dim=1, keepdim=True)
    return groups * torch.where(norms <= threshold, 0, 1 - threshold / norms)


def shrink_groups_unevenly(groups: Tensor, thresholds: Tensor) -> Tensor:
    """With a threshold s per weight, x = w·r/(r + s), where the group's norm r solves ‖w/(r + s)‖ = 1.

    1/‖w/(r + s)‖ is concave in r, so Newton's method rises to the root from below, or stays at 0.
    """
    magnitudes = groups.abs()
    limits = torch.finfo(magnitudes.dtype)
    thresholds = thresholds.clamp_min(limits.tiny**0.5)
    norm = (magnitudes - thresholds).amax(1, keepdim=True).clamp_min(0)
    for _ in newton_steps(groups, on_accelerator=12):
        shifted = norm + thresholds
        ratios = (magnitudes / shifted).square_()
        length = ratios.sum(1, keepdim=True)
        slope = ratios.div_(shifted).sum(1, keepdim=True)
        rise = torch.where(length <= 1, 0, length * (length.sqrt() - 1) / slope)
        norm = norm + rise
        if has_converged(norm, rise):
            break
    return groups * torch.where(thresholds > limits.tiny**0.5, norm / (norm + thresholds), 1)
