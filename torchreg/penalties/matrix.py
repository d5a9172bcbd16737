"""Penalties on a layer's weight as a matrix, with one row per output unit."""

import torch
from torch import Tensor

from .._core.linalg.singular import singular_values
from .._core.model.layouts import DENSE
from .._core.model.selection import Patterns
from .._core.model.sites import Site
from .._core.model.stock import refuse_stack
from .._core.tensors import Scalar, squared, upcast
from .base import WeightPenalty


class _OnMatrix(WeightPenalty):
    def __init__(
        self,
        strength: float = 1.0,
        *,
        stacked: Patterns = None,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self._stack(stacked)

    def _as_argument(self, site: Site, tensor: Tensor) -> Tensor:
        refuse_stack(site, type(self).__name__)
        return site.to_rows(tensor)

    def _as_weight(self, site: Site, argument: Tensor) -> Tensor:
        return site.from_rows(argument)


class Nuclear(_OnMatrix):
    """λ·Σ singular values. In proximal mode, under SGD, it lowers each layer's rank.

    Args:
        stacked: Patterns, as in `include`, for weights that are stacks of matrices over their last two axes.

    >>> Nuclear()(torch.tensor([[3.0, 0.0], [0.0, -1.0]]))
    tensor(4.)
    """

    _makes_zeros = False
    _takes_tensor_steps = False

    def value(self, weight: Tensor) -> Tensor:
        return singular_values(DENSE.to_rows(upcast(weight))).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        if isinstance(step, Tensor) and step.numel() > 1:
            raise ValueError("Nuclear has no proximal rule for a step size per weight. Pass one number.")
        matrix = DENSE.to_rows(upcast(weight))
        left, values, right = torch.linalg.svd(matrix.where(matrix.isfinite(), 0), full_matrices=False)
        shrunk = (left * (values - step).clamp_min(0)) @ right
        return shrunk.where(matrix.isfinite(), matrix).reshape(weight.shape).to(weight.dtype)


class Orthogonal(_OnMatrix):
    """λ·‖G − I‖²_F, where G is the smaller of W·Wᵀ and Wᵀ·W. It pulls every singular value to 1.

    Args:
        stacked: Patterns, as in `include`, for weights that are stacks of matrices over their last two axes.

    >>> Orthogonal()(torch.tensor([[2.0, 0.0, 0.0], [0.0, 1.0, 0.0]]))
    tensor(9.)
    """

    def value(self, weight: Tensor) -> Tensor:
        matrix = DENSE.to_rows(upcast(weight))
        gram = matrix @ matrix.mH if len(matrix) <= matrix.shape[1] else matrix.mH @ matrix
        return squared(gram - torch.eye(len(gram), dtype=gram.dtype, device=gram.device)).sum()
