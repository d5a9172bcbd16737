"""Parameters that a model's authors have marked as exempt from weight decay."""

import warnings
from fnmatch import fnmatchcase
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from .slots import Slot
from .wrappers import Resolved

_checked: WeakKeyDictionary[nn.Module, WeakSet[nn.Module]] = WeakKeyDictionary()


def warn_of_exemptions(penalty: nn.Module, model: Resolved, slots: list[Slot]) -> None:
    """Once for each penalty and model."""
    if not isinstance(model, nn.Module) or penalty in _checked.setdefault(model, WeakSet()):
        return
    _checked[model].add(penalty)
    if names := [slot.name for slot in slots if slot.trainable and is_exempt(slot)]:
        warnings.warn(
            f"{type(penalty).__name__} selects parameters that the model's authors exempt from weight decay. "
            f"Pass exclude={names!r}, or choose the weights with include.",
            stacklevel=2,
        )


def is_exempt(slot: Slot) -> bool:
    """By timm's methods on any module around it, or by the attributes that Mamba and S4 set."""
    path = slot.name.split(".")
    if any(_lists(owner, ".".join(path[depth:])) for depth, owner in enumerate(slot.owners)):
        return True
    return any(
        getattr(p, "_no_weight_decay", False) or getattr(p, "_optim", {}).get("weight_decay") == 0
        for p in slot.parameters.values()
    )


def _lists(owner: nn.Module, name: str) -> bool:
    def listed(method: str) -> list[str]:
        return list(getattr(owner, method)() or ()) if callable(getattr(type(owner), method, None)) else []

    return any(fnmatchcase(name, pattern) for pattern in listed("no_weight_decay")) or any(
        keyword in name for keyword in listed("no_weight_decay_keywords")
    )
