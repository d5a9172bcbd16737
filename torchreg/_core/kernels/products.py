"""A few rows times a large matrix, which is most of what a spectral penalty costs."""

import torch
from torch import Tensor

from ..tensors import under_transform
from .device import on_host

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)
_SMALLEST = 1 << 16
_FEW_ROWS = 16  # up to here, the transposed product is faster, even with its copy


def thin_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows @ matrix, without autograd. For such shapes, oneDNN is about twice as fast as the BLAS."""
    suits = on_host(matrix) and matrix.numel() >= _SMALLEST and matrix.dtype == torch.float32
    if not (suits and _HAS_ONEDNN and torch.backends.mkldnn.enabled) or under_transform():
        return rows @ matrix
    if matrix.ndim == 3:
        return thin_product(rows[0], matrix[0])[None] if len(matrix) == 1 else rows @ matrix
    flipped = matrix.T
    if flipped.is_contiguous() and len(rows) <= _FEW_ROWS:
        return _linear(flipped, rows).T.contiguous()
    return _linear(rows, flipped) if flipped.is_contiguous() or matrix.is_contiguous() else rows @ matrix


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
