"""Recording what layers put out in a forward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

_SEQUENCE_LAYERS = (
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.Transformer,
)


class Output(NamedTuple):
    name: str  # of the layer
    tensor: Tensor
    example_axis: int = 0
    sequences: int | None = None  # in a packed one

    @classmethod
    def of(cls, name: str, module: nn.Module, output: object) -> "Output":
        first = output[0] if type(output) is tuple and output else output
        tensor = next((part for part in tree_leaves(output) if isinstance(part, Tensor)), None)
        if tensor is None or not tensor.is_floating_point():
            raise TypeError(f"{name!r} returns no float tensor. Give Activity another layer.")
        if isinstance(first, PackedSequence):
            return cls(name, tensor, sequences=int(first.batch_sizes[0]))
        if not isinstance(module, _SEQUENCE_LAYERS):
            return cls(name, tensor)
        if tensor.ndim == 2:
            return cls(name, tensor, sequences=1)
        is_batch_first = next(m.batch_first for m in module.modules() if hasattr(m, "batch_first"))
        return cls(name, tensor, example_axis=0 if is_batch_first else 1)

    def by_token(self, mask: Tensor | None) -> "Output":
        """A router of experts flattens the batch and the length."""
        if mask is None or mask.ndim < 2 or self.sequences or self.tensor.shape[:-1] != (mask.numel(),):
            return self
        return self._replace(tensor=self.tensor.unflatten(0, mask.shape))


class _Recorded(NamedTuple):
    call: tuple[str, int, bool]  # the layer, its place in the pass, and whether it was training
    output: Output
    version: int | None
    copy: Tensor | None


def _is_in_backward() -> bool:
    """Where gradient checkpointing runs a layer again."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


class Recorder:
    """A pass ends when a module that was called from outside is called from outside again."""

    def __init__(self) -> None:
        self.outputs: list[_Recorded] = []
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
        found = Output.of(name, module, output)
        output = found.tensor
        call = name, len(self.outputs), module.training
        version = None if torch.compiler.is_compiling() or output.is_inference() else output._version
        is_safe = version is not None and call in self._intact
        self.outputs = [*self.outputs, _Recorded(call, found, version, None if is_safe else output.clone())]

    def take(self) -> list[Output]:
        outputs, self.outputs, self._entered = self.outputs, [], []
        if not outputs:
            raise ValueError(
                "None of Activity's layers has run since it was made or last called. Call the model first, "
                "and the term once for each forward pass."
            )
        return [each.output._replace(tensor=self._as_it_was(each)) for each in outputs]

    def _as_it_was(self, recorded: _Recorded) -> Tensor:
        (name, _, is_training), tensor = recorded.call, recorded.copy
        if recorded.version is not None and recorded.output.tensor._version == recorded.version:
            self._intact.add(recorded.call)
            tensor = recorded.output.tensor
        if tensor is None:
            self._intact.discard(recorded.call)
            raise ValueError(f"A layer has begun to overwrite the output of {name!r}. Give it inplace=False.")
        if is_training and torch.is_grad_enabled() and not tensor.requires_grad:
            raise ValueError(
                f"The output of {name!r} has no graph, so the penalty could not train it. Unfreeze the "
                "layer, run it outside torch.no_grad(), and checkpoint with use_reentrant=False."
            )
        return tensor

    def __reduce__(self) -> tuple[type["Recorder"], tuple[()]]:
        return Recorder, ()
