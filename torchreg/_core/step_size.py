"""The step size that a proximal update receives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import Scalar, upcast


class StepSize(NamedTuple):
    """rate / (√accumulator + eps) for each weight, or just `rate` without accumulators.

    It is kept in parts so that tuned code never has to write out a model-sized tensor.
    """

    rate: Scalar
    accumulators: Sequence[Tensor] | None = None
    eps: Scalar = 0.0
    root: bool = True
    limit: Scalar | None = None  # the furthest that one update may move a weight

    def given(self, accumulator: Tensor) -> Tensor:
        spread = upcast(accumulator).sqrt() if self.root else upcast(accumulator)
        # The floor keeps the step finite where eps is 0 and a weight has had no gradient.
        return self.rate / (spread + self.eps).clamp_min(torch.finfo(spread.dtype).tiny ** 0.4)

    def times(self, strength: Scalar) -> "StepSize":
        return self._replace(rate=strength * self.rate)

    def of(self, span: slice) -> "StepSize":
        """For some of the weights."""
        return self._replace(accumulators=self.accumulators and self.accumulators[span])
