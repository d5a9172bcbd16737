"""A layer's weight as a matrix with one row for each of its output or input units."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..libraries import is_instance

TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED_CONVOLUTIONS)
_INPUT_FIRST = (*TRANSPOSED_CONVOLUTIONS, nn.Embedding, nn.EmbeddingBag)


class Layout(NamedTuple):
    """Which axis of a weight holds which units. The default is that of nn.Linear and nn.Conv2d."""

    inputs_first: bool = False
    groups: int = 1

    def along_first_axis(self, by: str) -> bool:
        return (by == "input") == self.inputs_first

    def to_rows(self, tensor: Tensor, by: str = "output") -> Tensor:
        """A vector, such as a bias, has one unit per entry."""
        if tensor.ndim < 2:
            return tensor.reshape(-1, 1)
        if self.along_first_axis(by):
            return tensor.flatten(1)
        return tensor.reshape(self.blocks(tensor.shape)).transpose(1, 2).flatten(2).flatten(0, 1)

    def from_rows(self, rows: Tensor, shape: torch.Size, by: str = "output") -> Tensor:
        if len(shape) < 2 or self.along_first_axis(by):
            return rows.reshape(shape)
        groups, first, second, positions = self.blocks(shape)
        return rows.reshape(groups, second, first, positions).transpose(1, 2).reshape(shape)

    def blocks(self, shape: torch.Size) -> tuple[int, int, int, int]:
        """(groups, first axis within a group, second axis, kernel positions)."""
        groups = self.groups if shape[0] % self.groups == 0 else 1
        return groups, shape[0] // groups, shape[1], shape[2:].numel()


DENSE = Layout()


def is_transposed_linear(layer: nn.Module | None) -> bool:
    """GPT-2's dense layer is stored transposed."""
    return is_instance(layer, "transformers.pytorch_utils.Conv1D")


def layout_of(layer: nn.Module | None) -> Layout:
    inputs_first = isinstance(layer, _INPUT_FIRST) or is_transposed_linear(layer)
    return Layout(inputs_first, layer.groups if isinstance(layer, CONVOLUTIONS) else 1)
