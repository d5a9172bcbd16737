"""Parameters that a model's authors have marked as exempt from weight decay."""

from fnmatch import fnmatchcase

from torch import nn

from .slots import Slot

_METHODS = ("no_weight_decay", "no_weight_decay_keywords")


def is_exempt(slot: Slot) -> bool:
    """By timm's methods on any module around it, or by the attributes that Mamba and S4 set."""
    for depth, owner in enumerate(slot.owners):
        # Not hasattr(owner), which a wrapper answers for the module inside it.
        is_listing = any(name in vars(owner) or hasattr(type(owner), name) for name in _METHODS)
        if is_listing and _lists(owner, slot.name.split(".", depth)[-1]):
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
