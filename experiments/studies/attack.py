"""Accuracy under small changes of the input: what a search finds, and what is proven."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchreg

_STEPS = 20


def survives(model: nn.Module, x: Tensor, y: Tensor, radius: float | Tensor) -> Tensor:
    """Whether each example stays right while projected gradient steps move it up to `radius`, in ℓ2."""
    reach = torch.as_tensor(radius).to(x).expand(len(x))[:, None]
    shift, is_right = torch.zeros_like(x).flatten(1), torch.ones_like(y, dtype=torch.bool)
    for _ in range(_STEPS + 1):
        outputs = model(x + shift.requires_grad_().view_as(x))
        leads = outputs.gather(1, y[:, None])[:, 0] - outputs.scatter(1, y[:, None], -torch.inf).amax(1)
        is_right &= leads >= 0
        (slope,) = torch.autograd.grad(leads.sum(), shift)
        shift = shift.detach() - F.normalize(slope, eps=1e-30) * (2.5 * reach / _STEPS)
        shift = shift * (reach / shift.norm(dim=1, keepdim=True)).nan_to_num(1.0).clamp(max=1)
    return is_right


def certified_accuracy(model: nn.Module, x: Tensor, y: Tensor, radii: Sequence[float]) -> list[float]:
    """For each radius, the share of examples that no such change can make wrong."""
    proven = torchreg.certified_radius(model, x) * (model(x).argmax(1) == y)
    return [(proven > radius).double().mean().item() for radius in radii]
