"""What is known of optimizers from other libraries, and a warning where nothing is."""

import inspect
import re
import warnings

from torch.optim import LBFGS, Optimizer

from ..kernels.device import host_scalar
from ..libraries import package_of
from ..tensors import Scalar
from .rules import Group
from .schedule_free import is_schedule_free
from .step_sizes import rule_owner
from .wrappers import Stack, updater

_TRANSPARENT_PACKAGES = ("torch", "lightning", "lightning_fabric", "pytorch_lightning", "accelerate")
# These have many copies and no common type. A name only spares a warning.
_TRANSPARENT_NAMES = re.compile(r"Lookahead|ScheduleFreeWrapper|[A-Za-z]*SAM")


def _estimates_its_rate(optimizer: Optimizer) -> bool:
    """Prodigy and D-Adaptation keep lr at 1, and find the step themselves as `d`.

    Their copies share no type, and other optimizers have a `d` that is no step.
    """
    return any(re.fullmatch(r"Prodigy|DAdapt\w+", cls.__name__) for cls in type(optimizer).__mro__)


def decay_rate(optimizer: Optimizer, group: Group) -> Scalar:
    """What the optimizer multiplies its own decoupled weight decay by."""
    lr = host_scalar(group["lr"])
    if "scheduled_lr" in group and is_schedule_free(optimizer):
        return group["scheduled_lr"]
    if ("d" in group or "d0" in group) and _estimates_its_rate(optimizer):
        return lr * group.get("d", group.get("d0")) / (group.get("g0_norm") or 1)
    return lr


def takes_decoupled_decay(optimizer: Optimizer) -> bool:
    """Whether that mode is known to be right."""
    has_rates = all(group.get("lr") is not None for group in optimizer.param_groups)
    return has_rates and _is_known(updater(optimizer)) and not isinstance(updater(optimizer), LBFGS)


def warn_of_assumptions(stack: Stack, assumption: str | None) -> None:
    """`assumption` is what writing to the weights takes for granted, or None if the hook does not write."""
    for wrapper in stack.wrappers:
        kinds = [cls for cls in type(wrapper).__mro__ if cls not in (Optimizer, object)]
        if not any(
            package_of(cls) in _TRANSPARENT_PACKAGES or _TRANSPARENT_NAMES.fullmatch(cls.__name__)
            for cls in kinds
        ):
            name, core = type(wrapper).__name__, type(stack.core).__name__
            warnings.warn(
                f"torchreg does not know {name}, and acts in the step of the {core} inside it. It assumes "
                f"that {name} keeps the result of that step. If not, add the penalty to the loss.",
                stacklevel=5,
            )
            return
    optimizer = updater(stack.core)
    if assumption is not None and not _is_known(optimizer):
        warnings.warn(
            f"torchreg does not know the step of {type(optimizer).__name__}. It assumes that {assumption}the "
            'optimizer keeps no copy of the weights. If not, use mode="gradient". If so, '
            "torchreg.register_step_size ends this warning.",
            stacklevel=5,
        )


def _is_known(optimizer: Optimizer) -> bool:
    """A subclass with a `step` of its own may take any step."""
    lineage = type(optimizer).__mro__
    # PyTorch may give a class a hooked `step` around the one that it inherits.
    step = inspect.unwrap(type(optimizer).step)
    writer = [cls for cls in lineage if "step" in vars(cls) and inspect.unwrap(vars(cls)["step"]) is step][-1]
    owner = rule_owner(type(optimizer))
    if package_of(writer) == "torch" or (owner is not None and issubclass(owner, writer)):
        return True
    is_original = package_of(writer) in ("schedulefree", "prodigyopt", "dadaptation", "pytorch_optimizer")
    is_dual_averaging = writer.__name__.lower() == "dadaptadagrad"  # it rebuilds each weight from its start
    hides_its_rate = writer.__name__ == "ScheduleFreeRAdam"  # at first, its lr is far above its step
    has_known_rate = is_schedule_free(optimizer) or _estimates_its_rate(optimizer)
    return is_original and has_known_rate and not (is_dual_averaging or hides_its_rate)
