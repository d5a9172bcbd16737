"""A table's values, in units of the training rows' spread around their mean."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from .examples import Batch


class Scale(NamedTuple):
    mean: Tensor
    spread: Tensor  # 0 for a constant, which teaches nothing

    @classmethod
    def of(cls, values: Tensor) -> Self:
        mean = values.nanmean(0).nan_to_num(0.0)
        spread = (values - mean).square().nanmean(0).sqrt()
        return cls(mean, spread.where(spread > 1e-12 * mean.abs(), 0.0))

    def apply(self, values: Tensor) -> Tensor:
        """A gap becomes the mean."""
        return ((values - self.mean) / self.spread.where(self.spread > 0, torch.inf)).nan_to_num(0.0).float()


class Scaling(NamedTuple):
    inputs: Scale
    targets: Scale | None  # class labels have none

    @classmethod
    def of(cls, training: Batch) -> Self:
        inputs, targets = training
        return cls(Scale.of(inputs), Scale.of(targets) if targets.is_floating_point() else None)

    def __call__(self, batch: Batch) -> Batch:
        return self.inputs.apply(batch[0]), self.targets.apply(batch[1]) if self.targets else batch[1]
