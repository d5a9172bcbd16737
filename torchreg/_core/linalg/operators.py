"""Layers as linear maps, in the form that power iteration needs.

Vectors are rows. An operator maps a block `x` of shape (..., k, size) to z = x·B, and back to y = z·Bᴴ.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..tensors import under_transform, with_adjoint
from .convolution import Convolution, frequency_grid, tap_positions

State = dict[str, Tensor]


class Operator(ABC):
    weight: Tensor  # differentiable; the iteration works on a detached view
    block_shape: tuple[int, ...]
    direct_size = 128  # up to here, one eigendecomposition is cheaper than iterating
    tolerance = 1e-6
    likeness: Hashable = None  # operators that share one, other than None, can be joined
    workspace = 0  # the elements of its largest temporary, which joining adds up

    def joined(self, others: Sequence["Operator"]) -> "Operator":
        """One operator whose batch is this one's followed by the others', without a copy of any weight."""
        raise NotImplementedError

    def start(self) -> State:
        return {"vectors": fixed_block(self.block_shape, self.weight.dtype, self.weight.device)}

    @abstractmethod
    def gram(self, x: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """z and y."""

    @abstractmethod
    def pairing(self, left: Tensor, right: Tensor, sigma: Tensor, state: State) -> Tensor:
        """left·B·rightᴴ, which is σ at the top singular vectors, as a function of the weight."""

    def climb(self, left: Tensor, right: Tensor, state: State) -> State:
        """The updates to whatever the state holds besides the vectors."""
        return {}


def _block_shape(size: int, width: int) -> tuple[int, int]:
    # A spectral penalty flattens the spectrum, and one vector then loses track of the top.
    return (size if size <= 2 * width else width), size


@lru_cache(maxsize=64)
def _gaussian_rows(shape: tuple[int, int]) -> Tensor:
    # A private generator: replicas must agree, and the user's random stream must not move.
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(shape[::-1], generator=generator, dtype=torch.float64, device="cpu")
    return torch.linalg.qr(noise).Q.T.contiguous()


def fixed_block(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Orthonormal rows that are the same in every process."""
    cacheable = shape[-1] <= 8192 and not under_transform() and not torch.is_inference_mode_enabled()
    rows = (_gaussian_rows if cacheable else _gaussian_rows.__wrapped__)(shape[-2:])  # type: ignore[arg-type]
    return rows.to(dtype).to(device, non_blocking=True).expand(shape)


class Matrix(Operator):
    def __init__(self, matrix: Tensor) -> None:
        self.flipped = matrix.shape[0] > matrix.shape[1]
        self.weight = matrix.T if self.flipped else matrix
        # On a small matrix, a wider block costs next to nothing.
        self.block_shape = _block_shape(len(self.weight), 16 if matrix.numel() <= 1 << 14 else 8)

    def gram(self, x: Tensor, state: State) -> tuple[Tensor, Tensor]:
        matrix = self.weight.detach()
        z = torch.matmul(x, matrix)
        return z, torch.matmul(z, matrix.mH)

    def pairing(self, left: Tensor, right: Tensor, sigma: Tensor, state: State) -> Tensor:
        return (left @ self.weight @ right.mH).real.sum()


class FiniteConvolution(Operator):
    """A convolution at one input size, padding included."""

    tolerance = 1e-4  # the top of its spectrum is a dense cluster

    def __init__(self, convolution: Convolution, weight: Tensor) -> None:
        self.convolution, self.weight = convolution, weight
        self.input_shape = convolution.input_shape(weight)
        self.block_shape = _block_shape(math.prod(self.input_shape), 8)

    def _apply(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.convolution(x.reshape(-1, *self.input_shape), weight).flatten(1)

    def gram(self, x: Tensor, state: State) -> tuple[Tensor, Tensor]:
        z, adjoint = with_adjoint(self._apply, x, self.weight.detach())
        return z, adjoint(z)

    def pairing(self, left: Tensor, right: Tensor, sigma: Tensor, state: State) -> Tensor:
        return (self._apply(left, self.weight) * right.conj()).real.sum()


class UnboundedConvolution(Operator):
    """A convolution on an endless input: the largest norm of its symbol, a small matrix per frequency.

    Probes start on a coarse grid of frequencies, and each climbs towards the peak near its own grid point.
    """

    direct_size = 32
    tolerance = 1e-3

    def __init__(self, convolution: Convolution, weight: Tensor) -> None:
        self.convolution, self.weight = convolution, convolution.polyphase(weight)
        self._kernels = [self.weight.detach().flatten(2)]
        constants = _probe_layout.__wrapped__ if under_transform() else _probe_layout
        layout = constants(tuple(convolution.taps), weight.dtype, weight.device)
        self.grid, self.lowest, self.highest, self.positions, self.backwards, self.curvature, self.one = (
            layout
        )
        self.block_shape = (len(self.weight), len(self.grid), *_block_shape(self.weight.shape[1], 4))
        self.likeness = self.weight.shape, tuple(convolution.taps)
        self.workspace = math.prod(self.block_shape[:-1]) * max(self.weight.shape[1:3]) * len(self.positions)

    def joined(self, others: Sequence[Operator]) -> Operator:
        together = copy.copy(self)
        together._kernels = [other.weight.detach().flatten(2) for other in (self, *others)]
        return together

    def start(self) -> State:
        vectors = fixed_block(self.block_shape, self.weight.dtype.to_complex(), self.weight.device)
        return {"vectors": vectors, "frequencies": self.grid.expand(len(self.weight), -1, -1)}

    def _phases(self, state: State) -> Tensor:
        return torch.polar(self.one, state["frequencies"] @ self.positions.T)[:, :, None, None]

    def _per_tap(self, x: Tensor) -> Tensor:
        return _real_product(x, self._kernels).unflatten(-1, self.weight.shape[2:])

    def gram(self, x: Tensor, state: State) -> tuple[Tensor, Tensor]:
        phases = self._phases(state)
        z = (self._per_tap(x) * phases).sum(-1)
        return z, _real_product(
            (z[..., None] * phases.conj()).flatten(-2), [kernel.mT for kernel in self._kernels]
        )

    def pairing(self, left: Tensor, right: Tensor, sigma: Tensor, state: State) -> Tensor:
        best, _, rows, columns = self.slope(left, right, sigma, state)
        kernel = self.weight[best // len(self.grid)] if len(self.weight) > 1 else self.weight
        return ((rows @ kernel.reshape(rows.shape[1], -1)) * columns).sum()

    def slope(self, left: Tensor, right: Tensor, sigma: Tensor, state: State) -> tuple[Tensor, ...]:
        """The best probe, its σ, and ∇σ by its group's kernel as rowsᵀ·columns, of rank 2."""
        largest, best = sigma.flatten().max(0, keepdim=True)
        left, right, frequency = (
            t.flatten(0, 1)[best].flatten() for t in (left, right, state["frequencies"])
        )
        columns = right[:, None] * torch.polar(self.one, self.backwards @ frequency)
        return (
            best,
            largest,
            torch.view_as_real(left.resolve_conj()).T,
            torch.view_as_real(columns.flatten()).T,
        )

    def climb(self, left: Tensor, right: Tensor, state: State) -> State:
        """One gradient step on ln|left·B(ω)·rightᴴ|, short enough not to overshoot a peak."""
        per_tap = (self._per_tap(left) * right.conj()[..., None])[:, :, 0].sum(-2)
        terms = per_tap * self._phases(state)[:, :, 0, 0]
        slope = (terms / terms.sum(-1, keepdim=True)).imag @ self.backwards
        moved = state["frequencies"].addcdiv(slope.nan_to_num(0.0, 0.0, 0.0), self.curvature)
        return {"frequencies": moved.clamp(self.lowest, self.highest)}


@lru_cache(maxsize=64)
def _probe_layout(taps: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    with torch.inference_mode(False), torch.device("cpu"):
        counts = [2 * count if count > 1 else 1 for count in taps]
        # Neighbouring ranges overlap, because symmetry pins the probes at 0 and π in place.
        reach = torch.tensor([1.5 * math.pi / count for count in counts])
        axes = sum(count > 1 for count in taps)
        curvature = torch.tensor([max(axes, 1) * max(count - 1, 1) ** 2 / 4 for count in taps])
        grid, positions = frequency_grid(counts), tap_positions(taps)
        constants = grid, grid - reach, grid + reach, positions, -positions, curvature, torch.ones(())
        return [constant.to(dtype).to(device) for constant in constants]


def _real_product(x: Tensor, matrices: list[Tensor]) -> Tensor:
    """Complex (groups, probes, k, m) times real (groups, m, n), whose groups are spread over a list."""
    parts = torch.stack([x.real, x.imag], dim=1)
    products = list(map(torch.matmul, parts.flatten(1, 3).chunk(len(matrices)), matrices))
    product = (products[0] if len(products) == 1 else torch.cat(products)).unflatten(1, parts.shape[1:4])
    return torch.complex(product[:, 0], product[:, 1])


def operator_of(weight: Tensor, convolution: Convolution | None) -> Operator:
    if convolution is None:
        return Matrix(weight)
    if convolution.size is not None:
        return FiniteConvolution(convolution, weight)
    if convolution.groups == 1 and max(convolution.taps) == 1:
        return Matrix(weight.flatten(1))
    return UnboundedConvolution(convolution, weight)
