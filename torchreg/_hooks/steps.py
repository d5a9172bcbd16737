"""The step size η that each optimizer really takes. A new optimizer is one rule here.

At the optimum the optimizer moves a weight by −η·g, and the prox must undo exactly that. With η = lr,
the lasso ½(w − 2)² + |w| ends at 1.9 under momentum and at 0 under Adam; its answer is 1.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from .._selection import Weight
from .._step_size import StepSize
from .._tensors import Scalar, host_scalar

Group = Mapping[str, Any]

# A weight with no gradient yet has η = lr/eps, and would be wiped in one step. At the optimum the prox
# moves it by about lr, so this limit leaves the answer as it is.
_MOST_STEPS = 10


class Step(NamedTuple):
    """η = rate / (√state[accumulator] + eps), or just `rate`."""

    rate: Scalar
    accumulator: str | None = None
    eps: Scalar = 0.0
    root: bool = True
    momentum: float = 0.0


class NoRule(Exception):
    """Raised by a rule, with the option that it cannot handle."""


Rule = Callable[[Group, Scalar, Scalar], Step]  # (parameter group, lr, steps made)


def learning_rate(group: Group, lr: Scalar, count: Scalar) -> Step:
    return Step(lr)


def _sgd(group: Group, lr: Scalar, count: Scalar) -> Step:
    if group["momentum"] >= 1:
        raise NoRule("momentum ≥ 1")
    return Step(lr * (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] else lr)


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


RULES: dict[type, Rule] = {
    optim.SGD: _sgd,
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.NAdam: _nadam,
    optim.RAdam: _radam,
    optim.Adamax: _adamax,
    optim.RMSprop: _rmsprop,
    optim.Adagrad: _adagrad,
}


class StepSizes:
    """Reads an optimizer's groups and state afresh in every step."""

    def __init__(self, optimizer: optim.Optimizer, precondition: bool) -> None:
        self._optimizer = optimizer
        inherited = (RULES[cls] for cls in type(optimizer).__mro__ if cls in RULES)
        self._rule = next(inherited, None) if precondition else learning_rate
        self._first_counts: dict[Tensor, float] = {}

    def is_per_weight(self, group: Group) -> bool:
        """Whether η is a tensor in the long run. Raises if there is no rule."""
        return self._step(group, 1e9).accumulator is not None

    def has_memory(self, group: Group) -> bool:
        """Whether a step depends on earlier gradients."""
        return self.is_per_weight(group) or (self._rule is _sgd and group["momentum"] > 0)

    def _step(self, group: Group, count: Scalar) -> Step:
        try:
            if self._rule is None:
                raise NoRule
            return self._rule(group, host_scalar(group["lr"]), count)
        except NoRule as option:
            name = " with ".join([type(self._optimizer).__name__, *option.args])
            raise ValueError(
                f'mode="proximal" needs the optimizer\'s step size, and no exact rule is known for {name}. '
                'Use mode="gradient", or pass precondition=False to shrink by the learning rate.'
            ) from None

    def of(
        self, group: Group, weights: Sequence[Weight], strength: Scalar
    ) -> Iterator[tuple[list[Weight], StepSize]]:
        """λ·η, for each set of weights that have made equally many steps."""
        state = self._optimizer.state
        counts = [state[w.tensor].get("step", 1) if w.tensor in state else 1 for w in weights]
        cohorts = defaultdict(list)
        for index, label in enumerate(self._labels(counts)):
            cohorts[label].append(index)
        for indices in cohorts.values():
            count = host_scalar(counts[indices[0]])
            members = [weights[index] for index in indices]
            if isinstance(count, Tensor) and members[0].tensor.dtype == torch.float64:
                count = count.double()  # or the bias correction would be rounded to float32
            step = self._step(group, count.clamp_min(1) if isinstance(count, Tensor) else max(count, 1))
            if step.accumulator is None:
                yield members, StepSize(strength * step.rate)
            else:
                accumulators = [state[weight.tensor][step.accumulator] for weight in members]
                limit = host_scalar(group["lr"]) * (_MOST_STEPS / (1 - step.momentum))
                yield members, StepSize(strength * step.rate, accumulators, step.eps, step.root, limit)

    def _labels(self, counts: list[Any]) -> list[float]:
        if not isinstance(counts[0], Tensor) or counts[0].is_cpu:
            return list(map(float, counts))
        # Fused optimizers count on the device. These weights step together, so one reading is enough.
        if any(count not in self._first_counts for count in counts):
            self._first_counts.update(zip(counts, torch.stack(counts).tolist(), strict=True))
        return [self._first_counts[count] for count in counts]
