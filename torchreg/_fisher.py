"""How much each weight matters to a task."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ._model.running import differentiable_twin, own_randomness, runnable
from ._model.wrappers import plain_name
from ._tensors import squared, widen


def fisher(model: nn.Module, batches: Iterable[Any], loss: Callable[[Any, Any], Tensor]) -> dict[str, Tensor]:
    """The mean squared gradient over the batches, by parameter name: an `importance` for `L2SP`.

    With one example per batch, this is the diagonal of the empirical Fisher information. Larger batches
    give smaller values, which a larger strength makes up for.

    Args:
        model: It runs in eval mode, and is left as it is. Frozen parameters get zeros.
        batches: Of the task to remember.
        loss: `loss(model, batch)` gives one batch's loss.

    Raises:
        ValueError: There are no batches, or the loss has no gradient.

    >>> layer = nn.Linear(1, 1, bias=False)
    >>> fisher(layer, torch.tensor([[1.0], [3.0]]), lambda model, x: model(x).sum())
    {'weight': tensor([[5.]])}
    """
    named = {plain_name(name): p for name, p in runnable(model, "fisher").named_parameters()}
    trained = {name: p for name, p in named.items() if p.requires_grad}
    if not trained:
        raise ValueError("fisher found no trainable parameter. Unfreeze the model first.")
    count, device = 0, next(iter(trained.values())).device
    with torch.inference_mode(False), torch.enable_grad(), own_randomness(0, device):
        totals = {name: torch.zeros_like(widen(p).real) for name, p in named.items()}
        stand_in, loss = differentiable_twin(model, loss)
        for batch in batches:
            value = loss(stand_in, batch)
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise ValueError("fisher's loss(model, batch) must return one number that has a gradient.")
            gradients = torch.autograd.grad(value, list(trained.values()), materialize_grads=True)
            for name, gradient in zip(trained, gradients, strict=True):
                totals[name] += squared(widen(gradient.to_dense()))
            count += 1
    if not count:
        raise ValueError("fisher got no batches. Pass a DataLoader or a list with at least one.")
    return {name: total / count for name, total in totals.items()}
