"""Estimates of the largest singular value. They read low, and are never a bound."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..kernels.device import on_host
from ..tensors import in_float64, squared, under_transform
from .effort import Effort
from .operators import Estimate, Matrix, Operator, State, fixed_block
from .ritz import advance
from .singular import singular_values

_KRYLOV_DEPTH = 6
_EXACT_ROWS = 16
_BATCH_WORKSPACE = 1_250_000  # about 45 MB of temporaries, however deep the network


def spectral_norms(
    operators: Mapping[str, Operator], kept: dict[str, State], effort: Effort, iterations: int
) -> list[Tensor]:
    """Each operator's σ, differentiable in its weight."""
    iterated = {name: op for name, op in operators.items() if not _takes_svd(op)}
    estimates = dict(zip(iterated, estimate(iterated, kept, effort, iterations), strict=True))
    norms = []
    for name, op in operators.items():
        if name in estimates:
            _, left, right, state = estimates[name]
            norms.append(op.pairing(left, right, state))
        else:
            norms.append(singular_values(op.weight)[0])
    return norms


def _takes_svd(op: Operator) -> bool:
    """SVD gives small matrices true second derivatives, but makes an accelerator wait."""
    is_small = on_host(op.weight) and len(op.weight) <= _EXACT_ROWS
    return isinstance(op, Matrix) and (is_small or under_transform())


@torch.no_grad()
def estimate(
    operators: Mapping[str, Operator], kept: dict[str, State], effort: Effort, iterations: int
) -> list[Estimate]:
    states = [_starting_state(op, kept.get(name), effort) for name, op in operators.items()]
    members = list(operators.values())
    batches = _batches(members)
    alike = [[members[index] for index in batch] for batch in batches]
    joined = [first.joined(others) if others else first for first, *others in alike]
    merged = [_merged([states[index] for index in batch]) for batch in batches]
    for _ in range(iterations):
        together, merged = refine(joined, merged)
    tops = [op.top(found) for op, found in zip(joined, together, strict=True)]
    by_index: dict[int, tuple[Estimate, State]] = {}
    for batch, found, state in zip(batches, tops, merged, strict=True):
        figures = [tensor.chunk(len(batch)) if batch[1:] else [tensor] for tensor in found[:3]]
        shares = map(Estimate, *figures, _shares(found.state, len(batch)))
        by_index.update(zip(batch, zip(shares, _shares(state, len(batch)), strict=True), strict=True))
    if effort in (Effort.TRACK, Effort.SETTLE):
        kept.update({name: by_index[index][1] for index, name in enumerate(operators)})
    return [by_index[index][0] for index in range(len(members))]


def _batches(operators: Sequence[Operator]) -> list[list[int]]:
    """Layers of one shape share their small operations, each of which is a launch on an accelerator."""
    batches: dict[object, list[int]] = defaultdict(list)
    for index, op in enumerate(operators):
        key = index if op.likeness is None else (op.likeness, op.weight.dtype, op.weight.device)
        batches[key].append(index)
    return [batch for alike in batches.values() for batch in _split(alike, operators[alike[0]].workspace)]


def _split(alike: list[int], workspace: int) -> list[list[int]]:
    size = max(1, _BATCH_WORKSPACE // max(1, workspace))
    return [alike[start : start + size] for start in range(0, len(alike), size)]


def _merged(states: Sequence[State]) -> State:
    return (
        {key: torch.cat([state[key] for state in states]) for key in states[0]} if states[1:] else states[0]
    )


def _shares(state: State, count: int) -> list[State]:
    if count == 1:
        return [state]
    chunks = {key: tensor.chunk(count) for key, tensor in state.items()}
    return [{key: parts[index] for key, parts in chunks.items()} for index in range(count)]


def _starting_state(op: Operator, kept: State | None, effort: Effort) -> State:
    state = None if effort is Effort.FRESH else _restored(op, kept)
    if state is None:
        return converge(op, op.start())
    if effort is Effort.SETTLE:
        # A little of every direction, in case the top one is new.
        noise = 0.01 * op.start()["vectors"]
        return converge(op, state | {"vectors": _orthonormal(state["vectors"] + noise)})
    return state


def _restored(op: Operator, state: State | None) -> State | None:
    if state is None or state["vectors"].shape != op.block_shape:
        return None
    device, dtype = op.weight.device, op.weight.dtype
    return {key: t.to(device, dtype.to_complex() if t.is_complex() else dtype) for key, t in state.items()}


def refine(operators: Sequence[Operator], states: Sequence[State]) -> tuple[list[Estimate], list[State]]:
    """One step of block power iteration, with no host sync. Blocks of one width share their small algebra."""
    estimates: dict[int, Estimate] = {}
    following: dict[int, State] = {}
    for stacks in _stackable(states):
        members = [index for stack in stacks for index in stack]
        images = {index: operators[index].gram(states[index]["vectors"], states[index]) for index in members}
        blocks = [_stacked([states[index]["vectors"] for index in stack]) for stack in stacks]
        returns = [_stacked([images[index][1] for index in stack]) for stack in stacks]
        for index, step in zip(members, advance(blocks, returns), strict=True):
            state, right = states[index], step.mixture @ images[index][0]
            estimates[index] = Estimate(step.sigma, step.left, right, state)
            following[index] = {"vectors": step.vectors} | operators[index].climb(step.left, right, state)
    order = range(len(states))
    return [estimates[index] for index in order], [following[index] for index in order]


def _stacked(blocks: list[Tensor]) -> Tensor:
    return blocks[0][None] if len(blocks) == 1 else torch.stack(blocks)


def _stackable(states: Sequence[State]) -> list[list[list[int]]]:
    """The states' indices, by the width of their blocks and then by their shape."""
    by_width: dict[object, dict[torch.Size, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, state in enumerate(states):
        block = state["vectors"]
        width, size = block.shape[-2:]
        by_width[width, width < size, block.dtype, block.device][block.shape].append(index)
    return [list(by_shape.values()) for by_shape in by_width.values()]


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
    projected = in_float64(torch.cat(images, dim=-2) @ basis.mH)
    vectors = torch.linalg.eigh(projected.nan_to_num(0.0, 0.0, 0.0)).eigenvectors
    return vectors[..., -width:].flip(-1).mH.to(x.dtype).to(x.device) @ basis


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.mT).Q.mT
