"""Dense layers that are joined by activations of slope in [0, 1].

This is ECLipsE-Fast (Xu and Sivaranjani, 2024), with M rescaled at each layer so that nothing overflows:
G = W·M⁻¹·Wᵀ, the layer's factor is the root of G's top eigenvalue λ, and the next M is 2·I − G/λ.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .bounds import matrix_norm

_WIDEST = 2048  # it costs the cube of a layer's width, so the chain starts afresh after a wider one
_SQUARINGS = 7


def certain_chain(matrices: Sequence[Tensor], advance: Callable[[int], object]) -> tuple[list[float], Tensor]:
    """The factors of all layers but the last, and rows R with R·Rᵀ = G for the last one."""
    factors, matrix = [], matrices[0]
    for following in matrices[1:]:
        factors.append(matrix_norm(matrix))
        advance(1)
        if len(matrix) <= _WIDEST and factors[-1] > 0:
            unit = matrix.double() / factors[-1]
            root = torch.linalg.cholesky(2 * torch.eye(len(unit)).to(unit) - unit @ unit.T)
            following = torch.linalg.solve_triangular(root, following.T.double(), upper=False).T
        matrix = following
    return factors, matrix


def smooth_chain(matrices: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """The same factors as estimates, and the last layer's G itself, in few and cheap operations."""
    squares, solved = [], None  # solved is M⁻¹·Wᵀ, where M is not the identity
    for matrix, following in pairwise(matrices):
        if solved is None and matrix.shape[1] < len(matrix):
            # Woodbury's identity keeps a widening layer at the size of its input.
            squares.append(top := top_eigenvalue(gram := matrix.T @ matrix))
            inner = _solved(gram / top, matrix.T @ following.T) / top
            solved = torch.addmm(following.T, matrix, inner, beta=0.5, alpha=0.5)
        else:
            squares.append(top := top_eigenvalue(gram := matrix @ (matrix.T if solved is None else solved)))
            solved = _solved(gram / top, following.T)
        solved = solved if len(matrix) <= _WIDEST else None
    last = matrices[-1]
    return [square.sqrt() for square in squares], last @ (last.T if solved is None else solved)


def _solved(gram: Tensor, right: Tensor) -> Tensor:
    """(2·I − gram)⁻¹·right."""
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_ex(2 * identity - gram, right)[0]


def top_eigenvalue(gram: Tensor) -> Tensor:
    """A mean of the eigenvalues, weighted by their 128th powers. It reads low by a percent at most.

    Its gradient lowers all that are near the top at once, where the exact one would take them in turns.
    """
    with torch.no_grad():
        power = gram / (gram.norm() + 1e-30)
        for squaring in range(_SQUARINGS):
            power = power @ power
            if squaring % 2:  # often enough for float32
                power /= power.norm() + 1e-30
        power /= power.trace() + 1e-30
    return (power * gram).sum() + 1e-30
