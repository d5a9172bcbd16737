"""Argument checks, so that a bad value fails where it was given."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from torch import Tensor, nn

State = dict[str, Any]
"""Numbers, texts, tensors, and lists and dicts of them: what `torch.load(weights_only=True)` reads."""

StoredState = Mapping[str, Any]


def check_number(name: str, value: object, *, positive: bool = False, at_most: float = math.inf) -> float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a plain number such as 0.001, not a {type(value).__name__}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (positive and number == 0) or number > at_most:
        wanted = "positive" if positive else "non-negative"
        limit = f" of at most {at_most:g}" if at_most < math.inf else ""
        raise ValueError(f"{name} is {number}. Pass a finite, {wanted} number{limit}.")
    return number


def check_count(name: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}. Pass a whole number of at least {minimum}.")
    return int(value)


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Use one of {', '.join(map(repr, choices))}.")
    return value


def check_shape(shape: object) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(isinstance(n, Integral) and int(n) > 0 for n in shape):
        raise ValueError(
            f"input_shape is {shape!r}. Pass one example's shape without the batch axis, "
            "such as (64,) or (3, 32, 32)."
        )
    return tuple(int(n) for n in shape)


def check_module(owner: str, model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{owner} runs the model, so pass the nn.Module, not a {type(model).__name__}.")
    return model


def check_inputs(owner: str, inputs: object) -> None:
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.ndim > 1):
        raise ValueError(f"{owner} needs a batch of inputs as one float tensor, with the batch axis first.")


def check_state(owner: str, state: StoredState, newest: int, keys: Collection[str]) -> None:
    if state.get("format", newest) not in range(1, newest + 1):
        raise ValueError(
            f"This {owner} state has format {state['format']!r}, and this torchreg reads up to {newest}. "
            "Upgrade torchreg."
        )
    if missing := [key for key in ("format", *keys) if key not in state]:
        raise ValueError(f"This is not the state of a {owner}: it lacks {missing}. Pass its state_dict().")
