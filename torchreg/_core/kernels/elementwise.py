"""Tuned forms of Ω = l1·Σ|w| + l2·Σw²: its value, its gradient and its prox.

The plain formulas are in `penalties/shrinkage.py`, and tests hold the two equal. Each operation is one call
for many tensors, or for a cache-sized piece of a large one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..step_size import StepSize
from ..tensors import Scalar, add_up, all_local, is_half, is_sharded, local, under_transform, upcast
from .batching import pieces, spans
from .device import on_host

Tensors = list[Tensor] | tuple[Tensor, ...]

_softshrink: Any = torch._C._nn.softshrink  # the public one has no `out`
_NODE = 1 << 24  # weights per autograd node on an accelerator, which outruns Python on fewer
_OWN_LAUNCH = 1 << 18  # from this size on, a pass over memory costs an accelerator more than a launch
_BLOCK = 256  # one float32 reduction over millions of values drifts by percents; one over a block does not


def can_sum(tensors: Sequence[Tensor]) -> bool:
    if torch.compiler.is_compiling() or under_transform():
        return False
    alike = len({(t.device, t.dtype) for t in tensors}) == 1
    return alike and not (tensors[0].is_complex() or any(map(is_sharded, tensors)))


def total(tensors: Sequence[Tensor], strengths: Sequence[float], l1: float, l2: float) -> Tensor:
    """Σ strength · Ω(tensor)."""
    alike = len(set(strengths)) == 1
    # One node per span, so that backward frees each gradient before it makes the next.
    value = add_up(
        [
            _Total.apply(l1, l2, None if alike else strengths[span], *tensors[span])
            for span in spans(tensors, _NODE)
        ]
    )
    return strengths[0] * value if alike and strengths[0] != 1 else value


class _Total(torch.autograd.Function):
    """Saves nothing but the weights, and makes one temporary per gradient where autograd makes several."""

    @staticmethod
    def forward(
        ctx: Any, l1: float, l2: float, strengths: Sequence[float] | None, *tensors: Tensor
    ) -> Tensor:
        ctx.mixture, ctx.strengths = (l1, l2), strengths
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        if not (l1 and l2):
            return _power_sum(tensors, 1 if l1 else 2, strengths)
        return l1 * _power_sum(tensors, 1, strengths) + l2 * _power_sum(tensors, 2, strengths)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_weighted(_gradients(ctx.saved_tensors, scale, *ctx.mixture), ctx.strengths)

    @staticmethod
    def jvp(ctx: Any, _l1: None, _l2: None, _strengths: None, *tangents: Tensor) -> Tensor:
        gradients = _weighted(_gradients(ctx.saved_tensors, 1.0, *ctx.mixture), ctx.strengths)
        return add_up([upcast(g * t).sum() for g, t in zip(gradients, tangents, strict=True)])


def _weighted(tensors: Tensors, strengths: Sequence[float] | None) -> Tensors:
    if strengths is None:
        return tensors
    return [tensor * strength for tensor, strength in zip(tensors, strengths, strict=True)]


def _power_sum(tensors: Tensors, power: int, strengths: Sequence[float] | None) -> Tensor:
    if on_host(tensors[0]):
        return add_up(list(_weighted([_cpu_power_sum(tensor, power) for tensor in tensors], strengths)))
    norms = torch._foreach_norm(tensors, power, dtype=torch.float32 if is_half(tensors[0]) else None)
    if strengths is not None:
        torch._foreach_mul_(norms, [strength ** (1 / power) for strength in strengths])
    return torch.stack(norms).pow(power).sum()


def _cpu_power_sum(tensor: Tensor, power: int) -> Tensor:
    if power == 2 and tensor.numel() % _BLOCK == 0 and tensor.is_contiguous() and not is_half(tensor):
        return torch.linalg.vector_norm(tensor.view(-1, _BLOCK), dim=1).square_().sum()
    magnitude = torch.abs if power == 1 else torch.square
    return add_up([magnitude(upcast(piece)).sum() for ((piece,),) in pieces([tensor])])


def _gradients(weights: Tensors, scale: Scalar, l1: float, l2: float) -> Tensors:
    if torch.is_grad_enabled() or (isinstance(scale, Tensor) and not torch._C._has_storage(scale)):
        # A double or a batched backward pass.
        return [(scale * (l1 * w.sign() + 2 * l2 * w)).to(w.dtype) for w in weights]
    if not l1:
        return torch._foreach_mul(weights, 2 * l2 * scale)
    gradients = list(torch._foreach_sign(weights))
    if l2:
        torch._foreach_add_(gradients, weights, alpha=2 * l2 / l1)
    torch._foreach_mul_(gradients, l1 * scale)
    return gradients


def add_gradient(
    weights: Sequence[Tensor], targets: Sequence[Tensor], scale: Scalar, l1: float, l2: float
) -> None:
    """target += scale · ∇Ω. A target may be its weight."""
    weights, targets = all_local(weights), all_local(targets)
    if not l1 and not isinstance(scale, Tensor):
        torch._foreach_add_(targets, weights, alpha=2 * l2 * scale)
        return
    for own, moved in pieces(weights, targets):
        if isinstance(scale, Tensor):
            torch._foreach_add_(moved, _gradients(own, scale.reshape(()), l1, l2))
            continue
        signs = torch._foreach_sign(own)
        if l2:
            torch._foreach_add_(moved, own, alpha=2 * l2 * scale)
        torch._foreach_add_(moved, signs, alpha=l1 * scale)


def shrink(weights: Sequence[Tensor], size: StepSize, l1: float, l2: float) -> None:
    """The prox, in place."""
    weights = all_local(weights)
    accumulators = [upcast(local(tensor)) for tensor in size.accumulators or ()]
    # The floor keeps the step finite where eps is 0 and a weight has had no gradient.
    numbers = size.rate, size.eps + 1e-15, 0.0 if size.limit is None else size.limit
    # One kernel can threshold a tensor, but it needs its numbers on the host and a launch of its own.
    are_plain = not any(isinstance(number, Tensor) for number in numbers)
    for own, *spreads in pieces(weights, accumulators) if accumulators else pieces(weights):
        is_worth_launches = on_host(own[0]) or sum(map(Tensor.numel, own)) >= _OWN_LAUNCH * len(own)
        if not (are_plain and is_worth_launches) or (spreads and l2):
            _shrink(own, spreads[0] if spreads else [], *numbers, size.root, l1, l2)
        elif spreads:
            rate, eps, limit = map(float, numbers)
            _threshold_unevenly(own, spreads[0], l1 * rate, eps, limit, size.root)
        else:
            _shrink_evenly(own, float(size.rate), l1, l2)


def _shrink(
    weights: list[Tensor],
    accumulators: list[Tensor],
    rate: Scalar,
    eps: Scalar,
    limit: Scalar,
    root: bool,
    l1: float,
    l2: float,
) -> None:
    magnitudes = torch._foreach_abs(weights)
    if accumulators:
        steps = torch._foreach_sqrt(accumulators) if root else torch._foreach_mul(accumulators, 1.0)
        _add_(steps, eps)
        torch._foreach_reciprocal_(steps)
        torch._foreach_mul_(steps, rate)
        shrunk = torch._foreach_add(magnitudes, steps, alpha=-l1)
        if l2:
            torch._foreach_mul_(steps, 2 * l2)
            torch._foreach_add_(steps, 1.0)
            torch._foreach_div_(shrunk, steps)
        _add_(magnitudes, -limit)
        torch._foreach_maximum_(magnitudes, shrunk)
    else:
        _add_(magnitudes, -l1 * rate)
        if l2:
            torch._foreach_mul_(magnitudes, 1 / (1 + 2 * l2 * rate))
    torch._foreach_clamp_min_(magnitudes, 0.0)
    torch._foreach_sign_(weights)
    torch._foreach_mul_(weights, magnitudes)


def _add_(tensors: Tensors, number: Scalar) -> None:
    # Without `alpha`, a tensor is read as a Python number, which waits for the accelerator.
    if isinstance(number, Tensor):
        torch._foreach_add_(tensors, number, alpha=1)
    else:
        torch._foreach_add_(tensors, number)


def _shrink_evenly(weights: list[Tensor], step: float, l1: float, l2: float) -> None:
    for weight in weights:
        if l1:
            _softshrink(weight, l1 * step, out=weight)
        if l2:
            weight.div_(1 + 2 * l2 * step)


def _threshold_unevenly(
    weights: list[Tensor], accumulators: list[Tensor], rate: float, eps: float, limit: float, root: bool
) -> None:
    """A threshold of rate/d on w is a threshold of rate on w·d, which one kernel can apply."""
    for weight, accumulator in zip(weights, accumulators, strict=True):
        # On a CPU, rsqrt and reciprocal are vector instructions, where sqrt is a slower library call.
        spread = accumulator.rsqrt().reciprocal_().add_(eps) if root else accumulator + eps
        weight.mul_(spread.clamp_min_(rate / limit))
        _softshrink(weight, rate, out=weight).div_(spread)
