"""Exact singular values."""

import torch
from torch import Tensor


def singular_values(matrix: Tensor) -> Tensor:
    """NaN for a diverged matrix, where SVD would raise, and no gradient through a singular value of 0."""
    values = torch.linalg.svdvals(matrix.where(matrix.isfinite(), 0))
    return values * (values > 0) + (0 * matrix.detach()).sum().real
