"""Exact singular values."""

import torch
from torch import Tensor


def singular_values(matrix: Tensor) -> Tensor:
    """NaN for a diverged matrix, where SVD would raise, and no gradient through a singular value of 0."""
    values = torch.linalg.svdvals(matrix.where(matrix.isfinite(), 0))
    return values * (values > 0) + (0 * matrix.detach()).sum().real


def is_below(grams: Tensor, level: float) -> Tensor:
    """For each Hermitian matrix, whether all of its eigenvalues are. It overwrites the matrices.

    A Cholesky factor of level·I − G proves it, at a fraction of eigvalsh's cost.
    """
    gaps = grams.neg_().mT  # in LAPACK's order, which saves a copy that takes as long as the factor
    gaps.diagonal(dim1=-2, dim2=-1).add_(level)
    failures = gaps.new_empty(gaps.shape[:-2], dtype=torch.int32)
    torch.linalg.cholesky_ex(gaps, out=(gaps, failures))
    return failures == 0
