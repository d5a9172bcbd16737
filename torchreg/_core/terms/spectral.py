"""The term of each layer's spectral norm."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ..kernels.batching import spans
from ..linalg.balls import rescaling
from ..linalg.convolution import Convolution
from ..linalg.effort import Effort
from ..linalg.operators import Estimate, Matrix, Operator, UnboundedConvolution, operator_of
from ..linalg.power import estimate, spectral_norms
from ..model.layouts import CONVOLUTIONS, DENSE
from ..model.sites import Site, Sites
from ..model.stock import refuse_own_forward, refuse_stack
from ..tensors import (
    Scalar,
    add_scaled_,
    add_up,
    eagerly,
    full_precision,
    gather,
    is_sharded,
    local,
    shard_like,
    upcast,
)
from .memory import Estimation

Calls = Mapping[nn.Module, Sequence[Convolution]]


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

    def norms(self, sites: Sites) -> list[Tensor]:
        return [omega.sqrt() if self._options.squared else omega for omega in self.omegas(sites)]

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
        refuse_stack(site, "SpectralNorm")
        if self._options.conv == "operator":
            refuse_own_forward(site)
        name, layer, tensor = site.name, site.layer, upcast(gather(site.tensor))
        if tensor.ndim < 2 or (layer is None and not 3 <= tensor.ndim <= 5):
            return {name: Matrix(DENSE.to_rows(tensor))}
        if self._options.conv == "reshape" or not (layer is None or isinstance(layer, CONVOLUTIONS)):
            return {name: Matrix(site.to_rows(tensor) if tensor.ndim > 2 else tensor)}
        if layer is None:
            return {name: operator_of(tensor, Convolution.of(tensor.shape[2:]))}
        sized = {f"{name}@{i}": operator_of(tensor, call) for i, call in enumerate(calls.get(layer, ()))}
        return sized or {name: operator_of(tensor, Convolution.of_layer(layer))}

    def add_gradient(self, sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        """∇σ has a low rank, so for most layers it is added without autograd."""
        calls = self._calls()
        direct: dict[str, tuple[Operator, Site, Tensor]] = {}
        others = []
        for site, target in zip(sites, targets, strict=True):
            if (operator := self._direct_operator(site, calls)) is None:
                others.append((site, target))
            else:
                direct[site.name] = operator, site, target
        for span in spans([target for _, target in others]) if others else ():
            self._add_by_autograd(others[span], scale, calls)
        operators = {name: operator for name, (operator, *_) in direct.items()}
        estimates = estimate(operators, *self._estimation(), self._options.iterations)
        for (operator, site, target), found in zip(direct.values(), estimates, strict=True):
            factor = site.strength * scale
            if isinstance(operator, UnboundedConvolution):
                self._add_peak(operator, found, target, factor)
            elif isinstance(operator, Matrix):
                left, alpha = self._scaled(found.left, found.sigma, factor)
                rows, columns = (found.right, left) if operator.flipped else (left, found.right)
                rows = rows.view(-1, *[1] * (target.ndim - 1))
                target.addcmul_(rows, columns.view(target.shape[1:]), value=alpha)

    def _scaled(self, vector: Tensor, sigma: Tensor, factor: Scalar) -> tuple[Tensor, float]:
        """factor · dΩ/dσ · vector, as a tensor and a number that the next operation takes for free."""
        vector, slope = (vector * sigma, 2.0) if self._options.squared else (vector, 1.0)
        return (vector * factor, slope) if isinstance(factor, Tensor) else (vector, slope * factor)

    def _add_peak(self, layer: UnboundedConvolution, found: Estimate, target: Tensor, factor: Scalar) -> None:
        (rows, alpha), columns = self._scaled(found.left[0], found.sigma, factor), found.right[0]
        is_as_stored = layer.weight.shape[1] == len(target) and max(layer.convolution.phases) == 1
        if is_as_stored and target.is_contiguous() and target.dtype == rows.dtype:
            target.view(len(target), -1).addmm_(rows.T, columns, alpha=alpha)
        else:
            kernel = (rows.T @ columns).view(layer.weight.shape)
            target.add_(layer.convolution.from_polyphase(kernel, target.shape), alpha=alpha)

    def _direct_operator(self, site: Site, calls: Calls) -> Operator | None:
        """For a dense layer, or a convolution without groups on an unbounded input."""
        tensor, layout = site.tensor, site.layout
        if is_sharded(tensor) or tensor.is_complex() or tensor.ndim < 2 or site.layer in calls:
            return None
        is_grouped = layout.groups > 1 and self._options.conv == "operator"
        if tensor.ndim > 2 and (layout.inputs_first or is_grouped):
            return None
        return self._operators(site, calls)[site.name]

    def _add_by_autograd(self, pairs: list[tuple[Site, Tensor]], scale: Scalar, calls: Calls) -> None:
        """Several layers at once, so that they share the iteration's small algebra."""
        leaves = [site.holding(upcast(gather(site.tensor)).detach().requires_grad_()) for site, _ in pairs]
        with torch.enable_grad():
            omegas = self._omegas(leaves, self._estimation(), calls)
        gradients = torch.autograd.grad(omegas, [leaf.tensor for leaf in leaves])
        for (site, target), gradient in zip(pairs, gradients, strict=True):
            add_scaled_(target, shard_like(gradient, target), site.strength * scale)

    def project(self, sites: Sites, bound: float) -> None:
        settled, calls = Estimation(self._estimation().kept, Effort.SETTLE), self._calls()
        for site in sites:
            (omega,) = self._omegas([site], settled, calls)
            local(site.tensor).mul_(rescaling(omega, bound, 2 if self._options.squared else 1))
