"""Estimates of the largest singular value. They read low, and are never a bound."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._memory import Effort
from .._tensors import squared, under_transform
from .layouts import singular_values
from .operators import Matrix, Operator, State, fixed_block

_KRYLOV_DEPTH = 6


class Estimate(NamedTuple):
    """σ and its singular vectors, for each matrix of an operator's batch."""

    sigma: Tensor
    left: Tensor
    right: Tensor
    state: State  # the one that it was measured in


def spectral_norms(
    operators: Mapping[str, Operator], kept: dict[str, Any], effort: Effort, iterations: int
) -> list[Tensor]:
    """Each operator's σ, differentiable in its weight."""
    # SVD gives small matrices true second derivatives, but makes an accelerator wait.
    exact = {
        name: singular_values(op.weight)[0]
        for name, op in operators.items()
        if isinstance(op, Matrix) and (under_transform() or (op.weight.is_cpu and len(op.weight) <= 16))
    }
    iterated = {name: op for name, op in operators.items() if name not in exact}
    for (name, op), found in zip(iterated.items(), estimate(iterated, kept, effort, iterations), strict=True):
        exact[name] = op.pairing(found.left, found.right, found.sigma, found.state)
    return [exact[name] for name in operators]


@torch.no_grad()
def estimate(
    operators: Mapping[str, Operator], kept: dict[str, Any], effort: Effort, iterations: int
) -> list[Estimate]:
    states = []
    for name, op in operators.items():
        state = None if effort is Effort.FRESH else _restored(op, kept.get(name))
        if state is None:
            state = converge(op, op.start())
        elif effort is Effort.SETTLE:
            # A little of every direction, in case the top one is new.
            noise = 0.01 * op.start()["vectors"]
            state = converge(op, state | {"vectors": _orthonormal(state["vectors"] + noise)})
        states.append(state)
    for _ in range(iterations):
        estimates, states = refine(list(operators.values()), states)
    if effort in (Effort.TRACK, Effort.SETTLE):
        kept.update(zip(operators, states, strict=True))
    return estimates


def _restored(op: Operator, state: State | None) -> State | None:
    if state is None or state["vectors"].shape != op.block_shape:
        return None
    device, dtype = op.weight.device, op.weight.dtype
    return {key: t.to(device, dtype.to_complex() if t.is_complex() else dtype) for key, t in state.items()}


def refine(operators: Sequence[Operator], states: Sequence[State]) -> tuple[list[Estimate], list[State]]:
    """One step of block power iteration, with no host sync. Blocks of one width share their small algebra."""
    alike: dict[Any, dict[torch.Size, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, state in enumerate(states):
        block = state["vectors"]
        width, size = block.shape[-2:]
        alike[width, width < size, block.dtype, block.device][block.shape].append(index)
    results = {}
    for by_shape in alike.values():
        indices = [index for group in by_shape.values() for index in group]
        images = {i: operators[i].gram(states[i]["vectors"], states[i]) for i in indices}
        xs = [torch.stack([states[i]["vectors"] for i in group]) for group in by_shape.values()]
        ys = [torch.stack([images[i][1] for i in group]) for group in by_shape.values()]
        for i, (sigma, left, mixture, vectors) in zip(indices, _advance(xs, ys), strict=True):
            found = Estimate(sigma, left, mixture @ images[i][0], states[i])
            results[i] = found, {"vectors": vectors} | operators[i].climb(left, found.right, states[i])
    ordered = [results[index] for index in range(len(states))]
    return [found for found, _ in ordered], [state for _, state in ordered]


def _advance(xs: list[Tensor], ys: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Per stacked x and y = x·B·Bᴴ: σ, the left vector, the right one as a mix of x·B, and the next x."""
    dtype, (width, size) = xs[0].dtype, xs[0].shape[-2:]
    exact = torch.promote_types(dtype, torch.float64)
    pairs = [torch.cat([x, y], dim=-2).to(exact) for x, y in zip(xs, ys, strict=True)]
    products = [(pair @ pair.mH).flatten(0, -3) for pair in pairs]
    sigma, mixture, recipe = _rayleigh_ritz(torch.cat(products), moves=width < size)
    answers = sigma.to(dtype.to_real()), mixture.to(dtype), recipe
    shares = (answer.split_with_sizes(list(map(len, products))) for answer in answers)
    for x, pair, *parts in zip(xs, pairs, *shares, strict=True):
        sigma, mixture, recipe = (part.reshape(*x.shape[:-2], *part.shape[1:]) for part in parts)
        rows = (recipe @ pair).to(dtype)
        # One diverged step must not spoil the state.
        following = torch.where(sigma < math.inf, rows[..., 1:, :], x) if width < size else x
        yield from zip(sigma[..., 0, 0], rows[..., :1, :], mixture, following, strict=True)


def _rayleigh_ritz(products: Tensor, moves: bool) -> tuple[Tensor, Tensor, Tensor]:
    """From the Gram matrix of [x; y]: σ, the mix, and the factors on [x; y] of the left vector and next x."""
    width = products.shape[-1] // 2
    xy, yy = products[:, :width, width:], products[:, width:, width:]
    top = _top_eigenvector(yy)
    stretch = (top @ yy @ top.mH).abs().sqrt().clamp_min(1e-150)
    # The norm of top·x·B. Where B vanishes, rounding alone decides this product, hence the floor.
    length = torch.maximum((top @ xy @ top.mH).abs(), 1e-6 * stretch).sqrt()
    vanishes = stretch <= 1e-150
    sigma, top = (stretch / length).masked_fill(vanishes, 0), top.masked_fill(vanishes, 0)
    recipe = torch.nn.functional.pad(top / stretch, (width, 0))
    if moves:
        # Shifting by half the lowest Ritz value doubles the speed on a flat spectrum. The small
        # multiple of x keeps the block independent when B has a low rank or is zero.
        lowest, scale = xy.diagonal(dim1=-2, dim2=-1).real[..., None].aminmax(dim=1, keepdim=True)
        scale = scale.clamp_min(1e-100)
        shift = 1e-3 - lowest / (2 * scale)
        identity = torch.eye(width, dtype=products.dtype, device=products.device)
        shifted = torch.cat([identity * shift, identity / scale], dim=-1)
        lower = torch.linalg.cholesky_ex((shifted @ products @ shifted.mH).add_(identity, alpha=1e-13)).L
        recipe = torch.cat([recipe, torch.linalg.solve_triangular(lower, shifted, upper=False)], dim=1)
    return sigma, top / length, recipe


def _top_eigenvector(gram: Tensor) -> Tensor:
    """As a row. By repeated squaring, since `eigh` waits for the accelerator."""
    for _ in range(3 if gram.shape[-1] > 1 else 0):
        gram = gram / gram.abs().amax((1, 2), keepdim=True).clamp_min(1e-300)
        for _ in range(6):
            gram = torch.bmm(gram, gram)
    best = gram.diagonal(dim1=-2, dim2=-1).real.argmax(-1)[..., None, None]
    row = gram.take_along_dim(best, dim=-2)
    return row / row.abs().amax(-1, keepdim=True).clamp_min(1e-300)


def converge(op: Operator, state: State) -> State:
    """Restarted block Krylov iteration, until no matrix of the batch is on course to raise the maximum."""
    if not op.weight.isfinite().all():
        return state
    tiny = op.weight.numel() <= 2048
    tolerance = 100 * torch.finfo(op.weight.dtype).eps if tiny else op.tolerance
    best = torch.zeros(())
    for _ in range(100 if tiny else 25):
        state = state | {"vectors": _ritz_vectors(op, state)}
        (found,), (moved,) = refine([op], [state])
        gain = (found.sigma - best).clamp_min(0)
        best = torch.maximum(found.sigma, best)
        solved = moved.keys() == {"vectors"} and op.block_shape[-1] <= op.direct_size
        if solved or (best + 10 * gain).max() <= best.max() * (1 + 10 * tolerance):
            break
        state = moved | {"vectors": state["vectors"]}
    return state


def _ritz_vectors(op: Operator, state: State) -> Tensor:
    x = state["vectors"]
    width, size = x.shape[-2:]
    if width == size:
        return x
    if size <= op.direct_size:
        basis = fixed_block((*x.shape[:-2], size, size), x.dtype, x.device)
        images = [op.gram(basis, state)[1]]
    else:
        basis, images = x, [op.gram(x, state)[1]]
        for _ in range(_KRYLOV_DEPTH - 1):
            # Householder QR gives new orthonormal rows even where the images add no new direction.
            scale = squared(images[-1]).sum((-2, -1), keepdim=True).sqrt().clamp_min(1e-30)
            new = _orthonormal(torch.cat([basis, images[-1] / scale], dim=-2))[..., -width:, :]
            basis = torch.cat([basis, new], dim=-2)
            images.append(op.gram(new, state)[1])
    projected = (torch.cat(images, dim=-2) @ basis.mH).to(torch.promote_types(x.dtype, torch.float64))
    vectors = torch.linalg.eigh(projected.nan_to_num(0.0, 0.0, 0.0)).eigenvectors
    return vectors[..., -width:].flip(-1).mH.to(x.dtype) @ basis


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.mT).Q.mT
