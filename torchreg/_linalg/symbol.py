"""A certain bound on a convolution's symbol, its matrix at each frequency, over a grid of frequencies."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .convolution import tap_positions
from .operators import fixed_block

_CHUNK = 1 << 20  # entries that are held at once
_POWER_STEPS = 8
_MOST_CORRELATIONS = 1 << 26  # entries


class Symbol:
    """B(ω) = Σ K_t·exp(iω·t), for a real kernel as (groups, rows, columns, taps) with rows ≤ columns."""

    def __init__(self, kernel: Tensor, taps: Sequence[int]) -> None:
        self._kernel, self._positions = kernel, tap_positions(taps).to(kernel)
        groups, rows, _, count = kernel.shape
        self._correlations: Tensor | None = None
        if count <= 16 and count**2 * groups * rows**2 <= _MOST_CORRELATIONS:
            # B·Bᴴ = Σ_d C_d·exp(iω·d) over the differences d of taps, so no frequency needs a matrix product.
            by_tap = kernel.permute(3, 0, 1, 2).contiguous()
            first, second = torch.tril_indices(count, count).to(kernel.device)
            self._lags, slots = (self._positions[first] - self._positions[second]).unique(
                dim=0, return_inverse=True
            )
            halves = kernel.new_zeros(len(self._lags), groups, rows, rows)
            for s, t, slot in zip(first.tolist(), second.tolist(), slots.tolist(), strict=True):
                halves[slot].baddbmm_(by_tap[s], by_tap[t].mT, alpha=0.5 if s == t else 1)
            self._correlations = torch.stack([halves + halves.mT, halves - halves.mT])

    def _grams(self, frequencies: Tensor) -> Tensor:
        """B·Bᴴ for each frequency and group."""
        if self._correlations is None:
            angles = frequencies @ self._positions.T
            parts = (
                torch.einsum("ft,gmnt->fgmn", wave, self._kernel) for wave in (angles.cos(), angles.sin())
            )
            symbol = torch.complex(*parts)
            return (symbol @ symbol.mH).flatten(0, 1)
        angles, (even, odd) = frequencies @ self._lags.T, self._correlations
        gram = torch.complex(angles.cos() @ even.flatten(1), angles.sin() @ odd.flatten(1))
        return gram.view(-1, *even.shape[-2:])

    def _likely_peak(self, frequencies: Tensor) -> Tensor:
        """By a few steps of power iteration in float32. A wrong guess costs only time."""
        kernel = self._kernel.float().flatten(2)
        phases = torch.exp(1j * (frequencies @ self._positions.T).float())[:, None]
        x = fixed_block((len(kernel), len(frequencies), 1, kernel.shape[1]), torch.complex64, kernel.device)[
            :, :, 0
        ]
        for _ in range(_POWER_STEPS):
            image = (_times_real(x, kernel).unflatten(-1, self._kernel.shape[2:]) * phases).sum(
                -1, keepdim=True
            )
            x = _times_real((image * phases.conj()).flatten(-2), kernel.mT)
            x = x / (norms := torch.linalg.vector_norm(x, dim=-1, keepdim=True)).clamp_min(1e-30)
        return norms.amax((0, 2))

    def largest_norm(self, frequencies: Tensor, enough: float = math.inf) -> float:
        """It stops early on reaching `enough`."""
        frequencies = frequencies.to(self._kernel)
        if self._kernel.shape[1] >= 128 and len(frequencies) > 1:
            frequencies = frequencies[self._likely_peak(frequencies).argsort(descending=True)]
        per_chunk = max(1, _CHUNK // self._kernel[..., 0].numel())
        record = 0.0
        for part in filter(len, [frequencies[:1], *frequencies[1:].split(per_chunk)]):
            grams = self._grams(part)
            # A Cholesky factor of record·I − G proves that G is below it, at a fraction of eigvalsh's cost.
            while len(grams := grams[_reach(grams, record)]):
                # One at a time, since the new record may clear the others. Small ones are quicker together.
                batch = len(grams) if grams.shape[-1] < 32 else 1
                record = max(record, torch.linalg.eigvalsh(grams[:batch]).max().item())
                grams = grams[batch:]
            if record >= enough**2:
                break
        return math.sqrt(record)


def _reach(grams: Tensor, record: float) -> Tensor:
    gaps = -grams
    gaps.diagonal(dim1=-2, dim2=-1).add_(record)
    return torch.linalg.cholesky_ex(gaps).info > 0


def _times_real(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.complex(x.real.contiguous() @ matrices, x.imag.contiguous() @ matrices)
