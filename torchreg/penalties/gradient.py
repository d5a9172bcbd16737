"""A penalty on the model's slope at the data."""

from contextlib import nullcontext
from functools import reduce

import torch
from torch import Tensor, nn

from .._core.checks import check_choice, check_number
from .._core.model.running import forked_generators
from .._core.stored import Unpickled
from .._core.tensors import eagerly, upcast
from ..lipschitz.jacobian import checked, jacobian_rows, outputs_at

_NAME = "GradientPenalty"


class GradientPenalty(Unpickled, nn.Module):
    """λ·mean ‖∂f/∂x‖²_F over a batch, or λ·mean (‖∂f/∂x‖_F − target)². Call it as `penalty(model, inputs)`.

    Further arguments of the call go to the model, as for a conditional critic. Nothing in the model changes.

    Args:
        strength: λ.
        target: The slope to aim for. Without it, any slope is penalised.
        outputs: "each" is the whole Jacobian, at one backward pass per output. "sum" is the gradient of the
            summed outputs, at one pass in all, as in WGAN-GP and R1.
        training: False runs the model as in eval mode, so that examples stay independent. True runs it in
            its present mode.

    Raises:
        ValueError: When called: the inputs are not a float batch, or the model mixes its examples.

    >>> layer = nn.Linear(2, 1)
    >>> layer.weight.data = torch.tensor([[3.0, 4.0]])
    >>> GradientPenalty(target=1.0)(layer, torch.zeros(8, 2)).item()
    16.0
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        target: float | None = None,
        outputs: str = "each",
        training: bool = False,
    ) -> None:
        super().__init__()
        self.strength = check_number("strength", strength)
        self.target = None if target is None else check_number("target", target)
        self.outputs = check_choice("outputs", outputs, ("each", "sum"))
        self._keeps_the_mode = training  # nn.Module has a `training` of its own

    @eagerly
    def forward(self, model: nn.Module, inputs: Tensor, *args: object, **kwargs: object) -> Tensor:
        differentiable = torch.is_grad_enabled()
        stand_in = checked(model, inputs, _NAME, self._keeps_the_mode)
        with (
            forked_generators(inputs.device) if self._keeps_the_mode else nullcontext(),
            outputs_at(stand_in, inputs, _NAME, args, kwargs) as (x, y),
        ):
            outputs = y.sum(1, keepdim=True) if self.outputs == "sum" else y
            rows = jacobian_rows(x, outputs, create_graph=differentiable)
            squares = reduce(torch.add, (upcast(row).square().sum(1) for row in rows))
        if self.target is not None:
            flat = squares == 0  # where the root's slope is infinite
            squares = (squares.masked_fill(flat, 1).sqrt().masked_fill(flat, 0) - self.target).square()
        return self.strength * squares.mean()

    def extra_repr(self) -> str:
        return f"{self.strength:g}, target={self.target}, outputs={self.outputs!r}"
