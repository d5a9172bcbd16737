"""The validation gradient, taken without a trace."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._model.running import differentiable_twin, own_randomness

Loss = Callable[[Any, Any], Tensor]

_END = object()


def check_validation(validation: object) -> None:
    if isinstance(validation, Iterator):
        raise ValueError(
            f"validation is a {type(validation).__name__}, which can be read only once. Pass a DataLoader or "
            "a list of batches."
        )
    if not (isinstance(validation, Iterable) or hasattr(validation, "__getitem__")):
        raise TypeError(
            f"validation is a {type(validation).__name__}. Pass a DataLoader or a list of batches."
        )


class Batches:
    """Reads the validation data round and round. `rounds` and `position` are all its state."""

    def __init__(self, validation: Iterable[Any], rounds: int = 0, position: int = 0) -> None:
        if isinstance(validation, DataLoader) and validation.persistent_workers:
            # It has a single iterator, which the user's own validation loop would reset.
            validation = copy.copy(validation)
            validation._iterator = None
        self._validation = validation
        self.rounds, self.position = rounds, position
        self._iterator: Iterator[Any] | None = None
        self._next: Any = _END

    def peek(self, device: torch.device) -> Any:
        if self._next is _END:
            self._next = self._read(self.position, device)
        if self._next is _END and self.position:
            self.rounds, self.position, self._iterator = self.rounds + 1, 0, None
            self._next = self._read(0, device)
        if self._next is _END:
            problem = "gave no batch when it was read again" if self.rounds else "is empty"
            raise ValueError(
                f"The validation data {problem}. Pass a DataLoader or a list with at least one batch."
            )
        return self._next

    def take(self, device: torch.device) -> Any:
        batch, self._next = self.peek(device), _END
        self.position += 1
        return batch

    def _read(self, position: int, device: torch.device) -> Any:
        """A shuffled order is seeded by the round, so a resumed run finds its place again."""
        batch = _END
        for index in range(0 if self._iterator is None else position, position + 1):
            with own_randomness(self.rounds << 24 | index, device):
                if self._iterator is None:
                    self._iterator = iter(self._validation)
                batch = next(self._iterator, _END)
        return batch


def validation_gradient(
    model: nn.Module | list[Tensor], loss: Loss, batch: Any, parameters: Sequence[Tensor], scale: float
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """The loss in eval mode, and `scale` times its gradient. Nothing is written to `.grad`."""
    with torch.inference_mode(False), torch.enable_grad(), own_randomness(0, parameters[0].device):
        stand_in, loss = differentiable_twin(model, loss) if isinstance(model, nn.Module) else (model, loss)
        value = loss(stand_in, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(
                f"Auto's loss(model, batch) gave {found}. Return the batch's mean loss as one tensor."
            )
        gradients: Sequence[Tensor | None] = [None] * len(parameters)
        if value.requires_grad:
            gradients = torch.autograd.grad(scale * value.float(), parameters, allow_unused=True)
    if all(gradient is None for gradient in gradients) and value.isfinite():
        raise ValueError(
            "Auto's loss(model, batch) has no gradient by the penalised weights. Compute a differentiable "
            "loss, not an accuracy, from the model that it is given, without torch.no_grad() or detach()."
        )
    return value.detach(), gradients
