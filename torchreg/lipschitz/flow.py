"""What is known about one tensor of the graph: how fast it can change with the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from .._core.linalg.convolution import Convolution
from .._core.tensors import in_float64

LOG_ZERO = -1e6  # finite, so that no gradient becomes NaN; its exp is still exactly 0


class Norms(Protocol):
    """Certain bounds for `lipschitz_bound`, differentiable estimates for the penalty."""

    is_certain: bool  # if so, folding may round nothing away, and no gradient is taken

    def dense(self, key: str, matrices: Sequence[Tensor]) -> Sequence[float | Tensor]:
        """Factors for a chain of matrices that are joined by slopes in [0, 1]."""

    def convolution(self, key: str, convolution: Convolution, weight: Tensor) -> float | Tensor: ...


class PairNorms(Norms, Protocol):
    def pairs(self, matrices: Sequence[Tensor]) -> tuple[Sequence[float | Tensor], Tensor]:
        """Factors for a chain but its last layer, and that layer's for the difference of each two outputs."""


def log_of(gain: float | Tensor) -> Tensor:
    if not isinstance(gain, Tensor):
        return torch.tensor(LOG_ZERO if gain == 0 else math.log(gain), dtype=torch.float64, device="cpu")
    gain = in_float64(gain).reshape(())
    return gain.where(gain != 0, 1).log().where(gain != 0, LOG_ZERO)


def _plus_log(log: Tensor, gain: float | Tensor) -> Tensor:
    return log if not isinstance(gain, Tensor) and gain == 1 else log + log_of(gain)


def log_norm(logs: Sequence[Tensor], order: int) -> Tensor:
    """The logarithm of the 1-norm or 2-norm of numbers given by their logarithms."""
    total = logs[0] if order == 1 else order * logs[0]
    for log in logs[1:]:
        log = log if order == 1 else order * log
        peak = torch.maximum(total, log).detach()
        total = peak + ((total - peak).exp() + (log - peak).exp()).log()
    return total if order == 1 else total / order


@dataclass(frozen=True)
class Flow:
    """A bound of exp(log), times the norm of the latest layers, which is not taken yet.

    Putting that off lets BatchNorm fold into its neighbour and dense layers form a chain. A diagonal
    scaling commutes with the slopes of elementwise activations, so it can cross them on the way.
    """

    key: str
    norms: Norms
    log: Tensor
    weights: tuple[Tensor, ...] = ()  # a chain of matrices, or one kernel
    convolution: Convolution | None = None
    diagonal: Tensor | None = None  # waits for the next layer; never set together with weights
    filter_scales: Tensor | None = None  # of the last weight; they wait, to share a copy with BatchNorm's
    _settled: list[Tensor] = field(default_factory=list, init=False)

    def settle(self) -> Tensor:
        """The logarithm of the whole bound."""
        if not self._settled:
            gains: Sequence[float | Tensor] = []
            if self.diagonal is not None:
                gains = [self.diagonal.abs().amax()]
            elif self.convolution:
                gains = [self.norms.convolution(self.key, self.convolution, self._scaled_weights()[0])]
            elif self.weights:
                gains = self.norms.dense(self.key, self._scaled_weights())
            self._settled.append(reduce(_plus_log, gains, self.log))
        return self._settled[0]

    def matrices(self) -> tuple[Tensor, ...]:
        """The chain of dense layers that it ends in. `log` covers all before them."""
        return () if self.convolution else self._scaled_weights()

    def _scaled_weights(self) -> tuple[Tensor, ...]:
        if self.filter_scales is None:
            return self.weights
        return *self.weights[:-1], self.weights[-1] * self.filter_scales

    def _precise(self, weight: Tensor) -> Tensor:
        return weight.double() if self.norms.is_certain else weight

    def restart(self, log: Tensor) -> "Flow":
        return Flow(self.key, self.norms, log)

    def scale_free(self) -> "Flow":
        """The same bound, with a gradient only to the directions of the last layer's filters."""
        weights, scales = [weight.detach() for weight in self.weights], None
        if weights and not (self.convolution and self.convolution.transposed):
            last = weights[-1] = self._scaled_weights()[-1]
            squares = last.square().sum(list(range(1, last.ndim)), keepdim=True) + 1e-30
            scales = (squares.detach() / squares).sqrt()
        diagonal = None if self.diagonal is None else self.diagonal.detach()
        return replace(
            self, log=self.log.detach(), weights=tuple(weights), diagonal=diagonal, filter_scales=scales
        )

    def times(self, gain: float | Tensor) -> "Flow":
        """After any operation with this Lipschitz constant."""
        return self.restart(_plus_log(self.settle(), gain))

    def sloped(self, steepest: float | Tensor) -> "Flow":
        """After an elementwise function whose slope lies in [0, steepest]."""
        return replace(self, log=_plus_log(self.log, steepest))

    def scaled(self, key: str, diagonal: Tensor) -> "Flow":
        """After an elementwise product with a constant."""
        if diagonal.numel() == 1:
            return self.sloped(diagonal.abs())
        if not self.weights:
            return replace(self, diagonal=diagonal if self.diagonal is None else diagonal * self.diagonal)
        if not _is_per_channel(diagonal, self.weights[-1]):
            return replace(self.restart(self.settle()), diagonal=diagonal)
        if self.filter_scales is not None:
            diagonal = diagonal * self.filter_scales.view_as(diagonal)
        folded = _fold(diagonal, self._precise(self.weights[-1]), self.convolution, into_outputs=True)
        return replace(self, key=key, weights=(*self.weights[:-1], folded), filter_scales=None)

    def through(self, key: str, weight: Tensor, convolution: Convolution | None = None) -> "Flow":
        """After a dense layer on the last axis, or a convolution."""
        if self.weights and not self.convolution and not convolution:
            return replace(self, key=key, weights=(*self._scaled_weights(), weight), filter_scales=None)
        if self.diagonal is None or not _is_per_channel(self.diagonal, weight):
            return Flow(key, self.norms, self.settle(), (weight,), convolution)
        folded = _fold(self.diagonal, self._precise(weight), convolution, into_outputs=False)
        return Flow(key, self.norms, self.log, (folded,), convolution)


def _is_per_channel(diagonal: Tensor, weight: Tensor) -> bool:
    channel_axis = 1 - weight.ndim
    return diagonal.ndim >= -channel_axis and diagonal.shape[channel_axis] == diagonal.numel()


def _fold(diagonal: Tensor, weight: Tensor, convolution: Convolution | None, *, into_outputs: bool) -> Tensor:
    """The weight with a scaling of its channels absorbed."""
    groups, transposed = (convolution.groups, convolution.transposed) if convolution else (1, False)
    blocks = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    shape = (groups, -1, 1, 1) if into_outputs != transposed else (groups, 1, -1, 1)
    return (blocks * diagonal.reshape(shape).to(blocks.dtype)).reshape(weight.shape)
