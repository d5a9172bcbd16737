"""Jacobians of a model at given inputs, and the lower bound that they give."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._linalg.operators import fixed_block
from .._linalg.singular import singular_values
from .._model.running import runnable
from .._model.twin import twin
from .._tensors import full_precision, widen

_BATCH = 32
_JACOBIAN_ENTRIES = 1 << 25
_EXACT_OUTPUTS = 128
_ITERATIONS = 40


@contextmanager
def outputs_at(model: nn.Module, inputs: Tensor, purpose: str) -> Iterator[tuple[Tensor, Tensor]]:
    """The inputs and the flattened eval-mode outputs, joined by a graph even where grad is off."""
    module = runnable(model, purpose)
    if (
        not isinstance(inputs, Tensor)
        or not inputs.is_floating_point()
        or inputs.ndim == 0
        or len(inputs) == 0
    ):
        raise ValueError(
            f"{purpose} differentiates by the inputs. Pass a non-empty batch as one float tensor."
        )
    if any(
        getattr(layer, "running_mean", 0) is None and "Batch" in type(layer).__name__
        for layer in module.modules()
    ):
        raise ValueError(
            f"{purpose} needs independent examples, but a BatchNorm without running statistics mixes the "
            "batch. Use track_running_stats=True or another normalisation."
        )
    # Neither fused attention nor cuDNN's RNNs have a second derivative.
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        x = inputs.detach().clone().requires_grad_()
        cudnn, torch.backends.cudnn.enabled = (
            torch.backends.cudnn.enabled,
            torch.backends.cudnn.enabled and not recurrent,
        )
        try:
            output = twin(module)(x.clone())  # the first layer may work in place
        finally:
            torch.backends.cudnn.enabled = cudnn
        parts = (
            output.values()
            if isinstance(output, dict)
            else output
            if isinstance(output, tuple | list)
            else [output]
        )
        if not all(isinstance(part, Tensor) and part.shape[:1] == x.shape[:1] for part in parts):
            raise ValueError(
                f"{purpose} needs outputs whose first axis is the batch, of {len(x)} inputs here."
            )
        yield x, torch.cat([part.reshape(len(x), -1) for part in parts], dim=1)


def jacobian_rows(x: Tensor, y: Tensor, *, create_graph: bool = False) -> Iterator[Tensor]:
    """For each output, its gradient for every example."""
    for total in y.sum(0):
        (row,) = torch.autograd.grad(
            total, x, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        yield row.reshape(len(x), -1)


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
    batches = inputs.split(_BATCH) if isinstance(inputs, Tensor) and inputs.ndim else [inputs]
    norms = []
    for batch in batches:
        with outputs_at(model, batch, "lipschitz_lower_bound") as (x, y), full_precision(x.device):
            if y.shape[1] <= _EXACT_OUTPUTS and y.shape[1] * x.numel() <= _JACOBIAN_ENTRIES:
                jacobians = widen(torch.stack(list(jacobian_rows(x, y)), dim=1))
                norms.append(singular_values(jacobians).max())
            else:
                norms.append(_iterated_norm(x, y))
    return torch.stack(norms).max().item()


def _iterated_norm(x: Tensor, y: Tensor) -> Tensor:
    """Power iteration on J·Jᵀ, which is a lower bound wherever it stops."""
    left = fixed_block((1, y.shape[1]), y.dtype, y.device).expand_as(y)
    for _ in range(_ITERATIONS):
        left = nn.functional.normalize(left, dim=1).detach().requires_grad_()
        (right,) = torch.autograd.grad(y, x, left, create_graph=True)
        (left,) = torch.autograd.grad(right, left, right.detach(), retain_graph=True)
    return widen(right.detach()).reshape(len(x), -1).norm(dim=1).max()
