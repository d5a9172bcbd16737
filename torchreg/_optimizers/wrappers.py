"""Finding the optimizer that does the work."""

from torch.optim import Optimizer

from .._model.wrappers import refuse_deepspeed


def unwrap_optimizer(optimizer: object) -> Optimizer:
    """Lightning, Fabric and Accelerate hand out wrappers whose hooks never fire."""
    refuse_deepspeed(optimizer)
    if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        return unwrap_optimizer(inner)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Expected a torch.optim.Optimizer as the third argument, not a {type(optimizer).__name__}."
        )
    if getattr(optimizer, "_overlap_with_ddp", False):
        raise ValueError(
            "With overlap_with_ddp=True the update runs outside step(), where no hook sees it. Turn it off."
        )
    return optimizer


def updater(optimizer: Optimizer) -> Optimizer:
    """The optimizer that has the state. ZeroRedundancyOptimizer leaves each rank's share to an inner one."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer
