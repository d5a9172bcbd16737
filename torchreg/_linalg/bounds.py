"""Upper bounds on operator norms, in float64 and from full eigendecompositions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._tensors import with_adjoint
from .convolution import Convolution, frequency_grid, tap_positions
from .operators import FiniteConvolution

_WRITTEN_OUT = 1024  # a convolution with at most this many inputs is written out as a matrix
_CHAIN_WIDTH = 2048  # the closed form for chains costs the cube of a layer's width
_CHUNK = 1 << 21  # entries of the symbol that are held at once


def matrix_norm(matrix: Tensor) -> float:
    matrix = matrix.double()
    return _top_root(matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix)


def _top_root(gram: Tensor) -> float:
    return math.sqrt(max(torch.linalg.eigvalsh(gram).max().item(), 0.0))


def chain_norms(matrices: Sequence[Tensor]) -> list[float]:
    """Factors whose product bounds dense layers joined by activations of slope in [0, 1].

    This is ECLipsE-Fast (Xu and Sivaranjani, 2024), with M rescaled at each layer so that nothing overflows.
    """
    factors = []
    root = None  # the Cholesky factor of M; None stands for the identity
    for index, matrix in enumerate(matrices):
        matrix = matrix.double()
        if root is not None:
            matrix = torch.linalg.solve_triangular(root, matrix.T, upper=False).T
        factors.append(matrix_norm(matrix))
        root = None
        if index + 1 < len(matrices) and len(matrix) <= _CHAIN_WIDTH and factors[-1] > 0:
            unit = matrix / factors[-1]
            root = torch.linalg.cholesky(2 * torch.eye(len(unit)).to(unit) - unit @ unit.T)
    return factors


def nonnegative_norm(affine: Callable[[Tensor], Tensor], shape: Sequence[int]) -> float:
    """For a matrix A with no negative entry and any positive x, σ² ≤ max (AᵀA·x)/x (Collatz and Wielandt)."""
    x = torch.ones(shape, dtype=torch.float64, device="cpu")
    offset, adjoint = with_adjoint(affine, 0 * x)
    for _ in range(8):
        image = adjoint(affine(x) - offset)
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
    sources = convolution.pad(
        torch.arange(math.prod(convolution.size)).double().reshape(1, 1, *convolution.size)
    )
    return math.sqrt(sources.long().flatten().bincount().max().item())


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
        return _circular_norm(convolution, weight, counts, offset=0.0)
    gain = padding_gain(convolution)
    if convolution.padding_mode != "zeros":
        padded = tuple(n + sum(sides) for n, sides in zip(convolution.size, convolution.padding, strict=True))
        convolution = replace(convolution, size=padded, padding=((0, 0),) * len(padded))
    # What wraps around meets only zeros, so it may as well change sign: that shifts the grid by a half.
    counts = _periods(convolution)
    shifted = _circular_norm(convolution, weight, counts, offset=0.5)
    return gain * min(shifted, _circular_norm(convolution, weight, counts, offset=0.0, enough=shifted))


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
    convolution: Convolution, weight: Tensor, counts: Sequence[int], offset: float, enough: float = math.inf
) -> float:
    """The largest norm of the symbol on a grid (Sedghi et al., 2019). It stops early on reaching `enough`."""
    kernel = convolution.polyphase(weight)
    counts = [count if taps > 1 else 1 for count, taps in zip(counts, convolution.taps, strict=True)]
    dilation = [d // math.gcd(s, d) for s, d in zip(convolution.stride, convolution.dilation, strict=True)]
    angles = (frequency_grid(counts, offset) * torch.tensor(dilation)) @ tap_positions(convolution.taps).T
    top = 0.0
    for part in angles.to(kernel).split(max(1, _CHUNK // kernel[..., 0].numel())):
        symbol = torch.complex(
            *(torch.einsum("ft,gmnt->fgmn", wave, kernel) for wave in (part.cos(), part.sin()))
        )
        gram = (symbol @ symbol.mH).flatten(0, 1)
        # A Cholesky factor of top²·I − G proves that G is below the record, at a fraction of eigvalsh's cost.
        above = torch.linalg.cholesky_ex(top**2 * torch.eye(gram.shape[-1]).to(gram) - gram).info > 0
        if above.any():
            top = max(top, _top_root(gram[above]))
        if top >= enough:
            break
    return top
