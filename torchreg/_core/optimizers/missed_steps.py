"""The warning that weights move while no hook fires."""

import warnings

from torch import Tensor
from torch.optim import Optimizer

from ..tensors import local, parameters_of

_MOVES = 3  # SAM moves the weights once on the way to its step
_ACCUMULATION = 64  # once the hook has fired, so many backward passes go by before weights are read back
_SAMPLE = 1024


class MissedStepMonitor:
    """Follows the backward passes of one weight."""

    def __init__(self, optimizer: Optimizer, name: str) -> None:
        self._name, self._patience = name, 0
        self._passes = self._moves = 0
        self._sample: Tensor | None = None
        weights = [p for p in parameters_of(optimizer) if p.requires_grad and p.is_leaf]
        self._hook = weights[-1].register_post_accumulate_grad_hook(self._after_backward) if weights else None

    def fired(self) -> None:
        self._passes, self._moves, self._sample, self._patience = 0, 0, None, _ACCUMULATION

    def remove(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _after_backward(self, weight: Tensor) -> None:
        self._passes += 1
        if self._passes <= self._patience or self._moves >= _MOVES:
            return
        flat = local(weight.detach()).flatten()
        sample = flat[:: len(flat) // _SAMPLE + 1].nan_to_num().cpu().clone()
        self._moves += self._sample is not None and not sample.equal(self._sample)
        self._sample = sample
        if self._moves == _MOVES:
            warnings.warn(
                f"The weights are moving, but the step() of {self._name} has not run, so torchreg is doing "
                "nothing. Attach to the optimizer that steps, or add the penalty to the loss.",
                stacklevel=2,
            )
