"""The step size η of each optimizer that we know. A new optimizer is one rule here.

At the optimum the optimizer moves a weight by −η·g, and the prox must undo exactly that. With η = lr,
the lasso ½(w − 2)² + |w| ends at 1.9 under momentum and at 0 under Adam; its answer is 1.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import optim

from ..kernels.device import host_scalar
from ..tensors import Scalar

Group = Mapping[str, Any]


class Step(NamedTuple):
    """η = rate / (√state[accumulator] + eps), or just `rate`."""

    rate: Scalar
    accumulator: str | None = None
    eps: Scalar = 0.0
    root: bool = True
    momentum: float = 0.0
    reach: float = 1.0  # how far a typical update moves a weight, over lr


class NoRule(Exception):
    """Raised by a rule, with the option that it cannot handle."""


# (parameter group, lr, steps made). It names its accumulator, so no code has to write out a model-sized η.
InParts = Callable[[Group, Scalar, Scalar], Step]


def learning_rate(group: Group, lr: Scalar, count: Scalar) -> Step:
    return Step(lr)


def _sgd(group: Group, lr: Scalar, count: Scalar) -> Step:
    if group["momentum"] >= 1:
        raise NoRule("momentum ≥ 1")
    momentum = group["momentum"]
    return Step(lr * (1 - group["dampening"]) / (1 - momentum) if momentum else lr, momentum=momentum)


def _adam(group: Group, lr: Scalar, count: Scalar) -> Step:
    correction = (1 - host_scalar(group["betas"][1]) ** count) ** 0.5
    accumulator = "max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq"
    return Step(lr * correction, accumulator, group["eps"] * correction)


def _nadam(group: Group, lr: Scalar, count: Scalar) -> Step:
    # It mixes the gradient and its average by 1 − μ now and μ next, whose sum exceeds 1 while μ rises.
    now, following = (0.96 ** (t * group["momentum_decay"]) for t in (count, count + 1))
    return _adam(group, lr * (1 + group["betas"][0] * (now - following) / 2), count)


def _radam(group: Group, lr: Scalar, count: Scalar) -> Step:
    beta, count = group["betas"][1], float(count)
    correction = 1 - beta**count
    longest = 2 / (1 - beta) - 1
    length = longest - 2 * count * beta**count / correction
    if length <= 5:
        return Step(lr)
    rectification = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
    return Step(lr * (rectification * correction) ** 0.5, "exp_avg_sq", group["eps"])


def _adamax(group: Group, lr: Scalar, count: Scalar) -> Step:
    return Step(lr, "exp_inf", root=False)


def _rmsprop(group: Group, lr: Scalar, count: Scalar) -> Step:
    if group["centered"] or group["momentum"] >= 1:
        raise NoRule("centered=True" if group["centered"] else "momentum ≥ 1")
    return Step(lr / (1 - group["momentum"]), "square_avg", group["eps"], momentum=group["momentum"])


def _adagrad(group: Group, lr: Scalar, count: Scalar) -> Step:
    return Step(lr / (1 + (count - 1) * group["lr_decay"]), "sum", group["eps"])


def _schedule_free_sgd(group: Group, lr: Scalar, count: Scalar) -> Step:
    return Step(group.get("scheduled_lr", lr))


def _schedule_free_adam(group: Group, lr: Scalar, count: Scalar) -> Step:
    return _adam(group, group.get("scheduled_lr", lr), max(group["k"], 1))


def _prodigy(group: Group, lr: Scalar, count: Scalar) -> Step:
    if group["use_bias_correction"]:
        raise NoRule("use_bias_correction=True")
    return Step(lr * group["d"] ** 2, "exp_avg_sq", group["d"] * group["eps"], reach=group["d"])


# By name, since these packages need not be installed.
FOREIGN: dict[str, InParts] = {
    "schedulefree.SGDScheduleFree": _schedule_free_sgd,
    "schedulefree.AdamWScheduleFree": _schedule_free_adam,
    "prodigyopt.Prodigy": _prodigy,
}
BUILT_IN: dict[type[optim.Optimizer], InParts] = {
    optim.SGD: _sgd,
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.NAdam: _nadam,
    optim.RAdam: _radam,
    optim.Adamax: _adamax,
    optim.RMSprop: _rmsprop,
    optim.Adagrad: _adagrad,
}
