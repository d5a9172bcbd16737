"""Finding the optimizer that does the work."""

from collections.abc import Collection
from typing import NamedTuple

from torch.optim import Optimizer

from ..libraries import is_instance
from ..model.wrappers import refuse_deepspeed
from ..tensors import parameters_of


class Stack(NamedTuple):
    """An optimizer, and what wraps it from the outside in."""

    core: Optimizer
    wrappers: list[object]


def unwrap_optimizer(optimizer: object) -> Stack:
    """A wrapper may step in halves or without hooks, but it ends in the `step` of the optimizer inside."""
    wrappers: list[object] = []
    refuse_deepspeed(optimizer)
    while not _is_zero(optimizer) and (inner := _inside(optimizer)) is not None and inner not in wrappers:
        wrappers.append(optimizer)
        refuse_deepspeed(optimizer := inner)
    if not isinstance(optimizer, Optimizer):
        several = " Attach to each optimizer in it." if isinstance(optimizer, Collection) else ""
        raise TypeError(f"Expected a torch.optim.Optimizer, not a {type(optimizer).__name__}.{several}")
    _refuse_stand_ins(optimizer)
    if getattr(optimizer, "_overlap_with_ddp", False):
        raise ValueError(
            "With overlap_with_ddp=True the update runs outside step(), where no hook sees it. Turn it off."
        )
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        raise ValueError(
            f"{type(optimizer).__name__} never ran Optimizer.__init__, so it takes no hooks. Attach to each "
            "optimizer inside it, or add the penalty to the loss."
        )
    return Stack(optimizer, wrappers)


def _refuse_stand_ins(optimizer: Optimizer) -> None:
    """Some set-ups update each weight inside backward, and keep an optimizer whose `step` does nothing."""
    weights = parameters_of(optimizer)
    is_bypassed = any(optimizer not in getattr(p, "_in_backward_optimizers", [optimizer]) for p in weights)
    if is_bypassed or hasattr(optimizer, "optimizer_dict") or hasattr(optimizer, "fused_backward"):
        raise ValueError(
            f"{type(optimizer).__name__}.step does not update the weights: that happens layer by layer "
            "inside backward. Attach to each parameter's own optimizer, or add the penalty to the loss."
        )


def _inside(wrapper: object) -> object | None:
    """The one optimizer that a wrapper holds over the same weights."""
    named = getattr(wrapper, "optimizer", None)
    if isinstance(named, Optimizer) or hasattr(named, "param_groups"):
        return named
    if not hasattr(wrapper, "param_groups"):
        return None
    inside = {id(v): v for v in getattr(wrapper, "__dict__", {}).values() if isinstance(v, Optimizer)}
    covering = [inner for inner in inside.values() if _weights(wrapper) <= _weights(inner)]
    return covering[0] if len(covering) == 1 else None


def _weights(optimizer: object) -> set[int]:
    return {id(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}


def _is_zero(optimizer: object) -> bool:
    return is_instance(optimizer, "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer")


def updater(optimizer: Optimizer) -> Optimizer:
    """The optimizer that has the state. ZeroRedundancyOptimizer leaves each rank's share to an inner one."""
    return vars(optimizer).get("optim", optimizer) if _is_zero(optimizer) else optimizer
