"""A prior on the weights, from torch.distributions."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from .._core.model.selection import Patterns
from .._core.model.sites import Site
from .._core.model.wrappers import Resolved
from .._core.tensors import under_transform, upcast
from .base import WeightPenalty


class Prior(WeightPenalty):
    """−λ·Σ log p(w). Beside a mean negative log-likelihood over N examples, λ = 1/N gives the posterior mode.

    Args:
        distribution: p. Its parameters are scalars, or have a shape that broadcasts to the weights.

    Raises:
        ValueError: When called: a weight is outside the support, or the shapes do not fit.

    >>> Prior(distribution=torch.distributions.Laplace(0.0, 0.5))(torch.tensor([3.0, -4.0]))
    tensor(14.)
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        distribution: Distribution,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        if not isinstance(distribution, Distribution):
            raise TypeError(
                f"distribution is {distribution!r}. Pass one such as torch.distributions.Normal(0, 1)."
            )
        self._distribution = distribution
        self._placed: dict[tuple[torch.device, torch.dtype], Distribution] = {}

    @property
    def distribution(self) -> Distribution:
        return self._distribution

    def value(self, weight: Tensor) -> Tensor:
        return self._negative_log_density(upcast(weight), "A weight")

    def _value_at(self, site: Site, tensor: Tensor) -> Tensor:
        if type(self).value is Prior.value:
            return self._negative_log_density(tensor, repr(site.name))
        return self.value(tensor)

    def _negative_log_density(self, tensor: Tensor, name: str) -> Tensor:
        distribution = self._like(tensor)
        shape = distribution.batch_shape + distribution.event_shape
        sizes = zip(shape[::-1], tensor.shape[::-1], strict=False)
        if shape.numel() > 1 and (len(shape) > tensor.ndim or any(n not in (1, m) for n, m in sizes)):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, which a prior of shape {tuple(shape)} does not "
                "fit. Use scalar parameters, or choose the weights with include."
            )
        support = distribution.support
        if support is not None and support is not constraints.real and not support.check(tensor).all():
            raise ValueError(
                f"{name} has values outside the support of {self.distribution}. Use a distribution on the "
                "whole real line, or keep the weights inside it with a parametrization."
            )
        return -distribution.log_prob(tensor).sum()

    @property
    def _elementwise(self) -> bool:  # type: ignore[override]
        return (self.distribution.batch_shape + self.distribution.event_shape).numel() == 1

    def _like(self, tensor: Tensor) -> Distribution:
        key = tensor.device, tensor.dtype
        if key in self._placed:
            return self._placed[key]
        placed = _moved(self.distribution, tensor)
        learned = any(getattr(part, "requires_grad", False) for part in vars(self.distribution).values())
        if not (learned or under_transform() or torch.is_inference_mode_enabled()):
            self._placed[key] = placed
        return placed

    def _check(self, model: Resolved) -> None:
        with torch.no_grad():
            self.omega(model)

    def _options(self) -> dict[str, object]:
        return {"distribution": self.distribution}


def _moved(item: Any, like: Tensor) -> Any:
    """Distributions have no .to(), and may nest their parameters."""
    if isinstance(item, Tensor):
        return item.to(like) if item.is_floating_point() else item.to(like.device)
    if type(item) in (list, tuple):
        return type(item)(_moved(part, like) for part in item)
    if not isinstance(item, Distribution | Transform):
        return item
    moved = copy.copy(item)
    vars(moved).update({name: _moved(part, like) for name, part in vars(moved).items()})
    if isinstance(moved, Distribution):
        moved._validate_args = False  # it would stall an accelerator; the support is checked above
    return moved
