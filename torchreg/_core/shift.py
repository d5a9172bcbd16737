"""What the first training batch tells: its size, and whether the validation inputs resemble it."""

import torch
from torch import Tensor, nn

from .batches import examples_in, first_tensor

_MOST = 256  # rows and columns of a sample
_DIFFERENT = 4.0  # a mean squared z-score, which is 1 where both are drawn alike


class FirstBatch:
    """A hook that sees one forward pass in training, and then removes itself."""

    def __init__(self, module: nn.Module | None = None) -> None:
        self.examples: int | None = None
        self.sample: Tensor | None = None
        self._hook = None if module is None else module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: object = (), kwargs: object = None) -> None:
        if self._hook and not torch.compiler.is_compiling() and torch.is_grad_enabled() and module.training:
            self.examples, self.sample = examples_in((args, kwargs)), sample_of((args, kwargs))
            self.remove()

    def remove(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def __reduce__(self) -> tuple[type["FirstBatch"], tuple[()]]:
        """In a copy of the model it does nothing."""
        return FirstBatch, ()


def sample_of(inputs: object) -> Tensor | None:
    """Some rows and columns of the first tensor, if it holds measurements and not codes."""
    tensor = first_tensor(inputs)
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if tensor is None or not (is_plain and tensor.is_floating_point() and tensor.numel()):
        return None
    rows = tensor.detach().reshape(len(tensor), -1)
    return rows[:: len(rows) // _MOST + 1, :: max(rows.shape[1] // _MOST - 1, 0) | 1].to(
        "cpu", torch.float32, copy=True
    )


def are_shifted(training: Tensor | None, validation: list[Tensor | None]) -> bool:
    """Whether the inputs' means or spreads differ by more than chance explains."""
    if training is None or any(part is None or part.shape[1] != training.shape[1] for part in validation):
        return False
    both, count = torch.cat([training, *(part for part in validation if part is not None)]), len(training)
    for values in (both, (both - both.mean(0)).abs()):
        variance = values.var(0, correction=0) * (1 / count + 1 / max(len(both) - count, 1))
        scores = (values[:count].mean(0) - values[count:].mean(0)).square() / variance
        if scores[variance > 1e-12 * both.square().mean(0)].mean() > _DIFFERENT:
            return True
    return False
