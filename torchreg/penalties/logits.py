"""Penalties on logits, with one value for each position."""

from typing import Any

import torch
from torch import Tensor

from .._core.tensors import under_transform, upcast
from .base import WeightPenalty

_PIECE = 1 << 22  # entries


class OnLogits(WeightPenalty):
    def by_position(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def value(self, weight: Tensor) -> Tensor:
        return self.by_position(weight).sum()


class ZLoss(OnLogits):
    """λ·Σ logsumexp², over the last axis. It keeps a softmax's normaliser near 1. Use it in `Activity`.

    >>> ZLoss()(torch.tensor([[3.0, -torch.inf]]))
    tensor(9.)
    """

    def by_position(self, logits: Tensor) -> Tensor:
        if logits.numel() <= _PIECE or torch.compiler.is_compiling() or under_transform():
            return upcast(logits).logsumexp(-1).square()
        return _LogSumExp.apply(logits).square()


class _LogSumExp(torch.autograd.Function):
    """Its only tensor of the logits' size is their gradient. Autograd's own makes three."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        pieces = logits.reshape(-1, logits.shape[-1]).split(_PIECE // logits.shape[-1] + 1)
        result = torch.cat([upcast(piece).logsumexp(-1) for piece in pieces]).view(logits.shape[:-1])
        ctx.save_for_backward(logits, result)
        return result

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Tensor:
        logits, result = ctx.saved_tensors
        if torch.is_grad_enabled():  # a double backward pass
            return (scale[..., None] * (logits - result[..., None]).exp()).to(logits.dtype)
        gradient = logits.new_empty(logits.shape)
        columns = (t.reshape(result.numel(), -1) for t in (gradient, logits, result, scale))
        pieces = (column.split(_PIECE // logits.shape[-1] + 1) for column in columns)
        for out, piece, total, factor in zip(*pieces, strict=True):
            out.copy_((piece - total).exp_().mul_(factor))
        return gradient


class NegativeEntropy(OnLogits):
    """λ·Σ p·ln p of the softmax over the last axis: the confidence penalty. Use it in `Activity`.

    >>> NegativeEntropy()(torch.zeros(1, 2))
    tensor(-0.6931)
    """

    def by_position(self, logits: Tensor) -> Tensor:
        logs = upcast(logits).log_softmax(-1)
        return (logs.exp() * logs.clamp_min(torch.finfo(logs.dtype).min)).sum(-1)  # 0·ln 0 is 0
