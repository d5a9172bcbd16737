"""A penalty on the model's slope at the data."""

import torch
from torch import Tensor, nn

from .._checks import check_number
from .._lipschitz.jacobian import jacobian_rows, outputs_at
from .._tensors import eagerly, widen


class GradientPenalty(nn.Module):
    """λ·mean ‖∂f/∂x‖²_F over a batch, or λ·mean (‖∂f/∂x‖_F − target)². Call it as `penalty(model, inputs)`.

    The model runs as in eval mode, so that examples stay independent and nothing in it changes.
    The value is exact, at the cost of one backward pass per output.

    Args:
        strength: λ.
        target: The slope to aim for. Without it, any slope is penalised.

    Raises:
        ValueError: When called: the inputs are not a float batch, or the model mixes its examples.

    >>> layer = nn.Linear(2, 1)
    >>> layer.weight.data = torch.tensor([[3.0, 4.0]])
    >>> GradientPenalty(target=1.0)(layer, torch.zeros(8, 2)).item()
    16.0
    """

    def __init__(self, strength: float = 1.0, *, target: float | None = None) -> None:
        super().__init__()
        self.strength = check_number("strength", strength)
        self.target = None if target is None else check_number("target", target)

    @eagerly
    def forward(self, model: nn.Module, inputs: Tensor) -> Tensor:
        differentiable = torch.is_grad_enabled()
        with outputs_at(model, inputs, "GradientPenalty") as (x, y):
            squares = widen(x.new_zeros(len(x)))
            for row in jacobian_rows(x, y, create_graph=differentiable):
                squares = squares + widen(row).square().sum(1)
        if self.target is not None:
            flat = squares == 0  # where the root's slope is infinite
            squares = (squares.masked_fill(flat, 1).sqrt().masked_fill(flat, 0) - self.target).square()
        return self.strength * squares.mean()

    def extra_repr(self) -> str:
        return f"{self.strength:g}, target={self.target}"
