"""How much each weight matters to a task."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._core.batches import examples_in
from .._core.evaluation import Evaluator, Loss
from .._core.model.running import own_randomness, runnable
from .._core.model.wrappers import parameters_by_name
from .._core.tensors import squared, upcast


def fisher(model: nn.Module, batches: Iterable[object], loss: Loss) -> dict[str, Tensor]:
    """The mean squared gradient of the batches, by parameter name: an `importance` for `L2SP`.

    With one example per batch, this is the diagonal of the empirical Fisher information. Larger batches
    give smaller values, which a larger strength makes up for.

    Args:
        model: It runs in eval mode, and is left as it is. Frozen parameters get zeros.
        batches: Of the task to remember. Each counts by its examples.
        loss: `loss(model, batch)` gives one batch's loss.

    Raises:
        ValueError: There are no batches, or the loss has no gradient.

    >>> layer = nn.Linear(1, 1, bias=False)
    >>> fisher(layer, torch.tensor([[1.0], [3.0]]), lambda model, x: model(x).sum())
    {'weight': tensor([[5.]])}
    """
    module = runnable(model, "fisher")
    named = parameters_by_name(module)
    trained = {name: p for name, p in named.items() if p.requires_grad}
    if not trained:
        raise ValueError("fisher found no trainable parameter. Unfreeze the model first.")
    weights, evaluator, examples = list(trained.values()), Evaluator(module, loss, "fisher"), 0
    with torch.inference_mode(False), own_randomness(0, weights[0].device):
        totals = {name: torch.zeros_like(upcast(p).real) for name, p in named.items()}
        for batch in batches:
            examples += (size := examples_in(batch) or 1)
            gradients = evaluator.gradient(batch, weights)[1]
            for name, gradient in zip(trained, gradients, strict=True):
                if gradient is not None:
                    totals[name] += size * squared(upcast(gradient.to_dense()))
    if not examples:
        raise ValueError("fisher got no batches. Pass a DataLoader or a list with at least one.")
    return {name: total / examples for name, total in totals.items()}
