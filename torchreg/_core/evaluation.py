"""Running a user's loss on the real model, with or without a gradient, and leaving no trace."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .batches import copied, lent, tensors_in
from .kernels.device import read_together
from .model.helpers import helpers_of
from .model.preserve import own_attributes, preserve_parameters, preserve_state, preserve_state_when_called
from .model.running import own_randomness, refuse_lazy
from .model.wrappers import Model, as_it_runs, as_model, in_fabric_precision, reshard
from .tensors import is_sharded

Loss = Callable[[Any, Any], Any]
Values = Mapping[str, Any]
Through = Callable[[Callable[[], Values]], Values]  # it runs one batch, and may add numbers
Gradient = tuple[Tensor, Sequence[Tensor | None]]


def check_loss(loss: object) -> None:
    if not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}. Pass a function of (model, batch).")


class AsWithoutGraph(TorchFunctionMode):
    """Code that validates counts on running with no gradient when it converts its outputs."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__):
            args = (args[0].detach(), *args[1:])
        return func(*args, **kwargs or {})


def copying_saved_tensors() -> AbstractContextManager[object]:
    """Code that validates may overwrite what a backward pass needs, as when it thresholds its outputs."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy)


class Evaluator:
    """Probes, checks, curves and `fisher` all run the model through this, in eval mode and uncompiled."""

    def __init__(self, model: Model, loss: Loss, user: str) -> None:
        check_loss(loss)
        self.model = as_it_runs(model) if isinstance(model, nn.Module) else as_model(model)
        refuse_lazy(self.parameters(), user)
        self._given, self.loss, self._name = model, loss, f"{user}'s loss(model, batch)"
        self.called: list[nn.Module] | None = None  # in the first run, and in that order
        self._is_reentrant: bool | None = None
        self._overwrites: bool | None = None

    def parameters(self) -> list[Tensor]:
        return list(self.model.parameters() if isinstance(self.model, nn.Module) else self.model)

    def device(self) -> torch.device:
        return next((p.device for p in self.parameters()), torch.device("cpu"))

    def weight_layers(self) -> list[nn.Module]:
        """Those that ran and have a weight matrix, in that order."""
        return [layer for layer in self.called or () if any(p.ndim > 1 for p in layer.parameters(False))]

    def dense_first_layer(self) -> nn.Linear | None:
        first = next(iter(self.weight_layers()), None)
        return first if isinstance(first, nn.Linear) else None

    def modules(self) -> list[nn.Module]:
        return list(self.model.modules()) if isinstance(self.model, nn.Module) else []

    @contextmanager
    def _evaluating(self) -> Iterator[list[Tensor]]:
        """Gives the parameters."""
        own, parameters = self.modules(), self.parameters()
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(own_randomness(0, self.device()))
            stack.callback(reshard, self.model)
            # Autocast keeps its copies of the weights, with or without a graph, until its block ends.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(preserve_state({*own, *(self.called or ())}))
            stack.enter_context(own_attributes(*helpers_of(own[0], own[0]) if own else ()))
            in_fabric_precision(self._given)
            called: Iterable[nn.Module] | None = self.called
            if called is None:
                called = stack.enter_context(preserve_state_when_called(own))
            yield parameters
            self.called = list(called)

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        """For any code of the user's that evaluates the model."""
        with self._evaluating() as parameters, torch.no_grad(), preserve_parameters(parameters):
            yield

    def _values(self, batch: object) -> Values:
        """What the loss returns, with the loss itself under "loss"."""
        try:
            output = self.loss(self.model, batch)
        except (AttributeError, LookupError, TypeError, AssertionError, RuntimeError) as error:
            if self.called is not None or isinstance(error, torch.OutOfMemoryError):
                raise
            problem = f"{self._name} failed on its first batch: {type(error).__name__}: {error}."
            raise ValueError(f"{problem} {self._advice(batch)}") from error
        values = output if isinstance(output, Mapping) and "loss" in output else {"loss": output}
        if not is_number(value := values["loss"]):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{self._name} gave {found}. Return the batch's mean loss as one tensor.")
        return values

    def _advice(self, batch: object) -> str:
        devices = {tensor.device for tensor in tensors_in(batch)}
        if devices and self.device() not in devices:
            return (
                f"The batch is on {devices.pop()} and the model on {self.device()}, so move it in the loss."
            )
        return (
            "It gets the model in eval mode. If the model gives its loss only in training mode, call "
            "model.train() in the loss."
        )

    def scores(self, batches: Iterable[object], through: Through = operator.call) -> list[dict[str, float]]:
        """For each batch, its loss and the other numbers that the loss returns.

        A metric object, as in torchmetrics, is computed once at the end, and each batch has that value.
        """
        found: list[dict[str, Any]] = []
        metrics: dict[str, Any] = {}
        with self.without_trace():
            for batch in batches:
                with lent(batch) as own:
                    values = through(partial(self._values, own))
                    found.append({key: _own(value) for key, value in values.items() if is_number(value)})
                metrics |= {key: value for key, value in values.items() if hasattr(value, "compute")}
            computed = {key: value for key, metric in metrics.items() if is_number(value := metric.compute())}
        found = [values | computed for values in found]
        numbers = iter(read_together([value for values in found for value in values.values()]))
        return [{key: next(numbers) for key in values} for values in found]

    def gradient(self, batch: object, weights: Sequence[Tensor], scale: float = 1.0) -> Gradient:
        """The batch's loss, and `scale` times its gradient."""
        if self._overwrites is None:
            self._overwrites = False
            try:
                return self._gradient(batch, weights, scale)
            except RuntimeError:  # any other fault comes again
                self._overwrites = True
        with copying_saved_tensors() if self._overwrites else nullcontext():
            return self._gradient(batch, weights, scale)

    def _gradient(self, batch: object, weights: Sequence[Tensor], scale: float) -> Gradient:
        is_split = any(map(is_sharded, weights))
        with self._evaluating() as parameters, torch.enable_grad(), ExitStack() as undo:
            leaves = self._stand_ins(weights, undo) if self._is_reentrant and not is_split else weights
            with preserve_parameters(parameters):
                value = torch.as_tensor(self._values(copied(batch))["loss"])
            if self._is_reentrant is None:
                self._is_reentrant = _has_reentrant_checkpoint(value)
                if self._is_reentrant and not is_split:
                    leaves = self._stand_ins(weights, undo)
                    value = self._values(copied(batch))["loss"]
            gradients: Sequence[Tensor | None] = [None] * len(weights)
            if value.requires_grad and (self._is_reentrant or is_split):
                gradients = self._by_backward(scale * value.float(), leaves, undo)
            elif value.requires_grad:
                gradients = torch.autograd.grad(scale * value.float(), weights, allow_unused=True)
        if all(gradient is None for gradient in gradients) and value.isfinite():
            raise ValueError(
                f"{self._name} has no gradient by the weights. Compute a differentiable loss, not an "
                "accuracy, from the trained weights, not their average, without torch.no_grad() or detach()."
            )
        return value.detach(), gradients

    def _stand_ins(self, weights: Sequence[Tensor], undo: ExitStack) -> list[Tensor]:
        """Leaves that share the parameters' memory. `backward` would fire DDP's hooks on the real ones."""
        leaves: dict[Tensor, nn.Parameter] = {}
        for module in self.modules():
            undo.callback(module._parameters.update, dict(module._parameters))
            for name, parameter in module._parameters.items():
                if parameter is not None and parameter.requires_grad:
                    module._parameters[name] = leaves.setdefault(parameter, nn.Parameter(parameter.detach()))
        return [leaves.get(weight, weight) for weight in weights]

    def _by_backward(self, value: Tensor, leaves: Sequence[Tensor], undo: ExitStack) -> list[Tensor | None]:
        reshard(self.model)
        for parameter in {*leaves, *self.parameters()}:
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        value.backward()
        return [leaf.grad for leaf in leaves]


def _own(number: object) -> object:
    """A view would hold on to a whole output."""
    return number.detach().clone() if isinstance(number, Tensor) else number


def is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)


def _has_reentrant_checkpoint(value: Tensor) -> bool:
    """Such a checkpoint hides its layers from autograd.grad."""
    seen, pending = set(), [value.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)
