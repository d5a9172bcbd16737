"""A penalty on what layers put out."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn

from .._core.checks import check_choice, check_module
from .._core.model.outputs import Output, Recorder
from .._core.model.selection import Patterns, as_patterns
from .._core.model.wrappers import plain_name, unwrap
from .._core.tensors import add_up, full_precision
from .base import Penalty, check_penalty
from .logits import OnLogits
from .mcp import MCP
from .shrinkage import L1, L2, ElasticNet

_FREE_AT_ZERO = (L1, L2, ElasticNet, MCP)


class Activity:
    """A penalty on layers' outputs in the last forward pass, as a term of the loss: `loss + term(mask=None)`.

    The term is the penalty over the number of examples or tokens, summed over the layers' calls. `mask` has
    the outputs' leading axes, or as many entries as an output that is flattened to a row for each token. Its
    zeros leave positions out of both. A tuple counts by its first tensor.

    Args:
        penalty: One that takes a plain tensor, such as `L1`, `ZLoss` or `NegativeEntropy`.
        model: Its `state_dict` stays as it is.
        layers: Module names, globs on them or module types, one or several.
        per: "example" counts the first axis, or the second where a layer has `batch_first=False`. "token"
            counts all axes but the last.

    Raises:
        ValueError: A pattern matches no module. When called: no layer has run since the last call, the mask
            has another shape, or an output has no graph in training.

    >>> model = nn.Sequential(nn.Identity())
    >>> term = Activity(L1(0.5), model, "0")
    >>> _ = model(torch.tensor([[1.0, -3.0], [0.0, 4.0]], requires_grad=True))
    >>> term().item()
    2.0
    """

    def __init__(self, penalty: Penalty, model: nn.Module, layers: Patterns, *, per: str = "example") -> None:
        check_on_tensors(penalty)
        check_module("Activity", model)
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise ValueError("Activity cannot tell DataParallel's replicas from repeated calls. Use DDP.")
        self.penalty, self.per = penalty, check_choice("per", per, ("example", "token"))
        self._recorder = Recorder()
        modules = {plain_name(name): m for name, m in unwrap(model).named_modules(remove_duplicate=False)}
        chosen = _matching(modules, as_patterns("layers", layers))
        watched, recorder = {modules[name]: name for name in chosen}, self._recorder
        around = {m: name for name, m in modules.items() if any(_contains(name, each) for each in chosen)}
        self._hooks = [m.register_forward_hook(partial(recorder.record, name)) for m, name in watched.items()]
        for module, name in around.items():
            self._hooks.append(module.register_forward_pre_hook(partial(recorder.enter, name)))
            self._hooks.append(module.register_forward_hook(partial(recorder.leave, name), always_call=True))

    def __call__(self, mask: Tensor | None = None) -> Tensor:
        terms = []
        for output in self._outputs():
            output = output.by_token(mask)
            shape = output.tensor.shape
            if mask is not None and not (0 < mask.ndim < len(shape) and mask.shape == shape[: mask.ndim]):
                raise ValueError(
                    f"The mask has the shape {tuple(mask.shape)}, and the output of {output.name!r} has "
                    f"{tuple(shape)}. Pass a mask with the output's leading axes."
                )
            terms.append(self._total(output.tensor, mask) / self._count(output, mask))
        return add_up(terms)

    def _outputs(self) -> list[Output]:
        return self._recorder.take()

    def _total(self, output: Tensor, mask: Tensor | None) -> Tensor:
        """Picking the positions would make the host wait, so where zeros cost nothing they stand in."""
        if mask is None:
            return self.penalty(output)
        kept = mask.to(output.device, torch.bool, non_blocking=mask.is_cpu)
        kept_entries = kept.view(*kept.shape, *[1] * (output.ndim - kept.ndim))
        if isinstance(self.penalty, OnLogits):
            with full_precision(output.device):
                values = self.penalty.by_position(output)
            return self.penalty.strength * values.where(kept_entries[..., 0], 0).sum()
        if all(type(part) in _FREE_AT_ZERO for _, part in self.penalty._summands()):
            return self.penalty(output.where(kept_entries, 0))
        return self.penalty(output[kept])

    def _count(self, output: Output, mask: Tensor | None) -> Tensor | int:
        shape, axis = output.tensor.shape, output.example_axis
        if self.per == "token":
            positions = 1 if mask is None else mask.bool().sum().clamp_min(1).to(output.tensor.device)
            return positions * max(shape[0 if mask is None else mask.ndim : -1].numel(), 1)
        if mask is None or mask.ndim <= axis:
            return max(output.sequences or shape[axis:][:1].numel(), 1)
        is_real = mask.bool().movedim(axis, 0).reshape(shape[axis], -1).any(1)
        return is_real.sum().clamp_min(1).to(output.tensor.device)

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
