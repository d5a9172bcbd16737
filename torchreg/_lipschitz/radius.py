"""Certified robustness, from the certain bound."""

import math

import torch
from torch import Tensor, nn

from .._model.running import runnable
from .._model.twin import twin
from .._tensors import unrounded
from .bound import lipschitz_bound


def certified_radius(model: nn.Module, inputs: Tensor) -> Tensor:
    """For each example, an ℓ2 distance within which the predicted class cannot change, in eval mode.

    It is margin / (√2·L), where the margin is the lead of the top logit and L is `lipschitz_bound`. With a
    single logit, whose sign is the class, it is |logit| / L.

    Args:
        model: It returns logits of shape (examples, classes), and is left as it is.
        inputs: A batch, as one float tensor.

    Raises:
        ValueError: As `lipschitz_bound`, or the outputs have another shape.

    >>> layer = nn.Linear(2, 2, bias=False)
    >>> layer.weight.data = torch.eye(2)
    >>> certified_radius(layer, torch.tensor([[3.0, 1.0]]))
    tensor([1.4142])
    """
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.ndim > 1):
        raise ValueError(
            "certified_radius needs a batch of inputs as one float tensor, with the batch axis first."
        )
    bound = lipschitz_bound(model, inputs.shape[1:])
    with torch.no_grad(), unrounded(inputs.device):
        logits = twin(runnable(model, "certified_radius"))(inputs.clone())
    if not (isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == len(inputs)):
        raise ValueError(
            "certified_radius needs a model that returns one tensor of shape (examples, classes)."
        )
    exact = logits.double()
    if logits.shape[1] == 1:
        margins = exact[:, 0].abs()
    else:
        first, second = exact.topk(2).values.unbind(1)
        margins = (first - second) / math.sqrt(2)
    rounding = torch.finfo(logits.dtype).eps * exact.abs().amax(1)
    radii = ((margins - rounding).clamp_min(0) / bound).nan_to_num(0.0, math.inf)
    return radii.to(torch.promote_types(logits.dtype, torch.float32))
