"""Upper bounds on operator norms, from eigendecompositions and Cholesky factors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..tensors import fixed_noise, with_adjoint
from .convolution import Convolution, frequency_grid
from .operators import FiniteConvolution, fixed_block
from .singular import is_below
from .symbol import lowest_peak

_WRITTEN_OUT = 1024  # a convolution with at most this many inputs is written out as a matrix
_LARGE = 2048
_BLOCK = 256


def matrix_norm(matrix: Tensor) -> float:
    return _top_root(_gram(matrix if len(matrix) <= matrix.shape[1] else matrix.T))


def _gram(rows: Tensor) -> Tensor:
    """rows @ rows.T in float64, at about half the work for a large matrix, and with no copy of it."""
    gram = rows.new_zeros(len(rows), len(rows), dtype=torch.float64)
    for columns in rows.split(_BLOCK * 2, dim=1):
        columns = columns.double()
        for start in range(0, len(rows), _BLOCK):
            gram[start : start + _BLOCK, start:].addmm_(columns[start : start + _BLOCK], columns[start:].T)
    for stop in range(_BLOCK, len(rows), _BLOCK):
        gram[stop:, stop - _BLOCK : stop] = gram[stop - _BLOCK : stop, stop:].T
    return gram


def _top_root(gram: Tensor) -> float:
    if len(gram) >= _LARGE:
        # Lanczos iteration proposes a value, and a Cholesky factor proves it, at a tenth of eigvalsh's cost.
        proposal = _largest_ritz_value(gram) * (1 + 1e-7)
        if is_below(gram.clone(), proposal):
            return math.sqrt(proposal)
    return math.sqrt(max(torch.linalg.eigvalsh(gram).max().item(), 0.0))


def _largest_ritz_value(gram: Tensor) -> float:
    """Float32 finds the vector. Its error counts only squared in the value."""
    rough = (gram / gram.diagonal().max().clamp_min(1e-300)).float()
    basis, images = fixed_block((8, len(gram)), rough.dtype, gram.device), rough[:0]
    for _ in range(60):
        images = torch.cat([images, torch.matmul(basis[-8:], rough.T)])
        values, vectors = torch.linalg.eigh((images @ basis.T).double())
        top = vectors[:, -1].float()
        vector = top @ basis
        if (top @ images - values[-1] * vector).norm() <= 1e-5 * values[-1]:
            break
        new = images[-8:]
        for _ in range(2):  # twice, or rounding leaves the rows askew
            new = torch.linalg.qr((new - new @ basis.T @ basis).T).Q.T
        basis = torch.cat([basis, new])
    vector = vector.double()
    return (vector @ gram @ vector / (vector @ vector)).item()


def nonnegative_norm(affine: Callable[[Tensor], Tensor], shape: Sequence[int]) -> float | None:
    """For a map with no negative entry, or None if its backward pass is not its transpose."""
    x = fixed_noise(shape, dtype=torch.float64)
    offset, adjoint = with_adjoint(affine, 0 * x)
    image = affine(x) - offset
    if not torch.isclose(image.square().sum(), (x * adjoint(image)).sum(), rtol=1e-6, atol=0):
        return None
    return collatz_norm(lambda x: adjoint(affine(x) - offset), shape)


def collatz_norm(gram: Callable[[Tensor], Tensor], shape: Sequence[int]) -> float:
    """For a matrix A with no negative entry and any positive x, σ² ≤ max (AᵀA·x)/x (Collatz and Wielandt)."""
    x = torch.ones(shape, dtype=torch.float64, device="cpu")
    for _ in range(8):
        image = gram(x)
        ratio = (image / x).where(x > 0, 0).max().item()  # x is 0 only at inputs that A never reads
        x = image / (ratio or 1)
    return math.sqrt(ratio)


def is_written_out(convolution: Convolution, weight: Tensor) -> bool:
    return max(convolution.kernel) > 1 and math.prod(convolution.input_shape(weight)) <= _WRITTEN_OUT


def padding_gain(convolution: Convolution) -> float:
    """A bound on how far the padding can raise the norm above the unbounded input's."""
    if convolution.padding_mode == "zeros" or _wraps_exactly(convolution):
        return 1.0
    assert convolution.size is not None
    positions = torch.arange(math.prod(convolution.size)).double().reshape(1, 1, *convolution.size)
    return math.sqrt(convolution.pad(positions).long().flatten().bincount().max().item())


def _wraps_exactly(convolution: Convolution) -> bool:
    assert convolution.size is not None and convolution.output_size is not None
    axes = zip(convolution.size, convolution.output_size, convolution.stride, strict=True)
    return convolution.padding_mode == "circular" and all(n % s == 0 and out <= n // s for n, out, s in axes)


def convolution_norm(convolution: Convolution, weight: Tensor) -> float:
    """Exact on small inputs. Otherwise, the norm of a circular convolution that contains this one."""
    weight = weight.double()
    assert convolution.size is not None and convolution.output_size is not None
    if is_written_out(convolution, weight):
        operator = FiniteConvolution(convolution, weight)
        identity = torch.eye(operator.block_shape[-1]).to(weight)
        return _top_root(torch.cat([operator.gram(rows, {})[1] for rows in identity.split(128)]))
    if _wraps_exactly(convolution):
        counts = [n // s for n, s in zip(convolution.size, convolution.stride, strict=True)]
        return _circular_norm(convolution, weight, counts, offsets=[0.0])
    gain = padding_gain(convolution)
    if convolution.padding_mode != "zeros":
        padded = tuple(n + sum(sides) for n, sides in zip(convolution.size, convolution.padding, strict=True))
        convolution = replace(convolution, size=padded, padding=((0, 0),) * len(padded))
    # What wraps around meets only zeros, so it may as well change sign: that shifts the grid by a half.
    return gain * _circular_norm(convolution, weight, _periods(convolution), offsets=[0.5, 0.0])


def _periods(convolution: Convolution) -> list[int]:
    """Outputs per period of the shortest circular convolution in which no window wraps onto real input."""
    assert convolution.size is not None and convolution.output_size is not None
    sizes = (convolution.size, convolution.output_size)
    wide, narrow = sizes[::-1] if convolution.transposed else sizes
    axes = zip(wide, narrow, convolution.stride, convolution.spans, convolution.padding, strict=True)
    return [
        max(out, math.ceil(max(n + before, (out - 1) * stride + span - before) / stride))
        for n, out, stride, span, (before, _) in axes
    ]


def _circular_norm(
    convolution: Convolution, weight: Tensor, counts: Sequence[int], offsets: Sequence[float]
) -> float:
    """The largest norm of the symbol on a grid (Sedghi et al., 2019). It takes the best of the offsets."""
    counts = [count if taps > 1 else 1 for count, taps in zip(counts, convolution.taps, strict=True)]
    dilation = [d // math.gcd(s, d) for s, d in zip(convolution.stride, convolution.dilation, strict=True)]
    grids = [frequency_grid(counts, offset) * torch.tensor(dilation) for offset in offsets]
    return lowest_peak(convolution.polyphase(weight), convolution.taps, grids)
