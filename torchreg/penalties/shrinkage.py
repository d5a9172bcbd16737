"""L1, L2 and their mixture."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from torch import Tensor

from .._core.checks import check_count, check_number
from .._core.kernels import elementwise
from .._core.linalg.balls import ball_threshold, excess, rescaling, soft_threshold
from .._core.model.selection import Patterns
from .._core.model.sites import Sites, equally_strong, tensors_of
from .._core.step_size import StepSize
from .._core.tensors import Scalar, squared, upcast
from .._core.terms.balls import l1_together, rescale, row_by_row
from .._core.terms.term import SCOPES, Norm, Project, Term
from .base import Use, WeightPenalty


class L1(WeightPenalty):
    """λ·Σ|w|. For exact zeros, attach it with mode="proximal".

    >>> import torch
    >>> L1(0.1)(torch.tensor([3.0, -4.0]))
    tensor(0.7000)
    """

    _elementwise = True

    def value(self, weight: Tensor) -> Tensor:
        return upcast(weight).abs().sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        return soft_threshold(weight, step)

    def project(self, weight: Tensor, bound: float) -> Tensor:
        return _project_l1_rows(upcast(weight).reshape(1, -1), bound).reshape(weight.shape).to(weight.dtype)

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
        scale = check_number("scale", scale, positive=True)
        strength = 1 / (check_count("dataset_size", dataset_size) * scale)
        return cls(strength, include=include, exclude=exclude, biases=biases, norms=norms)

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        term = _elementwise_term(plain, lambda: (1.0, 0.0), use.compile)
        norm = Norm(1, lambda rows: rows.abs().sum(1, keepdim=True))
        projections: dict[str, Project] = {"model": l1_together, **plain.projections}
        for per, by in (("unit", "output"), ("input", "input")):
            projections[per] = partial(row_by_row, _project_l1_rows, by)
        return term._replace(projections=projections, norm=norm, key="L1")


def _project_l1_rows(rows: Tensor, bound: float) -> Tensor:
    threshold, rest = ball_threshold([partial(excess, rows.abs())], bound)
    return soft_threshold(rows, threshold.to(rows.real)) * rest.to(rows.real)


class L2(WeightPenalty):
    """λ·Σw², with no ½: it equals PyTorch's `weight_decay=2λ`.

    >>> import torch
    >>> L2(0.1)(torch.tensor([3.0, -4.0]))
    tensor(2.5000)
    """

    smooth = True
    _elementwise = True
    _makes_zeros = False

    def value(self, weight: Tensor) -> Tensor:
        return squared(upcast(weight)).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        return weight / (1 + 2 * step)

    def project(self, weight: Tensor, bound: float) -> Tensor:
        return weight * rescaling(self.value(weight), bound, 2)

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

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        term = _elementwise_term(plain, lambda: (0.0, 1.0), use.compile)
        norm = Norm(2, lambda rows: squared(rows).sum(1, keepdim=True))
        projections = {per: partial(rescale, norm, term.value, per) for per in SCOPES}
        return term._replace(projections=projections, norm=norm, key="L2")


class ElasticNet(WeightPenalty):
    """λ·(r·Σ|w| + (1 − r)·Σw²), where r is `l1_ratio`.

    Args:
        l1_ratio: r, from 0 to 1.

    >>> import torch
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
        weight = upcast(weight)
        return self.l1_ratio * weight.abs().sum() + (1 - self.l1_ratio) * squared(weight).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        return soft_threshold(weight, self.l1_ratio * step) / (1 + 2 * (1 - self.l1_ratio) * step)

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        return _elementwise_term(plain, lambda: (self.l1_ratio, 1 - self.l1_ratio), use.compile)

    def _options(self) -> dict[str, object]:
        return {"l1_ratio": self.l1_ratio}


def _elementwise_term(plain: Term, mixture: Callable[[], tuple[float, float]], compile: bool) -> Term:
    """The kernels serve real tensors and the built-in step sizes, and the plain term the rest."""
    if compile and mixture()[0]:  # L2 alone is one kernel already
        return plain
    plain_gradient, plain_prox = plain.add_gradient, plain.prox
    assert plain_gradient is not None and plain_prox is not None

    def value(sites: Sites) -> Tensor:
        tensors = tensors_of(sites)
        if not elementwise.can_sum(tensors):
            return plain.value(sites)
        return elementwise.total(tensors, [site.strength for site in sites], *mixture())

    def add_gradient(sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        if sites[0].tensor.is_complex():
            plain_gradient(sites, targets, scale)
            return
        for strength, run in equally_strong(sites):
            elementwise.add_gradient(tensors_of(sites[run]), targets[run], strength * scale, *mixture())

    def shrink(sites: Sites, size: StepSize) -> None:
        if sites[0].tensor.is_complex() or (size.accumulators and size.limit is None):
            plain_prox.shrink(sites, size)
            return
        for strength, run in equally_strong(sites):
            elementwise.shrink(tensors_of(sites[run]), size.of(run).times(strength), *mixture())

    return plain._replace(value=value, add_gradient=add_gradient, prox=plain_prox._replace(shrink=shrink))
