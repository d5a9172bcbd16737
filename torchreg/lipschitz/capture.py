"""A model's eval-mode graph, from torch.export, with users' own rules as single nodes."""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._core.model.running import example_input, run_example
from .._core.model.shared_copy import shared_weight_copy
from .user_rules import user_rule


@cache
def _ruled_module() -> Callable[..., Tensor]:
    """The operator that marks a ruled module in a graph. Defining it imports the compiler, so that waits."""

    @torch.library.custom_op("torchreg::ruled_module", mutates_args=())
    def marker(x: Tensor, path: str, shape: Sequence[int]) -> Tensor:
        raise RuntimeError("This operator only marks a place in a captured graph.")

    marker.register_fake(lambda x, path, shape: x.new_empty(shape))
    return marker


@dataclass(frozen=True)
class Captured:
    """It names the model's tensors and holds none of them."""

    graph: fx.Graph
    tensor_names: dict[str, str]  # placeholder -> parameter or buffer
    constants: dict[str, Any]  # placeholder or subgraph -> value
    example: Tensor
    aliasing: dict[str, bool]  # ruled modules that share memory with their input -> whether they write to it


# torch.export changes how every module is called, in all threads. Hold this while capturing or running one.
EXPORTING = threading.RLock()


def capture(model: nn.Module, input_shape: tuple[int, ...]) -> Captured:
    with EXPORTING, torch.inference_mode(False), torch.no_grad():
        stand_in = shared_weight_copy(model)
        aliasing = _mark_ruled_modules(stand_in, input_shape)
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
    lifted = signature.inputs_to_lifted_tensor_constants
    constants: dict[str, Any] = {name: program.constants[key] for name, key in lifted.items()}
    for node in program.graph.find_nodes(op="get_attr", sort=False):
        constants[node.name] = getattr(program.graph_module, node.target)
    return Captured(program.graph, names, constants, example, aliasing)


def _mark_ruled_modules(model: nn.Module, input_shape: tuple[int, ...]) -> dict[str, bool]:
    """Runs the model once, and then replaces each ruled module's forward with a marker of the same shape."""
    ruled = {path: module for path, module in model.named_modules() if user_rule(module)}
    shapes: dict[tuple[str, torch.Size], torch.Size] = {}
    aliasing: dict[str, bool] = {}
    marker = _ruled_module()

    def record(path: str, forward: Callable[..., Any], x: Tensor, *rest: Any, **options: Any) -> Tensor:
        before, version = x.shape, x._version
        output = forward(x, *rest, **options)
        if not isinstance(output, Tensor) or any(isinstance(v, Tensor) for v in (*rest, *options.values())):
            raise NotImplementedError(
                f"{path!r} has a Lipschitz rule, so it must map one tensor to one tensor."
            )
        if x._version != version or output.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
            aliasing[path] = aliasing.get(path, False) or x._version != version
        shapes[path, before] = output.shape
        return output

    def mark(path: str, x: Tensor, *rest: Any, **options: Any) -> Tensor:
        return marker(x, path, shapes[path, x.shape])

    for path, module in ruled.items():
        module.forward = partial(record, path, module.forward)
    run_example(model, input_shape)
    for path, module in ruled.items():
        module.forward = _as_method(module, partial(mark, path))
    return aliasing


def _as_method(module: nn.Module, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return (lambda self, x, *rest, **options: forward(x, *rest, **options)).__get__(module)
