"""A certain upper bound on a network's Lipschitz constant."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._checks import check_shape
from .._linalg.bounds import chain_norms, convolution_norm
from .._linalg.convolution import Convolution
from .._model.running import runnable
from .._model.twin import twin
from .._tensors import unrounded
from .capture import EXPORTING, capture
from .lower import secant
from .walk import checked_layers, log_lipschitz

_PATIENCE = 5.0  # seconds, after which progress is shown


class _Certain:
    is_certain = True

    def __init__(self, advance: Callable[[int], object]) -> None:
        self._advance = advance

    def dense(self, key: str, matrices: Sequence[Tensor]) -> list[float]:
        norms = chain_norms(matrices)
        self._advance(len(matrices))
        return norms

    def convolution(self, key: str, convolution: Convolution, weight: Tensor) -> float:
        norm = convolution_norm(convolution, weight)
        self._advance(1)
        return norm


def lipschitz_bound(model: nn.Module, input_shape: Sequence[int]) -> float:
    """An L with ‖f(a) − f(b)‖₂ ≤ L·‖a − b‖₂ for all inputs of this shape, in eval mode.

    After five seconds it shows its progress on stderr.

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
        if not _is_usable(tensor):
            raise ValueError(
                f"{name!r} is complex, NaN or infinite. lipschitz_bound needs real, finite weights."
            )
    with EXPORTING:
        return _bound(module, check_shape(input_shape))


def _bound(module: nn.Module, input_shape: tuple[int, ...]) -> float:
    captured = capture(module, input_shape)
    with torch.inference_mode(False), torch.no_grad(), unrounded(captured.example.device):
        layers = checked_layers(captured, module)  # a refusal should not wait for the norms
        with tqdm(desc="lipschitz_bound", total=layers, unit="layer", delay=_PATIENCE, leave=False) as bar:
            log = log_lipschitz(captured, module, _Certain(bar.update))
    # Where the bound is attained, a slope measured in the model's own precision must not round above it.
    bound = log.exp().item() * (1 + (1e-12 if captured.example.dtype == torch.float64 else 5e-7))
    _refuse_if_steeper(module, captured.example, bound)
    return bound


def _is_usable(tensor: Tensor) -> bool:
    """A constant, such as a mask, may be infinite."""
    if tensor.is_complex() or tensor.numel() == 0:
        return not tensor.is_complex()
    ends = torch.stack(tensor.detach().aminmax())  # one pass and no temporary; a NaN spreads to both
    return bool(ends.isfinite().all() if tensor.requires_grad else not ends.isnan().any())


def _refuse_if_steeper(model: nn.Module, example: Tensor, bound: float) -> None:
    """A last guard against what a graph cannot show, such as a write through `.data`."""
    noise = torch.randn(example.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    slope = secant(twin(model), noise.to(example), -noise.to(example))
    if slope > 1.02 * bound:
        raise ValueError(
            f"The model has a slope of {slope:.3g}, but its captured graph allows only {bound:.3g}. It does "
            "something that the graph does not show, such as a write through .data, or a rule is too low."
        )
