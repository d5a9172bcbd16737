"""L1, L2 and their mixture."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from .._checks import check_count, check_number
from .._kernels import elementwise
from .._linalg.balls import ball_threshold, excess, soft_threshold
from .._linalg.layouts import from_rows, to_rows
from .._penalty import Resolved, WeightPenalty
from .._selection import Patterns, Weight
from .._step_size import StepSize
from .._tensors import Scalar, local, shard_like, squared, sum_shards, whole, widen


class _Shrinkage(WeightPenalty):
    """Sends a·Σ|w| + b·Σw² to tuned kernels, unless a subclass has changed the formula."""

    def _mixture(self) -> tuple[float, float]:
        raise NotImplementedError

    def _is_tuned(self, weights: Sequence[Weight], *methods: str) -> bool:
        for weight in weights:
            if weight.tensor.is_complex():
                return False
        return type(self) in (L1, L2, ElasticNet) or any(
            isinstance(self, cls) and self._keeps(cls, "value", *methods) for cls in (L1, L2, ElasticNet)
        )

    def _total(self, model: Resolved, weights: Sequence[Weight]) -> Tensor:
        tensors = [weight.tensor for weight in weights]
        if self._is_tuned(weights) and elementwise.can_sum(tensors):
            return elementwise.total(tensors, *self._mixture())
        return super()._total(model, weights)

    def _add_gradient(
        self, model: Resolved, weights: Sequence[Weight], targets: Sequence[Tensor], scale: Scalar
    ) -> None:
        if self._is_tuned(weights):
            elementwise.add_gradient([w.tensor for w in weights], targets, scale, *self._mixture())
        else:
            super()._add_gradient(model, weights, targets, scale)

    def _shrink(self, weights: Sequence[Weight], size: StepSize) -> None:
        if self._is_tuned(weights, "prox"):
            elementwise.shrink([w.tensor for w in weights], size, *self._mixture())
        else:
            super()._shrink(weights, size)


class _Ball(_Shrinkage):
    """Projections per model, layer and unit, from the one on rows."""

    def _project_rows(self, rows: Tensor, bound: float) -> Tensor:
        raise NotImplementedError

    def _project_together(self, tensors: list[Tensor], bound: float) -> None:
        raise NotImplementedError

    def _scopes(self) -> tuple[str, ...]:
        return ("model", "layer", "unit") if self._is_tuned([], "project") else super()._scopes()

    def _project(self, model: Resolved, weights: Sequence[Weight], bound: float, per: str) -> None:
        if per == "model":
            self._project_together([weight.tensor for weight in weights], bound)
        elif per == "layer":
            super()._project(model, weights, bound, per)
        else:
            for _, layer, tensor in weights:
                rows = self._project_rows(to_rows(whole(tensor), layer), bound)
                local(tensor).copy_(shard_like(from_rows(rows, tensor.shape, layer), tensor))


class L1(_Ball):
    """λ·Σ|w|. For exact zeros, attach it with mode="proximal".

    >>> L1(0.1)(torch.tensor([3.0, -4.0]))
    tensor(0.7000)
    """

    _elementwise = True

    def value(self, weight: Tensor) -> Tensor:
        return widen(weight).abs().sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        return soft_threshold(weight, step)

    def project(self, weight: Tensor, bound: float) -> Tensor:
        return self._project_rows(widen(weight).reshape(1, -1), bound).reshape(weight.shape).to(weight.dtype)

    @classmethod
    def from_prior(
        cls,
        *,
        scale: float,
        dataset_size: int,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> Self:
        """A Laplace(0, scale) prior beside a mean negative log-likelihood: λ = 1/(N·scale).

        >>> L1.from_prior(scale=0.5, dataset_size=1000)
        L1(0.002)
        """
        strength = 1 / (
            check_count("dataset_size", dataset_size) * check_number("scale", scale, positive=True)
        )
        return cls(strength, include=include, exclude=exclude, biases=biases, norms=norms)

    def _mixture(self) -> tuple[float, float]:
        return 1.0, 0.0

    def _project_rows(self, rows: Tensor, bound: float) -> Tensor:
        threshold, rescale = ball_threshold([partial(excess, rows.abs())], bound)
        return soft_threshold(rows, threshold.to(rows.real)) * rescale.to(rows.real)

    def _project_together(self, tensors: list[Tensor], bound: float) -> None:
        def measure(tensor: Tensor, threshold: Tensor) -> Tensor:
            return sum_shards(excess(local(tensor).abs().flatten(), threshold), tensor)

        threshold, rescale = ball_threshold([partial(measure, tensor) for tensor in tensors], bound)
        for part in map(local, tensors):
            part.copy_(soft_threshold(part, threshold.item()) * rescale.item())


class L2(_Ball):
    """λ·Σw², with no ½: it equals PyTorch's `weight_decay=2λ`.

    >>> L2(0.1)(torch.tensor([3.0, -4.0]))
    tensor(2.5000)
    """

    _elementwise = True
    _smooth = True
    _makes_zeros = False

    def value(self, weight: Tensor) -> Tensor:
        return squared(widen(weight)).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        return weight / (1 + 2 * step)

    def project(self, weight: Tensor, bound: float) -> Tensor:
        return weight * _rescaling(self.value(weight), bound)

    @classmethod
    def from_prior(
        cls,
        *,
        std: float,
        dataset_size: int,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> Self:
        """A Normal(0, std) prior beside a mean negative log-likelihood: λ = 1/(2N·std²).

        >>> L2.from_prior(std=0.5, dataset_size=1000)
        L2(0.002)
        """
        variance = check_number("std", std, positive=True) ** 2
        strength = 1 / (2 * check_count("dataset_size", dataset_size) * variance)
        return cls(strength, include=include, exclude=exclude, biases=biases, norms=norms)

    def _mixture(self) -> tuple[float, float]:
        return 0.0, 1.0

    def _project_rows(self, rows: Tensor, bound: float) -> Tensor:
        return rows * _rescaling(squared(rows).sum(-1, keepdim=True), bound)

    def _project_together(self, tensors: list[Tensor], bound: float) -> None:
        factor = _rescaling(self._total(tensors, [Weight("", None, tensor) for tensor in tensors]), bound)
        for part in map(local, tensors):
            part.mul_(factor.to(part.device))


def _rescaling(sum_of_squares: Tensor, bound: float) -> Tensor:
    return torch.where(sum_of_squares > bound, (bound / sum_of_squares).sqrt(), 1)


class ElasticNet(_Shrinkage):
    """λ·(r·Σ|w| + (1 − r)·Σw²), where r is `l1_ratio`.

    >>> ElasticNet(1.0, l1_ratio=0.5)(torch.tensor([3.0, -4.0]))
    tensor(16.)
    """

    _elementwise = True

    def __init__(
        self,
        strength: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self.l1_ratio = check_number("l1_ratio", l1_ratio, at_most=1.0)

    def value(self, weight: Tensor) -> Tensor:
        weight = widen(weight)
        return self.l1_ratio * weight.abs().sum() + (1 - self.l1_ratio) * squared(weight).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        return soft_threshold(weight, self.l1_ratio * step) / (1 + 2 * (1 - self.l1_ratio) * step)

    def _mixture(self) -> tuple[float, float]:
        return self.l1_ratio, 1 - self.l1_ratio

    def _options(self) -> dict[str, object]:
        return {"l1_ratio": self.l1_ratio}
