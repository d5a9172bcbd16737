"""A certain upper bound on a network's Lipschitz constant."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._checks import check_shape
from .._linalg.bounds import chain_norms, convolution_norm
from .._linalg.convolution import Convolution
from .._model.running import runnable
from .._tensors import full_precision
from .capture import capture
from .walk import log_lipschitz


class _Certain:
    def dense(self, key: str, matrices: Sequence[Tensor]) -> list[float]:
        return chain_norms(matrices)

    def convolution(self, key: str, convolution: Convolution, weight: Tensor) -> float:
        return convolution_norm(convolution, weight)


def lipschitz_bound(model: nn.Module, input_shape: Sequence[int]) -> float:
    """An L with ‖f(a) − f(b)‖₂ ≤ L·‖a − b‖₂ for all inputs of this shape, in eval mode.

    Args:
        model: It is left as it is.
        input_shape: One example's shape, without the batch axis.

    Raises:
        ValueError: An operation has no known bound, and is named. Or the graph cannot be captured, or a
            weight is not finite.

    >>> layer = nn.Conv2d(1, 1, 3, padding=1)
    >>> _ = nn.init.ones_(layer.weight)
    >>> round(lipschitz_bound(nn.Sequential(layer, nn.ReLU()), (1, 8, 8)), 4)
    8.2909
    """
    module = runnable(model, "lipschitz_bound")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_complex() or tensor.isnan().any() or (tensor.requires_grad and tensor.isinf().any()):
            raise ValueError(
                f"{name!r} is complex, NaN or infinite. lipschitz_bound needs real, finite weights."
            )
    captured = capture(module, check_shape(input_shape))
    with torch.inference_mode(False), torch.no_grad(), full_precision(captured.example.device):
        log_lipschitz(captured, module, None)  # a refusal should not wait for the norms before it
        log = log_lipschitz(captured, module, _Certain(), double=True)
    # Where the bound is attained, a slope measured in the model's own precision must not round above it.
    return log.exp().item() * (1 + (1e-12 if captured.example.dtype == torch.float64 else 5e-7))
