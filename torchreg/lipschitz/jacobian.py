"""Jacobians of a model at given inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._core.model.running import runnable
from .._core.model.shared_copy import shared_weight_copy
from .._core.tensors import backend_flag


def checked(model: nn.Module, inputs: Tensor, purpose: str, training: bool = False) -> nn.Module:
    """A shared-weight copy to differentiate."""
    module = runnable(model, purpose)
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.ndim and len(inputs)):
        raise ValueError(
            f"{purpose} differentiates by the inputs. Pass a non-empty batch as one float tensor."
        )
    for layer in () if training else module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
            raise ValueError(
                f"{purpose} needs independent examples, but a BatchNorm without running statistics mixes the "
                "batch. Use track_running_stats=True or another normalisation."
            )
    with torch.inference_mode(False), torch.enable_grad():
        return shared_weight_copy(module, training=training)


@contextmanager
def outputs_at(
    stand_in: nn.Module,
    inputs: Tensor,
    purpose: str,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] = {},
) -> Iterator[tuple[Tensor, Tensor]]:
    """The inputs and the flattened outputs, joined by a graph even where grad is off."""
    # Neither fused attention nor cuDNN's RNNs have a second derivative.
    recurrent = inputs.is_cuda and any(isinstance(layer, nn.RNNBase) for layer in stand_in.modules())
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        x = (inputs.clone() if inputs.is_inference() else inputs.detach()).requires_grad_()
        with backend_flag(torch.backends.cudnn, "enabled", False) if recurrent else nullcontext():
            output = stand_in(x.clone(), *args, **kwargs)  # the first layer may work in place
        parts = _parts(output)
        if not all(isinstance(part, Tensor) and part.shape[:1] == x.shape[:1] for part in parts):
            raise ValueError(
                f"{purpose} needs outputs whose first axis is the batch, of {len(x)} inputs here."
            )
        rows = [part.reshape(len(x), -1) for part in parts]
        yield x, rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)


def _parts(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def jacobian_rows(x: Tensor, y: Tensor, *, create_graph: bool = False) -> Iterator[Tensor]:
    """For each output, its gradient for every example."""
    for total in y.sum(0):
        (row,) = torch.autograd.grad(
            total, x, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        yield row.reshape(len(x), -1)
