"""Slopes that a model is seen to have, and the lower bound that they give."""

import math

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._core.linalg.operators import fixed_block
from .._core.linalg.singular import singular_values
from .._core.tensors import exact_arithmetic, in_float64, upcast
from .jacobian import checked, jacobian_rows, outputs_at

_BATCH = 32
_JACOBIAN_ENTRIES = 1 << 25
_EXACT_OUTPUTS = 128
_ITERATIONS = 40
_SECANT_LENGTHS = (1e-3, 1e-2, 1e-4, 1e-1, 1e-5, 1e-6, 1e-8)
_NAME = "lipschitz_lower_bound"


@torch.no_grad()
def secant(stand_in: nn.Module, first: Tensor, second: Tensor) -> float:
    """The slope between two inputs by forward passes, less what rounding may have added."""
    with exact_arithmetic(first.device):
        ends = [tree_leaves(stand_in(x.clone())) for x in (first, second)]
    pairs = [(a, b) for a, b in zip(*ends, strict=True) if isinstance(a, Tensor) and a.is_floating_point()]
    rise = math.hypot(*((in_float64(a) - in_float64(b)).norm().item() for a, b in pairs))
    rounding = math.hypot(*(torch.finfo(a.dtype).eps * in_float64(a).norm().item() for a, _ in pairs))
    return max(rise - rounding, 0) / ((in_float64(first) - in_float64(second)).norm().item() or math.inf)


def lipschitz_lower_bound(model: nn.Module, inputs: Tensor) -> float:
    """The largest spectral norm of the eval-mode Jacobian at these inputs. The true constant is no lower.

    Args:
        model: It is left as it is.
        inputs: A batch, as one float tensor.

    Raises:
        ValueError: The inputs are not a float batch, or the model mixes its examples.

    >>> layer = nn.Linear(2, 1)
    >>> layer.weight.data = torch.tensor([[3.0, 4.0]])
    >>> lipschitz_lower_bound(layer, torch.zeros(4, 2))
    5.0
    """
    stand_in = checked(model, inputs, _NAME)
    with torch.inference_mode(False):
        for module in stand_in.modules():  # half precision would round the slope, also upwards
            for tensors in (module._parameters, module._buffers):
                tensors.update({name: upcast(t) for name, t in tensors.items() if t is not None})  # type: ignore[misc]
    steepest = [_steepest(stand_in, batch) for batch in upcast(inputs).split(_BATCH)]
    slope, x, direction = max(steepest, key=lambda found: math.inf if math.isnan(found[0]) else found[0])
    if not 0 < slope < math.inf:
        return slope
    # A backward pass can disagree with its forward, as in a straight-through estimator.
    measured, reach = 0.0, max(x.norm().item(), 1.0) / direction.norm().item()
    for length in _SECANT_LENGTHS:
        for sign in (1, -1):
            measured = max(measured, secant(stand_in, x, x + sign * length * reach * direction))
        if measured >= 0.99 * slope:
            return slope
    return measured


def _steepest(stand_in: nn.Module, batch: Tensor) -> tuple[float, Tensor, Tensor]:
    """The largest norm of a Jacobian, its input and its direction."""
    with exact_arithmetic(batch.device), outputs_at(stand_in, batch, _NAME) as (x, y):
        if y.shape[1] <= _EXACT_OUTPUTS and y.shape[1] * x.numel() <= _JACOBIAN_ENTRIES:
            jacobians = upcast(torch.stack(list(jacobian_rows(x, y)), dim=1))
            slope, best = singular_values(jacobians)[:, 0].max(0)
            direction = torch.linalg.svd(jacobians[best].nan_to_num(0.0, 0.0, 0.0), full_matrices=False).Vh[0]
        else:
            directions = _iterated(x, y)
            slope, best = directions.norm(dim=1).max(0)
            direction = directions[best]
    at = x.detach()[best][None]
    return slope.item(), at, direction.reshape(at.shape)


def _iterated(x: Tensor, y: Tensor) -> Tensor:
    """Power iteration on J·Jᵀ, for each example. The result's norm is a lower bound wherever it stops."""
    left = fixed_block((1, y.shape[1]), y.dtype, y.device).expand_as(y)
    for _ in range(_ITERATIONS):
        left = nn.functional.normalize(left, dim=1).detach().requires_grad_()
        (right,) = torch.autograd.grad(y, x, left, create_graph=True)
        (left,) = torch.autograd.grad(right, left, right.detach(), retain_graph=True)
    return upcast(right.detach()).reshape(len(x), -1)
