"""Loading a compacted model into a freshly built one."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._core.model.shared_copy import shared_weight_copy
from .._core.model.wrappers import plain_name, unwrap
from .graph import Port
from .layers import Mixing, rule_for
from .narrowing import Kept, narrow

_Module = TypeVar("_Module", bound=nn.Module)


def load_compact(model: _Module, state_dict: Mapping[str, Tensor]) -> _Module:
    """Narrows a freshly built model to fit the state dict of what `compact` returned, and loads it.

    Args:
        model: Built as the original was. It is changed in place, and returned.
        state_dict: From `torch.load` or `safetensors.torch.load_file`. Tied weights need only one name.

    Raises:
        ValueError: The state is of another model. Nothing has changed.

    >>> def build():
    ...     return nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1))
    >>> smaller = nn.Sequential(nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 1))
    >>> load_compact(build(), smaller.state_dict())[0]
    Linear(in_features=4, out_features=2, bias=True)
    """
    if not (isinstance(model, nn.Module) and isinstance(state_dict, Mapping)):
        raise TypeError("Pass the freshly built nn.Module and a state dict, as from torch.load(path).")
    state = OrderedDict((plain_name(name), value) for name, value in state_dict.items())
    if metadata := getattr(state_dict, "_metadata", None):  # some layers read their version from it
        vars(state)["_metadata"] = {plain_name(name): value for name, value in metadata.items()}
    else:
        vars(state)["_metadata"] = vars(unwrap(model).state_dict())["_metadata"]
    trial = shared_weight_copy(unwrap(model), training=True)
    narrowed = _fit(trial, state)
    own = trial.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in state if name in own}
    problems = [f"the model has no {name!r}" for name in state if name not in own]
    for name, tensor in own.items():
        if name not in state and id(tensor) not in loaded:
            problems.append(f"it lacks {name!r}")
        elif name in state and isinstance(tensor, Tensor) and state[name].shape != tensor.shape:
            problems.append(
                f"{name!r} is {tuple(state[name].shape)}, which {tuple(tensor.shape)} does not narrow to"
            )
    advice = "Build the model as the original was built."
    if hasattr(model, "save_pretrained") and any(name not in own for name in state):
        advice = (
            f"save_pretrained renames some models' keys, unless it gets save_original_format=False. {advice}"
        )
    if problems := problems or _narrowed_outputs(trial, narrowed):
        raise ValueError(
            f"This state dict is not of a compacted copy of the model: {'; '.join(problems[:3])}. {advice}"
        )
    _fit(unwrap(model), state)
    unwrap(model).load_state_dict(state, strict=False)
    return model


def _narrowed_outputs(model: nn.Module, kept: Kept) -> list[str]:
    """`compact` narrows a layer's outputs only along with the inputs of a layer that reads them."""
    layers = [path for path, layer in model.named_modules() if isinstance(rule_for(layer), Mixing)]
    sizes = {port: (len(channels), width) for port, (channels, width) in kept.items()}

    def is_read(layer: str, new: int, old: int) -> bool:
        inputs = [size for port, size in sizes.items() if port.side == "in" and port.layer != layer]
        may_be_joined = layer != layers[-1] and (layer != layers[0] or Port(layer, "in") not in sizes)
        return any(
            new * was == now * old or (may_be_joined and was - now >= old - new and was > old)
            for now, was in inputs
        )

    return [
        f"{port.layer!r} has {new} outputs in place of {old}"
        for port, (new, old) in sizes.items()
        if port.side == "out" and not is_read(port.layer, new, old)
    ]


def _fit(model: nn.Module, state: Mapping[str, Tensor]) -> Kept:
    kept = {}
    for path, layer in model.named_modules():
        if (rule := rule_for(layer)) is None:
            continue
        prefix = f"{path}." if path else ""
        if isinstance(rule, Mixing) and layer.bias is None and f"{prefix}bias" in state:  # a folded constant
            zeros = rule.matrix().new_zeros(len(rule.matrix()))
            layer.bias = nn.Parameter(zeros, rule.layer.weight.requires_grad)
        for side in rule.sides():
            for name, (tensor, axis) in rule.tensors(side).items():
                stored = state.get(prefix + name, tensor)
                if stored.ndim == tensor.ndim and stored.shape[axis] < tensor.shape[axis]:
                    kept[Port(path, side)] = torch.arange(stored.shape[axis]), tensor.shape[axis]
    narrow(model, kept)
    return kept
