"""The spectral norm of each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_choice, check_count, check_shape
from .._kernels.batching import spans
from .._linalg.convolution import Convolution
from .._linalg.layouts import CONVOLUTIONS, stores_inputs_first, to_rows
from .._linalg.operators import Matrix, Operator, operator_of
from .._linalg.power import estimate, spectral_norms
from .._memory import Effort, Memory, effort_for, estimating
from .._models import run_example, runnable, twin
from .._penalty import Resolved, WeightPenalty
from .._selection import Patterns, Weight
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


class SpectralNorm(WeightPenalty):
    """λ·Σ σ² over layers, where σ is the most that a layer can stretch its input.

    Args:
        squared: False penalises σ.
        conv: "operator" is a convolution's true norm. "reshape" is its flattened kernel's, as in PyTorch.
        input_shape: One example's shape, to measure each convolution at its real size and with its
            padding. Without it, the input is taken as unbounded.
        iterations: Power iterations per training call. The first call, and any in eval mode or
            without grad, converge.

    >>> layer = nn.Conv2d(1, 1, 3, padding=1)
    >>> _ = nn.init.ones_(layer.weight)
    >>> for options in ({}, {"input_shape": (1, 8, 8)}, {"conv": "reshape"}):
    ...     print(round(SpectralNorm(squared=False, **options)(layer).item(), 3))
    9.0
    8.291
    3.0
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        squared: bool = True,
        conv: str = "operator",
        input_shape: Sequence[int] | None = None,
        iterations: int = 1,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self.squared = squared
        self.conv = check_choice("conv", conv, ("operator", "reshape"))
        self.input_shape = None if input_shape is None else check_shape(input_shape)
        self.iterations = check_count("iterations", iterations)
        self._traces = Memory()
        if conv == "reshape" and input_shape is not None:
            raise ValueError(
                'A flattened kernel has no input size. Leave out input_shape, or use conv="operator".'
            )

    def value(self, weight: Tensor) -> Tensor:
        """A tensor of three to five dimensions is taken as the kernel of a convolution with stride 1."""
        with estimating(Effort.FRESH):
            return self._omegas([weight], [Weight("", None, weight)])[0]

    def project(self, weight: Tensor, bound: float) -> Tensor:
        """Rescales the whole tensor, which is cheaper than the nearest point and keeps its directions."""
        return weight * self._rescaling(self.value(weight), bound)

    def _rescaling(self, omega: Tensor, bound: float) -> Tensor:
        return torch.where(omega > bound, (bound / omega) ** (0.5 if self.squared else 1), 1)

    def _total(self, model: Resolved, weights: Sequence[Weight]) -> Tensor:
        if not self._keeps(SpectralNorm, "value"):
            return super()._total(model, weights)
        return add_up(self._omegas(model, weights))

    @eagerly
    def _omegas(self, model: Resolved, weights: Sequence[Weight]) -> list[Tensor]:
        if not weights:
            return []
        kept, effort = self._memory.of(model), effort_for(self, model)
        with full_precision(weights[0].tensor.device):
            uses = [self._operators(model, weight) for weight in weights]
            operators = {name: op for use in uses for name, op in use.items()}
            norms = dict(
                zip(operators, spectral_norms(operators, kept, effort, self.iterations), strict=True)
            )
        sigmas = [torch.stack([norms[name] for name in use]).amax() for use in uses]
        return [sigma.square() for sigma in sigmas] if self.squared else sigmas

    def _operators(self, model: Resolved, weight: Weight) -> dict[str, Operator]:
        """One operator for each input size that the layer meets."""
        name, layer, tensor = weight.name, weight.module, widen(whole(weight.tensor))
        if tensor.ndim < 2 or (layer is None and not 3 <= tensor.ndim <= 5):
            return {name: Matrix(to_rows(tensor))}
        if self.conv == "reshape" or not (layer is None or isinstance(layer, CONVOLUTIONS)):
            return {name: Matrix(to_rows(tensor, layer) if tensor.ndim > 2 else tensor)}
        if layer is None:
            return {name: operator_of(tensor, Convolution.of(tensor.shape[2:]))}
        unbounded = Convolution.of_layer(layer)
        calls = self._calls(model).get(layer, []) if self.input_shape else []
        sized = {f"{name}@{i}": operator_of(tensor, unbounded.between(*call)) for i, call in enumerate(calls)}
        return sized or {name: operator_of(tensor, unbounded)}

    def _calls(self, model: Resolved) -> dict[nn.Module, list[Any]]:
        """The input and output shapes of each convolution's calls."""
        assert self.input_shape is not None
        cache = self._traces.of(model)
        layers = [m for m in getattr(model, "modules", list)() if isinstance(m, CONVOLUTIONS)]
        signature = self.input_shape, [(id(m), m.stride, m.padding, m.dilation) for m in layers]
        if cache.get("signature") != signature:
            copy = twin(runnable(model, "SpectralNorm(input_shape=...)"))
            calls: dict[nn.Module, set[Any]] = {
                m: set() for m in copy.modules() if isinstance(m, CONVOLUTIONS)
            }
            for layer in calls:
                layer.register_forward_hook(
                    lambda m, args, kwargs, out: calls[m].add(
                        ((*args, *kwargs.values())[0].shape, out.shape)
                    ),
                    with_kwargs=True,
                    prepend=True,
                )
            run_example(copy, self.input_shape)
            cache.update(signature=signature, calls=[sorted(shapes) for shapes in calls.values()])
        return dict(zip(layers, cache["calls"], strict=True))

    def _check(self, model: Resolved) -> None:
        if self.input_shape:
            self._calls(model)

    def _add_gradient(
        self, model: Resolved, weights: Sequence[Weight], targets: Sequence[Tensor], scale: Scalar
    ) -> None:
        """For a matrix, ∇σ = u·vᵀ is added in place, with no autograd graph and no full-sized temporary."""
        matrices: dict[str, Matrix] = {}
        destinations, others = [], []
        for weight, target in zip(weights, targets, strict=True):
            if self._is_plain_matrix(weight):
                matrices[weight.name] = Matrix(to_rows(widen(weight.tensor)))
                destinations.append(target)
            else:
                others.append((weight, target))
        for span in spans([target for _, target in others]) if others else ():
            self._add_by_autograd(model, others[span], scale)
        with full_precision(targets[0].device):
            estimates = estimate(matrices, self._memory.of(model), effort_for(self, model), self.iterations)
        for matrix, found, target in zip(matrices.values(), estimates, destinations, strict=True):
            left = found.left * (found.sigma * (2 * scale) if self.squared else scale)
            rows, columns = (found.right, left) if matrix.flipped else (left, found.right)
            target.addcmul_(rows.view(-1, *[1] * (target.ndim - 1)), columns.view(target.shape[1:]))

    def _add_by_autograd(self, model: Resolved, pairs: list[tuple[Weight, Tensor]], scale: Scalar) -> None:
        """Several layers at once, so that they share the iteration's small algebra."""
        weights = [w._replace(tensor=self._part(w.tensor).detach().requires_grad_()) for w, _ in pairs]
        with torch.enable_grad():
            value = self._total(model, weights)
        gradients = torch.autograd.grad(value, [weight.tensor for weight in weights])
        for (_, target), gradient in zip(pairs, gradients, strict=True):
            add_scaled_(target, shard_like(gradient, target), scale)

    def _is_plain_matrix(self, weight: Weight) -> bool:
        _, layer, tensor = weight
        if (
            is_sharded(tensor)
            or tensor.is_complex()
            or tensor.ndim < 2
            or not self._keeps(SpectralNorm, "value")
        ):
            return False
        if tensor.ndim == 2:
            return True
        pointwise = (
            getattr(layer, "groups", 0) == 1 and tensor.shape[2:].numel() == 1 and not self.input_shape
        )
        return not stores_inputs_first(layer) and (self.conv == "reshape" or pointwise)

    def _project(self, model: Resolved, weights: Sequence[Weight], bound: float, per: str) -> None:
        if not self._keeps(SpectralNorm, "project"):
            super()._project(model, weights, bound, per)
            return
        with estimating(Effort.SETTLE):
            for weight in weights:
                local(weight.tensor).mul_(self._rescaling(self._omegas(model, [weight])[0], bound))

    def _options(self) -> dict[str, object]:
        options = {"squared": self.squared, "conv": self.conv, "input_shape": self.input_shape}
        defaults = {"squared": True, "conv": "operator", "input_shape": None, "iterations": 1}
        return {k: v for k, v in (options | {"iterations": self.iterations}).items() if v != defaults[k]}
