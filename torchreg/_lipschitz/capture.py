"""A model's eval-mode graph, from torch.export, with users' own rules as single nodes."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._model.running import example_input, run_example
from .._model.twin import twin

UserRule = Callable[[Any, tuple[int, ...]], float | Tensor]

_USER_RULES: dict[type[nn.Module], UserRule] = {}


def register_lipschitz_rule(module_type: type[nn.Module], rule: UserRule) -> None:
    """Gives `lipschitz_bound` and `Lipschitz` the constant of a module that maps one tensor to one tensor.

    Args:
        module_type: The class. Subclasses that keep `forward` inherit the rule.
        rule: `rule(module, input_shape)` returns an upper bound. If that is a tensor computed from the
            module's parameters, `Lipschitz` trains them too.

    Raises:
        TypeError: `module_type` is no subclass of nn.Module, or `rule` cannot be called.

    >>> from torchreg import lipschitz_bound
    >>> class Snake(nn.Module):
    ...     def forward(self, x):
    ...         return x + torch.sin(x) ** 2
    >>> register_lipschitz_rule(Snake, lambda module, input_shape: 2.0)
    >>> round(lipschitz_bound(nn.Sequential(Snake(), Snake()), (4,)), 4)
    4.0
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module) and callable(rule)):
        raise TypeError("Pass a subclass of nn.Module and a function of (module, input_shape).")
    _USER_RULES[module_type] = rule


def user_rule(module: nn.Module) -> UserRule | None:
    for cls in type(module).__mro__:
        if cls in _USER_RULES or "forward" in vars(cls):
            return _USER_RULES.get(cls)
    return None


@torch.library.custom_op("torchreg::ruled_module", mutates_args=())
def _ruled_module(x: Tensor, path: str, shape: Sequence[int]) -> Tensor:
    raise RuntimeError("This operator only marks a place in a captured graph.")


@_ruled_module.register_fake
def _(x: Tensor, path: str, shape: Sequence[int]) -> Tensor:
    return x.new_empty(shape)


@dataclass(frozen=True)
class Captured:
    """It names the model's tensors and holds none of them."""

    graph: fx.Graph
    tensor_names: dict[str, str]  # placeholder -> parameter or buffer
    constants: dict[str, Any]  # placeholder or subgraph -> value
    example: Tensor


def structure(model: nn.Module) -> list[object]:
    """Changes when a graph captured from the model has gone stale."""
    return [
        (
            id(module),
            type(module),
            user_rule(module),
            [v for k, v in vars(module).items() if isinstance(v, float) and not k.startswith("_")],
            [(name, p.shape, p.dtype, p.device) for name, p in module.named_parameters(recurse=False)],
        )
        for module in model.modules()
    ]


def capture(model: nn.Module, input_shape: tuple[int, ...]) -> Captured:
    with torch.inference_mode(False), torch.no_grad():
        stand_in = twin(model)
        _mark_ruled_modules(stand_in, input_shape)
        example = example_input(model, input_shape)
        try:
            with warnings.catch_warnings(), torch.autocast(example.device.type, enabled=False):
                warnings.simplefilter("ignore")  # about attributes that pruning sets, on our own copy
                program = torch.export.export(stand_in, (example,), strict=False)
        except Exception as error:
            raise ValueError(
                "torch.export could not capture the model's graph, often because it branches on its input. "
                "Give the part that does so a rule with torchreg.register_lipschitz_rule. "
                f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
            ) from error
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    constants: dict[str, Any] = {
        k: program.constants[v] for k, v in signature.inputs_to_lifted_tensor_constants.items()
    }
    for node in program.graph.find_nodes(op="get_attr", sort=False):
        constants[node.name] = getattr(program.graph_module, node.target)
    return Captured(program.graph, names, constants, example)


def _mark_ruled_modules(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Runs the model once, and then replaces each ruled module's forward with a marker of the same shape."""
    ruled = {path: module for path, module in model.named_modules() if user_rule(module)}
    shapes: dict[tuple[str, torch.Size], torch.Size] = {}

    def record(path: str, forward: Callable[..., Any], x: Tensor, *rest: Any, **options: Any) -> Tensor:
        before = x.shape
        output = forward(x, *rest, **options)
        if not isinstance(output, Tensor) or any(isinstance(v, Tensor) for v in (*rest, *options.values())):
            raise NotImplementedError(
                f"{path!r} has a Lipschitz rule, so it must map one tensor to one tensor."
            )
        shapes[path, before] = output.shape
        return output

    def mark(path: str, x: Tensor, *rest: Any, **options: Any) -> Tensor:
        return torch.ops.torchreg.ruled_module(x, path, shapes[path, x.shape])

    for path, module in ruled.items():
        module.forward = partial(record, path, module.forward)
    run_example(model, input_shape)
    for path, module in ruled.items():
        module.forward = _as_method(module, partial(mark, path))


def _as_method(module: nn.Module, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return (lambda self, x, *rest, **options: forward(x, *rest, **options)).__get__(module)
