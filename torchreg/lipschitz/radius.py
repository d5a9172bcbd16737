"""Certified robustness, from the certain bound."""

import math

import torch
from torch import Tensor, nn

from .._core.checks import check_inputs
from .._core.model.running import provable, runnable
from .._core.model.shared_copy import shared_weight_copy
from .._core.tensors import is_half
from .bound import certainly, refuse_if_steeper
from .exact import exact_outputs, refuse_if_batches_differ
from .logits import decision_level
from .walk import class_slopes

_ROUNDING = 8  # times what rounding does to the logits of these inputs; it may do more to their neighbours


def certified_radius(model: nn.Module, inputs: Tensor) -> Tensor:
    """For each example, an ℓ2 distance within which the predicted class cannot change, in eval mode.

    It is the least lead_j / K_j over the other classes j, where K_j is a certain bound on the slope of the
    top logit minus logit j. That is exact for a linear classifier. With a single logit, whose sign is the
    class, it is |logit| / K, and after a final sigmoid the class changes at ½. The leads are taken in
    float64, less a margin for the model's own rounding.

    Args:
        model: It returns logits of shape (examples, classes), and is left as it is.
        inputs: A batch, as one float tensor.

    Raises:
        ValueError: As `lipschitz_bound`, or the outputs have another shape, or the model computes in half
            precision.

    >>> layer = nn.Linear(2, 2, bias=False)
    >>> layer.weight.data = torch.eye(2)
    >>> certified_radius(layer, torch.tensor([[3.0, 1.0]]))
    tensor([1.4142])
    """
    check_inputs("certified_radius", inputs)
    module = provable(as_it_runs := runnable(model, "certified_radius"))
    with certainly(module, tuple(inputs.shape[1:])) as (captured, norms, margin):
        if any(isinstance(v := node.meta.get("val"), Tensor) and is_half(v) for node in captured.graph.nodes):
            raise ValueError(
                "In half precision, rounding alone can change a class. Certify and run model.float()."
            )
        slopes = margin * class_slopes(captured, module, norms).to(captured.example.device, torch.float64)
        logits = shared_weight_copy(as_it_runs)(inputs.clone())  # its rounding is that of its own device
        if not isinstance(logits, Tensor) or len(logits) != len(inputs):
            raise ValueError(
                "A certificate needs a model that returns one tensor of shape (examples, classes)."
            )
        device, inputs, logits = inputs.device, inputs.to(slopes.device), logits.to(slopes.device)
        is_single = logits.shape[1] == 1
        differences = shared_weight_copy(module) if is_single else _Differences(shared_weight_copy(module))
        refuse_if_steeper(differences, captured.example, slopes[0].norm().item())
        exact = exact_outputs(module, inputs)
        rounding = _ROUNDING * (logits - exact).abs().nan_to_num(0.0).amax(1, keepdim=True)
        if len(inputs) > 1:
            refuse_if_batches_differ(module, inputs, exact)
    top, classes = exact.max(1, keepdim=True)
    if is_single:
        leads = (exact - decision_level(captured.graph)).abs()
    else:
        leads = (top - exact).scatter(1, classes, math.inf)
    resolution = torch.finfo(logits.dtype).eps * exact.abs().amax(1, keepdim=True)
    rounding = rounding.maximum(rounding.median()) + resolution
    radii = ((leads - rounding).clamp_min(0) / slopes[classes[:, 0]]).amin(1).nan_to_num(0.0, math.inf)
    return radii.to(torch.promote_types(logits.dtype, torch.float32)).to(device)


class _Differences(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        logits = self[0](input).double()
        return logits - logits[:, :1]
