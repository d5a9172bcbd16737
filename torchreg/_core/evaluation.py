"""The validation gradient, taken without a trace."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from .model.preserve import preserve_state, preserve_state_when_called
from .model.running import own_randomness
from .model.wrappers import Resolved, reshard
from .tensors import is_sharded

_T = TypeVar("_T")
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


def own_reader(loader: _T) -> _T:
    """With persistent workers a loader has a single iterator, which the user's own loop would reset."""
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        loader = copy.copy(loader)
        loader._iterator = None
    return loader


def examples_in(batch: object) -> int | None:
    """The length of its first tensor."""
    parts = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return next((len(part) for part in parts if isinstance(part, Tensor) and part.ndim), None)


class Batches:
    """Reads the validation data round and round. `rounds` and `position` are all its state."""

    def __init__(self, validation: Iterable[object], rounds: int = 0, position: int = 0) -> None:
        self._validation = own_reader(validation)
        self.rounds, self.position = rounds, position
        self._iterator: Iterator[object] | None = None
        self._next = _END

    def peek(self, device: torch.device) -> object:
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

    def take(self, device: torch.device) -> object:
        batch, self._next = self.peek(device), _END
        self.position += 1
        return batch

    def _read(self, position: int, device: torch.device) -> object:
        """A shuffled order is seeded by the round, so a resumed run finds its place again."""
        batch = _END
        for index in range(0 if self._iterator is None else position, position + 1):
            with own_randomness(self.rounds << 24 | index, device):
                if self._iterator is None:
                    self._iterator = iter(self._validation)
                batch = next(self._iterator, _END)
        return batch


class ValidationLoss:
    """The user's loss of the real model in eval mode. Nothing stays changed, `.grad` included."""

    def __init__(self, model: Resolved, loss: Loss, user: str = "Auto") -> None:
        self._model, self._loss, self._name = model, loss, f"{user}'s loss(model, batch)"
        self.called: list[nn.Module] | None = None  # in the first run, and in that order
        self._needs_backward = False

    def with_gradient(
        self, batch: object, weights: Sequence[Tensor], scale: float
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The loss, and `scale` times its gradient."""
        own = list(self._model.modules()) if isinstance(self._model, nn.Module) else []
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(own_randomness(0, weights[0].device))
            stack.callback(reshard, self._model)
            stack.enter_context(preserve_state({*own, *(self.called or ())}, self._teachers(weights)))
            called = (
                stack.enter_context(preserve_state_when_called(own)) if self.called is None else self.called
            )
            with torch.enable_grad():
                value = self._checked(self._loss(self._model, batch))
                if self.called is None:
                    self.called = list(called)
                    self._needs_backward = any(map(is_sharded, weights)) or _is_reentrant(value)
                gradients = self._gradients(scale * value.float(), weights)
        if all(gradient is None for gradient in gradients) and value.isfinite():
            raise ValueError(
                f"{self._name} has no gradient by the weights. Compute a differentiable loss, not an "
                "accuracy, from the model that it is given, without torch.no_grad() or detach()."
            )
        return value.detach(), gradients

    def _checked(self, value: object) -> Tensor:
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{self._name} gave {found}. Return the batch's mean loss as one tensor.")
        return value

    def _parameters(self) -> list[Tensor]:
        return list(self._model.parameters() if isinstance(self._model, nn.Module) else self._model)

    def _teachers(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """A loss may move a momentum teacher, whose parameters get no gradient and mirror those that do."""
        parameters, measured = self._parameters(), set(weights)
        shapes = {p.shape for p in parameters if p.requires_grad}
        return [p for p in parameters if p.grad is None and p.shape in shapes and p not in measured]

    def _gradients(self, value: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if not value.requires_grad:
            return [None] * len(weights)
        if not self._needs_backward:
            return torch.autograd.grad(value, weights, allow_unused=True)
        reshard(self._model)
        with ExitStack() as undo:
            for parameter in {*weights, *self._parameters()}:
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            value.backward()
            return [weight.grad for weight in weights]


def _is_reentrant(value: Tensor) -> bool:
    """Such a checkpoint hides its layers from autograd.grad."""
    seen, pending = set(), [value.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)
