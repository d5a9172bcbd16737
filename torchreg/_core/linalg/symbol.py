"""A certain bound on a convolution's symbol, its matrix at each frequency, over a grid of frequencies.

Float32 rules out the frequencies that lie clearly below the peak, and float64 measures the few others.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .convolution import tap_positions
from .singular import is_below

_CHUNK = 1 << 19  # entries that are held at once
_MOST_CORRELATIONS = 1 << 26  # entries
_MARGIN = 1e-3  # about a thousand times what float32 rounds away


class Symbol:
    """B(ω) = Σ K_t·exp(iω·t), for a real kernel as (groups, rows, columns, taps) with rows ≤ columns."""

    def __init__(self, kernel: Tensor, taps: Sequence[int]) -> None:
        self._kernel, self._positions = kernel, tap_positions(taps).to(kernel)
        self.per_chunk = max(4, _CHUNK // kernel[..., 0].numel())

    def grams(self, frequencies: Tensor) -> Tensor:
        """B·Bᴴ, as (frequencies, groups, rows, rows)."""
        angles, taps = frequencies.to(self._kernel) @ self._positions.T, self._kernel.flatten(0, 2).T
        symbol = torch.complex(angles.cos() @ taps, angles.sin() @ taps).view(-1, *self._kernel.shape[:3])
        return symbol @ symbol.mH


class _Correlated(Symbol):
    """B·Bᴴ = Σ_d C_d·exp(iω·d) over the differences d of taps, so no frequency needs a matrix product."""

    def __init__(self, kernel: Tensor, taps: Sequence[int]) -> None:
        super().__init__(kernel, taps)
        groups, rows, _, count = kernel.shape
        by_tap = kernel.permute(3, 0, 1, 2).contiguous()
        first, second = torch.tril_indices(count, count).to(kernel.device)
        lags = self._positions[first] - self._positions[second]
        self._lags, slots = lags.unique(dim=0, return_inverse=True)
        halves = kernel.new_zeros(len(self._lags), groups, rows, rows)
        for s, t, slot in zip(first.tolist(), second.tolist(), slots.tolist(), strict=True):
            halves[slot].baddbmm_(by_tap[s], by_tap[t].mT, alpha=0.5 if s == t else 1)
        mirrored = halves.mT.contiguous()
        self._even, self._odd = halves + mirrored, halves.sub_(mirrored)

    def grams(self, frequencies: Tensor) -> Tensor:
        angles = frequencies.to(self._lags) @ self._lags.T
        gram = torch.complex(angles.cos() @ self._even.flatten(1), angles.sin() @ self._odd.flatten(1))
        return gram.view(-1, *self._even.shape[1:])


def lowest_peak(kernel: Tensor, taps: Sequence[int], grids: Sequence[Tensor]) -> float:
    """The symbol's largest norm on the grid where that is smallest, for a kernel in float64."""
    groups, rows, _, count = kernel.shape
    suspects = grids[0]
    longest_row = torch.linalg.vector_norm(kernel, dim=(2, 3)).max().item()
    if longest_row == 0:
        return 0.0
    if count > 1:
        pays = count <= 16 and count**2 * groups * rows**2 <= _MOST_CORRELATIONS
        rough = (_Correlated if pays else Symbol)((kernel / longest_row).float(), taps)
        searches = [_Search(rough, grid.to(kernel.device)) for grid in grids]
        # A peak only rises as its search goes on, so the other grids need not be searched to the end.
        while (lowest := min(searches, key=lambda search: search.peak)).advance():
            pass
        suspects = lowest.suspects()
    exact = Symbol(kernel, taps)
    squares = [torch.linalg.eigvalsh(exact.grams(part)).max() for part in suspects.split(exact.per_chunk)]
    return math.sqrt(max(squares).item())


class _Search:
    """For the largest eigenvalue of B·Bᴴ on one grid, where the kernel's longest row has length 1."""

    def __init__(self, symbol: Symbol, grid: Tensor) -> None:
        self._symbol, self._chunks = symbol, _growing_chunks(grid, symbol.per_chunk)
        self._measured: list[tuple[Tensor, Tensor]] = []  # frequencies, and their largest eigenvalues
        self.peak = 0.0

    def advance(self) -> bool:
        """Takes some more frequencies, if any are left."""
        if (frequencies := next(self._chunks, None)) is None:
            return False
        if self._measured:
            frequencies = frequencies[~is_below(self._symbol.grams(frequencies), self._floor()).all(1)]
        if len(frequencies):
            values = torch.linalg.eigvalsh(self._symbol.grams(frequencies)).amax((1, 2))
            self._measured.append((frequencies, values))
            self.peak = max(self.peak, values.max().item())
        return True

    def _floor(self) -> float:
        return self.peak - _MARGIN * max(self.peak, 1.0)

    def suspects(self) -> Tensor:
        """The frequencies that rounding may have put below the peak."""
        return torch.cat([own[values >= self._floor()] for own, values in self._measured])


def _growing_chunks(grid: Tensor, most: int) -> Iterator[Tensor]:
    """In a shuffled order, a chunk half as long as all before it seldom holds a new peak."""
    order = torch.randperm(len(grid), generator=torch.Generator().manual_seed(0), device="cpu")
    start = 0
    while start < len(grid):
        size = min(max(1, start // 2), most)
        yield grid[order[start : start + size]]
        start += size
