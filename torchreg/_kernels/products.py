"""A few rows times a large matrix, which is most of what a spectral penalty costs."""

import torch
from torch import Tensor

from .._tensors import under_transform

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)
_SMALLEST = 1 << 16


def thin_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows @ matrix, without autograd. For such shapes, oneDNN is about twice as fast as the BLAS."""
    if _HAS_ONEDNN and matrix.is_cpu and matrix.numel() >= _SMALLEST and matrix.dtype == torch.float32:
        flipped = matrix.T
        if torch.backends.mkldnn.enabled and not under_transform():
            if flipped.is_contiguous():
                return torch.ops.mkldnn._linear_pointwise(flipped, rows, None, "none", [], "").T.contiguous()
            if matrix.is_contiguous():
                return torch.ops.mkldnn._linear_pointwise(rows, flipped, None, "none", [], "")
    return rows @ matrix
