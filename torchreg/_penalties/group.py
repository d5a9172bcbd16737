"""The group lasso."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._checks import check_choice
from .._linalg.balls import ball_threshold, excess
from .._linalg.layouts import from_rows, to_rows
from .._penalty import Resolved, WeightPenalty
from .._selection import Patterns, Weight
from .._tensors import Scalar, local, shard_like, whole, widen


class GroupLasso(WeightPenalty):
    """λ·Σ √(group size)·‖group‖₂. In proximal mode, whole units go to exact zero.

    Args:
        by: "output" groups each neuron's or filter's weights; "input", each feature's or channel's.

    >>> GroupLasso(0.5**0.5)(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
    tensor(5.)
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        by: str = "output",
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self.by = check_choice("by", by, ("output", "input"))

    def value(self, weight: Tensor) -> Tensor:
        groups = to_rows(widen(weight), by=self.by)
        return math.sqrt(groups.shape[1]) * _norms(groups).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        groups = to_rows(weight, by=self.by)
        size = math.sqrt(groups.shape[1])
        if isinstance(step, Tensor) and step.ndim > 0:
            groups = _shrink_unevenly(groups, size * to_rows(step.expand_as(weight), by=self.by))
        else:
            groups = _shrink(groups, size * step)
        return from_rows(groups, weight.shape, by=self.by)

    def project(self, weight: Tensor, bound: float) -> Tensor:
        projected = widen(weight).clone()
        self._project_together([Weight("", None, projected)], bound)
        return projected.to(weight.dtype)

    def _as_dense(self, weight: Weight, tensor: Tensor) -> Tensor:
        """A matrix laid out like nn.Linear's, whose groups are this layer's."""
        groups = to_rows(tensor, weight.module, self.by)
        return groups if self.by == "output" else groups.T

    def _value_in(self, weight: Weight, tensor: Tensor) -> Tensor:
        return self.value(self._as_dense(weight, tensor))

    def _prox_in(self, weight: Weight, tensor: Tensor, step: Scalar) -> Tensor:
        if isinstance(step, Tensor) and step.ndim > 0:
            step = self._as_dense(weight, step)
        dense = self.prox(self._as_dense(weight, tensor), step)
        return from_rows(to_rows(dense, by=self.by), tensor.shape, weight.module, self.by)

    def _scopes(self) -> tuple[str, ...]:
        if not self._keeps(GroupLasso, "value", "project"):
            return super()._scopes()
        return ("model", "layer", "unit")

    def _project(self, model: Resolved, weights: Sequence[Weight], bound: float, per: str) -> None:
        if not self._keeps(GroupLasso, "project"):
            super()._project(model, weights, bound, per)
        elif per == "unit":
            for weight in weights:
                groups = self._groups(weight)
                omega = math.sqrt(groups.shape[1]) * _norms(groups)
                self._write(weight, groups * torch.where(omega > bound, bound / omega, 1))
        else:
            for together in [weights] if per == "model" else [[weight] for weight in weights]:
                self._project_together(together, bound)

    def _project_together(self, weights: Sequence[Weight], bound: float) -> None:
        parts = [
            partial(excess, _norms(groups).flatten(), cost=math.sqrt(groups.shape[1]))
            for groups in map(self._groups, weights)
        ]
        threshold, rescale = ball_threshold(parts, bound)
        for weight in weights:
            groups = self._groups(weight)
            self._write(
                weight, rescale.item() * _shrink(groups, math.sqrt(groups.shape[1]) * threshold.item())
            )

    def _groups(self, weight: Weight) -> Tensor:
        return to_rows(whole(weight.tensor), weight.module, self.by)

    def _write(self, weight: Weight, groups: Tensor) -> None:
        tensor = from_rows(groups, weight.tensor.shape, weight.module, self.by)
        local(weight.tensor).copy_(shard_like(tensor, weight.tensor))

    def _options(self) -> dict[str, object]:
        return {"by": self.by}


def _norms(groups: Tensor) -> Tensor:
    # At a zero group the norm's second derivative is NaN, so such a group is kept out of the graph.
    nonzero = (groups != 0).any(dim=1, keepdim=True)
    return torch.linalg.vector_norm(groups.where(nonzero, 1), dim=1, keepdim=True) * nonzero


def _shrink(groups: Tensor, threshold: Scalar) -> Tensor:
    norms = torch.linalg.vector_norm(groups, dim=1, keepdim=True)
    return groups * torch.where(norms <= threshold, 0, 1 - threshold / norms)


def _shrink_unevenly(groups: Tensor, thresholds: Tensor) -> Tensor:
    """With a threshold s per weight, x = w·r/(r + s), where the group's norm r solves ‖w/(r + s)‖ = 1.

    1/‖w/(r + s)‖ is concave in r, so Newton's method rises to the root from below, or stays at 0.
    """
    magnitudes = groups.abs()
    limits = torch.finfo(magnitudes.dtype)
    thresholds = thresholds.clamp_min(limits.tiny**0.5)
    norm = (magnitudes - thresholds).amax(1, keepdim=True).clamp_min(0)
    for _ in range(50 if groups.is_cpu else 12):  # on an accelerator, testing for the end would stall it
        shifted = norm + thresholds
        ratios = (magnitudes / shifted).square_()
        length = ratios.sum(1, keepdim=True)
        rise = torch.where(
            length <= 1, 0, length * (length.sqrt() - 1) / ratios.div_(shifted).sum(1, keepdim=True)
        )
        norm = norm + rise
        if groups.is_cpu and not (rise > limits.eps**0.75 * norm).any():
            break
    return groups * torch.where(thresholds > limits.tiny**0.5, norm / (norm + thresholds), 1)
