"""A penalty on what layers put out."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._core.checks import check_choice
from .._core.model.selection import Patterns, as_patterns
from .._core.model.wrappers import plain_name, unwrap
from .._core.tensors import add_up, full_precision
from .base import Penalty, check_penalty
from .logits import OnLogits


class Activity:
    """A penalty on layers' outputs in the last forward pass, as a term of the loss: `loss + term(mask=None)`.

    The term is the penalty over the number of examples or tokens, summed over the layers' calls. `mask` has
    the outputs' leading axes, and its zeros leave positions out of both. A tuple counts by its first tensor.

    Args:
        penalty: One that takes a plain tensor, such as `L1`, `ZLoss` or `NegativeEntropy`.
        model: Its `state_dict` stays as it is.
        layers: Module names, globs on them or module types, one or several.
        per: "example" counts the first axis, and "token" all axes but the last.

    Raises:
        ValueError: A pattern matches no module. When called: no layer has run since the last call, the mask
            has another shape, or an output has no graph in training.

    >>> from torchreg import L1
    >>> model = nn.Sequential(nn.Identity())
    >>> term = Activity(L1(0.5), model, "0")
    >>> _ = model(torch.tensor([[1.0, -3.0], [0.0, 4.0]], requires_grad=True))
    >>> term().item()
    2.0
    """

    def __init__(self, penalty: Penalty, model: nn.Module, layers: Patterns, *, per: str = "example") -> None:
        check_on_tensors(penalty)
        if not isinstance(model, nn.Module):
            raise TypeError(f"Activity watches layers, so pass the nn.Module, not a {type(model).__name__}.")
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise ValueError("Activity cannot tell DataParallel's replicas from repeated calls. Use DDP.")
        self.penalty, self.per = penalty, check_choice("per", per, ("example", "token"))
        self._recorder = _Recorder()
        modules = {
            plain_name(name): module for name, module in unwrap(model).named_modules(remove_duplicate=False)
        }
        chosen = _matching(modules, as_patterns("layers", layers))
        names = {modules[name]: name for name in chosen}
        around = {
            module: name
            for name, module in modules.items()
            if any(_contains(name, inner) for inner in chosen)
        }
        self._hooks = [
            m.register_forward_hook(partial(self._recorder.record, name)) for m, name in names.items()
        ]
        for module, name in around.items():
            self._hooks.append(module.register_forward_pre_hook(partial(self._recorder.enter, name)))
            self._hooks.append(
                module.register_forward_hook(partial(self._recorder.leave, name), always_call=True)
            )

    def __call__(self, mask: Tensor | None = None) -> Tensor:
        terms = []
        for name, output in self._outputs():
            if mask is not None and not (
                0 < mask.ndim < output.ndim and mask.shape == output.shape[: mask.ndim]
            ):
                raise ValueError(
                    f"The mask has the shape {tuple(mask.shape)}, and the output of {name!r} has "
                    f"{tuple(output.shape)}. Pass a mask with the output's leading axes."
                )
            terms.append(self._total(output, mask) / self._count(output, mask))
        return add_up(terms)

    def _outputs(self) -> list[tuple[str, Tensor]]:
        return self._recorder.take()

    def _total(self, output: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return self.penalty(output)
        kept = mask.to(output.device, torch.bool)
        if isinstance(self.penalty, OnLogits):  # picking the positions first would copy the logits
            with full_precision(output.device):
                return self.penalty.strength * self.penalty.by_position(output)[kept].sum()
        return self.penalty(output[kept])

    def _count(self, output: Tensor, mask: Tensor | None) -> Tensor | int:
        if mask is None:
            return max(output.shape[: 1 if self.per == "example" else -1].numel(), 1)
        kept = mask.to(output.device, torch.bool)
        if self.per == "example":
            return kept.reshape(len(kept), -1).any(1).sum().clamp_min(1)
        return kept.sum().clamp_min(1) * output.shape[mask.ndim : -1].numel()

    def remove(self) -> None:
        """Takes the hooks off the model."""
        while self._hooks:
            self._hooks.pop().remove()
        self._recorder.outputs.clear()


def check_on_tensors(penalty: Penalty) -> None:
    check_penalty(penalty)
    for _, part in penalty._summands():
        if part._needs_model or part._selector.include or part._selector.exclude or part._selector.stacked:
            raise ValueError(
                f"{part} reads a model, and an output is a plain tensor. Use a penalty such as L1(1e-4)."
            )


def _contains(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _matching(modules: dict[str, nn.Module], patterns: Sequence[type | str]) -> list[str]:
    chosen = []
    for pattern in patterns or ["<nothing>"]:
        if isinstance(pattern, type):
            matches = [name for name, module in modules.items() if isinstance(module, pattern)]
        else:  # PEFT puts the model's own names under a prefix
            matches = [name for name in modules if fnmatchcase(name, pattern)]
            matches = matches or [
                name for name in modules if fnmatchcase(name, f"base_model.model.{pattern}")
            ]
        if not matches:
            names = list(filter(None, modules))
            raise ValueError(
                f"{pattern!r} matches no module. Use a module type or a glob on whole names, which are: "
                f"{', '.join(names[:8])}{', ..., ' + names[-1] if len(names) > 8 else ''}."
            )
        chosen += matches
    return chosen


class _Output(NamedTuple):
    call: tuple[str, int, bool]  # the layer, its place in the pass, and whether it was training
    tensor: Tensor
    version: int | None
    copy: Tensor | None


def _is_in_backward() -> bool:
    """Where gradient checkpointing runs a layer again."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


class _Recorder:
    """A pass ends when a module that was called from outside is called from outside again."""

    def __init__(self) -> None:
        self.outputs: list[_Output] = []
        self._running: list[str] = []
        self._entered: list[str] = []
        self._intact: set[tuple[str, int, bool]] = set()  # calls whose output no later layer has overwritten

    def enter(self, name: str, module: nn.Module, args: object) -> None:
        if _is_in_backward():
            return
        if not name or name in self._running:  # Ctrl-C skips `leave`
            self._running = []
        if not self._running:
            if not name or name in self._entered or "" in self._entered:
                self.outputs, self._entered = [], []
            self._entered = [*self._entered, name]
        self._running = [*self._running, name]

    def leave(self, name: str, module: nn.Module, args: object, output: object) -> None:
        if not _is_in_backward():
            self._running = self._running[:-1]

    def record(self, name: str, module: nn.Module, args: object, output: Any) -> None:
        if _is_in_backward():
            return
        if not isinstance(output, Tensor):
            output = next((part for part in tree_leaves(output) if isinstance(part, Tensor)), None)
        if output is None or not output.is_floating_point():
            raise TypeError(f"{name!r} returns no float tensor. Give Activity another layer.")
        call = name, len(self.outputs), module.training
        version = None if torch.compiler.is_compiling() or output.is_inference() else output._version
        is_safe = version is not None and call in self._intact
        self.outputs = [*self.outputs, _Output(call, output, version, None if is_safe else output.clone())]

    def take(self) -> list[tuple[str, Tensor]]:
        outputs, self.outputs, self._entered = self.outputs, [], []
        if not outputs:
            raise ValueError(
                "None of Activity's layers has run since it was made or last called. Call the model first, "
                "and the term once for each forward pass."
            )
        return [(output.call[0], self._as_it_was(output)) for output in outputs]

    def _as_it_was(self, output: _Output) -> Tensor:
        (name, _, is_training), tensor = output.call, output.copy
        if output.version is not None and output.tensor._version == output.version:
            self._intact.add(output.call)
            tensor = output.tensor
        if tensor is None:
            self._intact.discard(output.call)
            raise ValueError(f"A layer has begun to overwrite the output of {name!r}. Give it inplace=False.")
        if is_training and torch.is_grad_enabled() and not tensor.requires_grad:
            raise ValueError(
                f"The output of {name!r} has no graph, so the penalty could not train it. Unfreeze the "
                "layer, run it outside torch.no_grad(), and checkpoint with use_reentrant=False."
            )
        return tensor

    def __reduce__(self) -> tuple[type["_Recorder"], tuple[()]]:
        return _Recorder, ()
