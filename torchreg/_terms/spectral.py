"""The term of each layer's spectral norm."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from .._kernels.batching import spans
from .._linalg.convolution import Convolution
from .._linalg.effort import Effort
from .._linalg.operators import Matrix, Operator, operator_of
from .._linalg.power import estimate, spectral_norms
from .._model.calls import Call
from .._model.layouts import CONVOLUTIONS, DENSE
from .._model.sites import Site, Sites
from .._tensors import (
    Scalar,
    add_scaled_,
    add_up,
    eagerly,
    full_precision,
    is_sharded,
    local,
    shard_like,
    whole,
    widen,
)
from .memory import Estimation

Calls = Mapping[nn.Module, Sequence[Call]]


class Options(Protocol):
    squared: bool
    conv: str
    input_shape: tuple[int, ...] | None
    iterations: int


class Spectra:
    """Measures the sites' layers as linear maps. `calls` gives the sizes that each convolution meets."""

    def __init__(
        self, options: Options, estimation: Callable[[], Estimation], calls: Callable[[], Calls] = dict
    ) -> None:
        self._options, self._estimation, self._calls = options, estimation, calls

    def value(self, sites: Sites) -> Tensor:
        return add_up([site.strength * omega for site, omega in zip(sites, self.omegas(sites), strict=True)])

    @eagerly
    def omegas(self, sites: Sites) -> list[Tensor]:
        return self._omegas(sites, self._estimation(), self._calls())

    def _omegas(self, sites: Sites, estimation: Estimation, calls: Calls) -> list[Tensor]:
        if not sites:
            return []
        with full_precision(sites[0].tensor.device):
            uses = [self._operators(site, calls) for site in sites]
            operators = {name: operator for use in uses for name, operator in use.items()}
            found = spectral_norms(operators, *estimation, self._options.iterations)
        norms = dict(zip(operators, found, strict=True))
        sigmas = [torch.stack([norms[name] for name in use]).amax() for use in uses]
        return [sigma.square() for sigma in sigmas] if self._options.squared else sigmas

    def _operators(self, site: Site, calls: Calls) -> dict[str, Operator]:
        """One operator for each input size that the layer meets."""
        name, layer, tensor = site.name, site.layer, widen(whole(site.tensor))
        if tensor.ndim < 2 or (layer is None and not 3 <= tensor.ndim <= 5):
            return {name: Matrix(DENSE.to_rows(tensor))}
        if self._options.conv == "reshape" or not (layer is None or isinstance(layer, CONVOLUTIONS)):
            return {name: Matrix(site.layout.to_rows(tensor) if tensor.ndim > 2 else tensor)}
        if layer is None:
            return {name: operator_of(tensor, Convolution.of(tensor.shape[2:]))}
        unbounded = Convolution.of_layer(layer)
        sized = {
            f"{name}@{index}": operator_of(tensor, unbounded.between(*call))
            for index, call in enumerate(calls.get(layer, ()))
        }
        return sized or {name: operator_of(tensor, unbounded)}

    def add_gradient(self, sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        matrices: list[tuple[Site, Tensor]] = []
        others: list[tuple[Site, Tensor]] = []
        for site, target in zip(sites, targets, strict=True):
            (matrices if self._is_plain_matrix(site) else others).append((site, target))
        calls = self._calls() if others else {}
        for span in spans([target for _, target in others]) if others else ():
            self._add_by_autograd(others[span], scale, calls)
        self._add_outer_products(matrices, scale)

    def _add_outer_products(self, pairs: list[tuple[Site, Tensor]], scale: Scalar) -> None:
        """For a matrix, ∇σ = u·vᵀ is added in place, with no autograd graph and no full-sized temporary."""
        matrices = {site.name: Matrix(DENSE.to_rows(widen(site.tensor))) for site, _ in pairs}
        estimates = estimate(matrices, *self._estimation(), self._options.iterations)
        for (site, target), matrix, found in zip(pairs, matrices.values(), estimates, strict=True):
            factor = site.strength * scale
            left = found.left * (found.sigma * (2 * factor) if self._options.squared else factor)
            rows, columns = (found.right, left) if matrix.flipped else (left, found.right)
            target.addcmul_(rows.view(-1, *[1] * (target.ndim - 1)), columns.view(target.shape[1:]))

    def _add_by_autograd(self, pairs: list[tuple[Site, Tensor]], scale: Scalar, calls: Calls) -> None:
        """Several layers at once, so that they share the iteration's small algebra."""
        leaves = [site.holding(widen(whole(site.tensor)).detach().requires_grad_()) for site, _ in pairs]
        with torch.enable_grad():
            omegas = self._omegas(leaves, self._estimation(), calls)
        gradients = torch.autograd.grad(omegas, [leaf.tensor for leaf in leaves])
        for (site, target), gradient in zip(pairs, gradients, strict=True):
            add_scaled_(target, shard_like(gradient, target), site.strength * scale)

    def _is_plain_matrix(self, site: Site) -> bool:
        tensor = site.tensor
        if is_sharded(tensor) or tensor.is_complex() or tensor.ndim < 2:
            return False
        if tensor.ndim == 2:
            return True
        pointwise = getattr(site.layer, "groups", 0) == 1 and tensor.shape[2:].numel() == 1
        flattens = self._options.conv == "reshape" or (pointwise and not self._options.input_shape)
        return flattens and not site.layout.inputs_first

    def project(self, sites: Sites, bound: float) -> None:
        settled, calls = Estimation(self._estimation().kept, Effort.SETTLE), self._calls()
        for site in sites:
            (omega,) = self._omegas([site], settled, calls)
            local(site.tensor).mul_(self.rescaling(omega, bound))

    def rescaling(self, omega: Tensor, bound: float) -> Tensor:
        return torch.where(omega > bound, (bound / omega) ** (0.5 if self._options.squared else 1), 1)
