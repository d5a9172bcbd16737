"""A certain upper bound on a network's Lipschitz constant."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from .._core.checks import check_shape
from .._core.linalg.bounds import convolution_norm, matrix_norm
from .._core.linalg.chains import certain_chain
from .._core.linalg.convolution import Convolution
from .._core.model.running import provable, runnable
from .._core.model.shared_copy import shared_weight_copy
from .._core.tensors import exact_arithmetic, fixed_noise
from .capture import EXPORTING, Captured, capture
from .exact import exact_outputs, refuse_if_batches_differ
from .flow import PairNorms
from .lower import secant
from .user_rules import user_rule
from .walk import checked_layers, log_lipschitz

_PATIENCE = 5.0  # seconds, after which progress is shown


class _Certain:
    is_certain = True

    def __init__(self, advance: Callable[[int], object]) -> None:
        self._advance = advance

    def dense(self, key: str, matrices: Sequence[Tensor]) -> list[float]:
        factors, rows = certain_chain(matrices, self._advance)
        factors.append(matrix_norm(rows))
        self._advance(1)
        return factors

    def pairs(self, matrices: Sequence[Tensor]) -> tuple[list[float], Tensor]:
        factors, rows = certain_chain(matrices, self._advance)
        others = rows if len(rows) > 1 else 0 * rows
        distances = torch.cdist(rows.double(), others.double(), compute_mode="donot_use_mm_for_euclid_dist")
        return factors, distances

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
            weight is not finite, or an example's output depends on its batch.

    >>> layer = nn.Conv2d(1, 1, 3, padding=1)
    >>> _ = nn.init.ones_(layer.weight)
    >>> round(lipschitz_bound(nn.Sequential(layer, nn.ReLU()), (1, 8, 8)), 4)
    8.2909
    """
    module = provable(runnable(model, "lipschitz_bound"))
    with certainly(module, check_shape(input_shape)) as (captured, norms, margin):
        bound = log_lipschitz(captured, module, norms).exp().item() * margin
        refuse_if_steeper(module, captured.example, bound)
    return bound


@contextmanager
def certainly(module: nn.Module, input_shape: tuple[int, ...]) -> Iterator[tuple[Captured, PairNorms, float]]:
    """For a walk that gives certain bounds. They are multiplied by the margin, so no slope rounds above."""
    from tqdm import tqdm

    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not _is_usable(tensor):
            raise ValueError(f"{name!r} is complex, NaN or infinite. A bound needs real, finite weights.")
    with EXPORTING:
        captured = capture(module, input_shape)
        with torch.inference_mode(False), torch.no_grad(), exact_arithmetic(captured.example.device):
            count = checked_layers(captured, module)  # a refusal should not wait for the norms
            if not any(map(user_rule, module.modules())):  # such a rule speaks of single examples
                _try_a_batch(module, input_shape, captured.example)
            margin = 1 + (1e-12 if captured.example.dtype == torch.float64 else 5e-7)
            with tqdm(desc="lipschitz_bound", total=count, unit="layer", delay=_PATIENCE, leave=False) as bar:
                yield captured, _Certain(bar.update), margin


def _is_usable(tensor: Tensor) -> bool:
    """A constant, such as a mask, may be infinite."""
    if tensor.is_complex() or tensor.numel() == 0:
        return not tensor.is_complex()
    ends = torch.stack(tensor.detach().aminmax())  # one pass and no temporary; a NaN spreads to both
    return bool(ends.isfinite().all() if tensor.requires_grad else not ends.isnan().any())


def refuse_if_steeper(model: nn.Module, example: Tensor, bound: float) -> None:
    """A last guard against what a graph cannot show, such as a write through `.data`."""
    noise = fixed_noise(example.shape)
    slope = secant(shared_weight_copy(model), noise.to(example), -noise.to(example))
    if slope > 1.02 * bound:
        raise ValueError(
            f"The model has a slope of {slope:.3g}, but its captured graph allows only {bound:.3g}. It does "
            "something that the graph does not show, such as a write through .data, or a rule is too low."
        )


def _try_a_batch(module: nn.Module, input_shape: tuple[int, ...], like: Tensor) -> None:
    pair = fixed_noise((2, *input_shape)).to(like)
    with suppress(RuntimeError):  # a model that takes single examples only
        refuse_if_batches_differ(module, pair, exact_outputs(module, pair))
