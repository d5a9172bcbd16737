"""A layer's weight as a matrix with one row for each of its output or input units."""

import torch
from torch import Tensor, nn

TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED_CONVOLUTIONS)
_INPUT_FIRST = (*TRANSPOSED_CONVOLUTIONS, nn.Embedding, nn.EmbeddingBag)


def stores_inputs_first(layer: nn.Module | None) -> bool:
    # GPT-2's dense layer in Hugging Face's transformers is called Conv1D, and is stored transposed.
    return isinstance(layer, _INPUT_FIRST) or type(layer).__name__ == "Conv1D"


def _blocks(layer: nn.Module | None, shape: torch.Size) -> tuple[int, int, int, int]:
    """(groups, first axis within a group, second axis, kernel positions)."""
    groups = layer.groups if isinstance(layer, CONVOLUTIONS) and shape[0] % layer.groups == 0 else 1
    return groups, shape[0] // groups, shape[1], shape[2:].numel()


def _along_first_axis(layer: nn.Module | None, by: str) -> bool:
    return (by == "input") == stores_inputs_first(layer)


def to_rows(tensor: Tensor, layer: nn.Module | None = None, by: str = "output") -> Tensor:
    """A vector, such as a bias, has one unit per entry."""
    if tensor.ndim < 2:
        return tensor.reshape(-1, 1)
    if _along_first_axis(layer, by):
        return tensor.flatten(1)
    return tensor.reshape(_blocks(layer, tensor.shape)).transpose(1, 2).flatten(2).flatten(0, 1)


def from_rows(rows: Tensor, shape: torch.Size, layer: nn.Module | None = None, by: str = "output") -> Tensor:
    if len(shape) < 2 or _along_first_axis(layer, by):
        return rows.reshape(shape)
    groups, first, second, positions = _blocks(layer, shape)
    return rows.reshape(groups, second, first, positions).transpose(1, 2).reshape(shape)


def singular_values(matrix: Tensor) -> Tensor:
    """NaN for a diverged matrix, where SVD would raise, and no gradient through a singular value of 0."""
    values = torch.linalg.svdvals(matrix.where(matrix.isfinite(), 0))
    return values * (values > 0) + (0 * matrix.detach()).sum().real
