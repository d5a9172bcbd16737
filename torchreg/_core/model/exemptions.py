"""Parameters that a model's authors have marked as exempt from weight decay."""

from fnmatch import fnmatchcase

from torch import nn

from .slots import Slot


def is_exempt(slot: Slot) -> bool:
    """By timm's methods on any module around it, or by the attributes that Mamba and S4 set."""
    for depth, owner in enumerate(slot.owners):
        if _lists(owner, slot.name.split(".", depth)[-1]):
            return True
    return any(
        getattr(p, "_no_weight_decay", False) or getattr(p, "_optim", {}).get("weight_decay") == 0
        for p in slot.parameters.values()
    )


def _lists(owner: nn.Module, name: str) -> bool:
    def listed(method: str) -> list[str]:
        # Not getattr(owner), which a wrapper answers for the module inside it.
        is_own = callable(vars(owner).get(method, getattr(type(owner), method, None)))
        return list(getattr(owner, method)() or ()) if is_own else []

    patterns, keywords = listed("no_weight_decay"), listed("no_weight_decay_keywords")
    return any(fnmatchcase(name, each) for each in patterns) or any(each in name for each in keywords)
