"""Layers as linear maps, in the form that power iteration needs.

Vectors are rows. An operator maps a block `x` of shape (..., k, size) to z = x·B, and back to y = z·Bᴴ.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import fixed_noise, under_transform, with_adjoint
from .convolution import Convolution, frequency_grid, tap_positions

State = dict[str, Tensor]


class Estimate(NamedTuple):
    """σ and its singular vectors, for each matrix of an operator's batch."""

    sigma: Tensor
    left: Tensor
    right: Tensor
    state: State  # the one that it was measured in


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
    def pairing(self, left: Tensor, right: Tensor, state: State) -> Tensor:
        """left·B·rightᴴ, which is σ at the top singular vectors, as a function of the weight."""

    def top(self, found: Estimate) -> Estimate:
        """What `pairing` needs of an iteration's result. Its first axis is over the joined operators."""
        return found

    def climb(self, left: Tensor, right: Tensor, state: State) -> State:
        """The updates to whatever the state holds besides the vectors."""
        return {}


def _block_shape(size: int, width: int) -> tuple[int, int]:
    # A spectral penalty flattens the spectrum, and one vector then loses track of the top.
    return (size if size <= 2 * width else width), size


@lru_cache(maxsize=64)
def _gaussian_rows(shape: tuple[int, int]) -> Tensor:
    return torch.linalg.qr(fixed_noise(shape[::-1], dtype=torch.float64)).Q.T.contiguous()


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

    def pairing(self, left: Tensor, right: Tensor, state: State) -> Tensor:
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

    def pairing(self, left: Tensor, right: Tensor, state: State) -> Tensor:
        return (self._apply(left, self.weight) * right.conj()).real.sum()


class UnboundedConvolution(Operator):
    """A convolution on an endless input: the largest norm of its symbol, a small matrix per frequency.

    Probes start on a coarse grid of frequencies, and each climbs towards the peak near its own grid point.
    """

    direct_size = 32
    tolerance = 1e-3
    _phases_at: Tensor | None = None

    def __init__(self, convolution: Convolution, weight: Tensor) -> None:
        self.convolution, self.weight = convolution, convolution.polyphase(weight)
        self._kernels = [self.weight.detach().flatten(2)]
        constants = _probe_layout.__wrapped__ if under_transform() else _probe_layout
        layout = constants(tuple(convolution.taps), weight.dtype, weight.device)
        self.grid, self.lowest, self.highest, self.positions, self.strides, self.one = layout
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

    def _phases(self, state: State) -> tuple[Tensor, Tensor]:
        """Of each probe and tap, and their conjugates. An iteration asks for them several times."""
        if self._phases_at is not state["frequencies"]:
            self._phases_at = state["frequencies"]
            phases = torch.polar(self.one, self._phases_at @ self.positions.T)
            self._last_phases = phases, phases.conj().resolve_conj()
        return self._last_phases

    def _per_tap(self, x: Tensor) -> Tensor:
        return _real_product(x, self._kernels).unflatten(-1, self.weight.shape[2:])

    def gram(self, x: Tensor, state: State) -> tuple[Tensor, Tensor]:
        phases, conjugates = (each[:, :, None, None] for each in self._phases(state))
        z = (self._per_tap(x) * phases).sum(-1)
        spread = (z[..., None] * conjugates).flatten(-2)
        return z, _real_product(spread, [kernel.mT for kernel in self._kernels])

    def pairing(self, left: Tensor, right: Tensor, state: State) -> Tensor:
        kernel = self.weight[state["probe"][0] // len(self.grid)] if len(self.weight) > 1 else self.weight
        return ((left[0] @ kernel.reshape(left.shape[-1], -1)) * right[0]).sum()

    def top(self, found: Estimate) -> Estimate:
        """Each layer's best probe. ∇σ by its group's kernel is leftᵀ·right, of rank 2."""
        layers = len(self._kernels)
        sigma, best = found.sigma.reshape(layers, -1).max(1, keepdim=True)

        def at_best(tensor: Tensor) -> Tensor:
            rows = tensor.reshape(layers, -1, tensor.shape[-1])
            return rows.gather(1, best[..., None].expand(-1, 1, rows.shape[-1]))

        left, right, conjugates = map(at_best, (found.left, found.right, self._phases(found.state)[1]))
        columns = (right.mT * conjugates).flatten(1)
        rows, columns = (torch.view_as_real(each).mT for each in (left[:, 0], columns))
        return Estimate(sigma, rows, columns, {"probe": best})

    def climb(self, left: Tensor, right: Tensor, state: State) -> State:
        """One gradient step on ln|left·B(ω)·rightᴴ|, short enough not to overshoot a peak."""
        terms = (right.conj() @ self._per_tap(left)[:, :, 0])[:, :, 0] * self._phases(state)[0]
        shares = (terms / terms.sum(-1, keepdim=True)).imag.nan_to_num(0.0, 0.0, 0.0)
        frequencies = state["frequencies"]
        moved = frequencies.baddbmm(shares, self.strides.expand(len(shares), -1, -1))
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
        constants = grid, grid - reach, grid + reach, positions, -positions / curvature, torch.ones(())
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
