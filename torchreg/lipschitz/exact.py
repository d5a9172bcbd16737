"""Running a model in float64, to check what its graph of one example cannot show."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core.model.shared_copy import shared_weight_copy

_SINGLES = 3


class _InDouble(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__set__"):  # such as .data, which must stay a view
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, _double, (args, kwargs or {}))
        return _double(result) if isinstance(result := func(*args, **kwargs), Tensor) else result


def _double(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def exact_outputs(model: nn.Module, inputs: Tensor) -> Tensor:
    """All outputs side by side, with a row for each example."""
    copy = shared_weight_copy(model)
    for module in copy.modules():  # so that a write to a buffer lasts
        module._buffers.update({name: _double(b) for name, b in module._buffers.items() if b is not None})
    with _InDouble():
        outputs = tree_leaves(copy(inputs.clone()))
    return torch.cat([part.reshape(len(inputs), -1) for part in outputs if isinstance(part, Tensor)], 1)


def refuse_if_batches_differ(model: nn.Module, batch: Tensor, outputs: Tensor) -> None:
    """The graph is of a single example, and `forward` may treat a batch otherwise."""
    for index in range(0, len(batch), -(-len(batch) // _SINGLES)):
        alone, together = exact_outputs(model, batch[index : index + 1])[0], outputs[index]
        if alone.shape != together.shape or (alone - together).norm() > 1e-9 * (1 + outputs.norm()):
            raise ValueError(
                "The model gives an example another output in a batch than alone, so no bound holds for "
                "both. Make its forward the same for every batch size, in eval mode."
            )
