"""The small algebra of one step of block power iteration, for many blocks at once and with no host sync.

A block x has orthonormal rows, and y = x·B·Bᴴ is what an operator B returns for it. Everything that the
step needs is a mixture of the rows of [x; y], and follows from their Gram matrix.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import has_float64


class Step(NamedTuple):
    sigma: Tensor
    left: Tensor
    mixture: Tensor  # the right singular vector is mixture @ x·B
    vectors: Tensor  # the next x


def advance(xs: list[Tensor], ys: list[Tensor]) -> Iterator[Step]:
    """A step for each block. Each of `xs` is a stack of blocks, and all blocks have one width."""
    dtype, (width, size) = xs[0].dtype, xs[0].shape[-2:]
    spans_everything = width == size
    exact = torch.promote_types(dtype, torch.float64) if has_float64(xs[0].device) else dtype
    pairs = [torch.cat([x, y], dim=-2).to(exact) for x, y in zip(xs, ys, strict=True)]
    grams = [(pair @ pair.mH).flatten(0, -3) for pair in pairs]
    together = torch.cat(grams)
    sigmas, mixtures, recipes = _top_triple(together, spans_everything)
    if not spans_everything:
        recipes = torch.cat([recipes, _next_block(together)], dim=1)
    counts = [len(gram) for gram in grams]
    sigmas = sigmas.to(dtype.to_real())
    parts = sigmas, mixtures.to(dtype), recipes, sigmas < math.inf
    by_stack = [part.split_with_sizes(counts) for part in parts]
    for x, pair, *found in zip(xs, pairs, *by_stack, strict=True):
        sigma, mixture, recipe, is_finite = (part.reshape(*x.shape[:-2], *part.shape[1:]) for part in found)
        rows = (recipe @ pair).to(dtype)
        left, moved = rows[..., :1, :], rows[..., 1:, :]
        # One diverged step must not spoil the state.
        following = x if spans_everything else torch.where(is_finite, moved, x)
        yield from map(Step, sigma[..., 0, 0], left, mixture, following)


def _top_triple(gram: Tensor, is_exact: bool) -> tuple[Tensor, Tensor, Tensor]:
    """σ, the right vector as a mixture of x·B, and the left vector as a mixture of [x; y]."""
    width = gram.shape[-1] // 2
    xy, yy = gram[:, :width, width:], gram[:, width:, width:]
    top = _top_eigenvector(yy, is_exact)
    stretch = (top @ yy @ top.mH).abs().sqrt().clamp_min(least := _tiny(gram) ** 0.5)
    # The norm of top·x·B. Where B vanishes, rounding alone decides this product, hence the floor.
    length = torch.maximum((top @ xy @ top.mH).abs(), 1e-6 * stretch).sqrt()
    vanishes = stretch <= least
    sigma, top = (stretch / length).masked_fill(vanishes, 0), top.masked_fill(vanishes, 0)
    return sigma, top / length, torch.nn.functional.pad(top / stretch, (width, 0))


def _next_block(gram: Tensor) -> Tensor:
    """Orthonormal rows that span y, as a mixture of [x; y]."""
    width = gram.shape[-1] // 2
    ritz_values = gram[:, :width, width:].diagonal(dim1=-2, dim2=-1).real[..., None]
    lowest, highest = ritz_values.aminmax(dim=1, keepdim=True)
    highest = highest.clamp_min(_tiny(gram) ** (1 / 3))
    # Shifting by half the lowest Ritz value doubles the speed on a flat spectrum. The small
    # multiple of x keeps the block independent when B has a low rank or is zero.
    floor, ridge = (1e-3, 1e-13) if gram.dtype.to_real() == torch.float64 else (3e-2, 1e-6)
    shift = floor - lowest / (2 * highest)
    identity = torch.eye(width, dtype=gram.dtype, device=gram.device)
    shifted = torch.cat([identity * shift, identity / highest], dim=-1)
    lower = torch.linalg.cholesky_ex((shifted @ gram @ shifted.mH).add_(identity, alpha=ridge)).L
    return torch.linalg.solve_triangular(lower, shifted, upper=False)


def _top_eigenvector(gram: Tensor, is_exact: bool) -> Tensor:
    """As a row. By repeated squaring, since `eigh` waits for the accelerator."""
    squarings = 6 if gram.dtype.to_real() == torch.float64 else 5  # in a row, with no overflow
    for _ in range((3 if is_exact else 2) if gram.shape[-1] > 1 else 0):
        gram = _over_its_largest(gram)
        for _ in range(squarings):
            gram = torch.bmm(gram, gram)
    best = gram.diagonal(dim1=-2, dim2=-1).real.argmax(-1)[..., None, None]
    return _over_its_largest(gram.gather(1, best.expand(-1, 1, gram.shape[-1])))


def _over_its_largest(matrices: Tensor) -> Tensor:
    largest = torch.linalg.vector_norm(matrices, math.inf, (1, 2), keepdim=True)
    return matrices / largest.clamp_min(_tiny(matrices))


def _tiny(like: Tensor) -> float:
    return 1e-300 if like.dtype.to_real() == torch.float64 else 1e-36
