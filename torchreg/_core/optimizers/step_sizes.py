"""The step size that an optimizer really takes, which proximal mode needs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..checks import check_number
from ..kernels.device import host_scalar, on_host
from ..libraries import package_of
from ..step_size import StepSize
from ..tensors import Scalar, upcast
from .rules import BUILT_IN, FOREIGN, Group, InParts, NoRule, Step, learning_rate

Rule = Callable[[Group, Mapping[str, Any]], Scalar]

# A weight with no gradient yet has η = lr/eps, and would be wiped in one step. At the optimum the prox
# moves it by about lr, so this limit leaves the answer as it is.
_MOST_STEPS = 10

_REGISTERED: dict[type | None, Rule] = {}


def register_step_size(optimizer_type: type[Optimizer], rule: Rule) -> None:
    """Tells proximal mode the step size η of an optimizer and its subclasses.

    Near the optimum, where the gradient g stays the same, the optimizer must move a weight by −η·g per step.
    That is lr for plain SGD, and lr/(1 − momentum) with momentum.

    Args:
        optimizer_type: The class.
        rule: `rule(group, state)` returns η after an update, as a number or as a tensor that broadcasts to
            the weight. `group` is the weight's parameter group and `state` is `optimizer.state[weight]`.

    Raises:
        TypeError: `optimizer_type` is no subclass of Optimizer, or `rule` cannot be called.

    >>> class Bold(torch.optim.Optimizer):
    ...     "Moves each weight by −10·lr·gradient."
    >>> register_step_size(Bold, lambda group, state: 10 * group["lr"])
    """
    if not (isinstance(optimizer_type, type) and issubclass(optimizer_type, Optimizer) and callable(rule)):
        raise TypeError("Pass a subclass of torch.optim.Optimizer and a function of (group, state).")
    _REGISTERED[optimizer_type] = rule


def _known_rule(cls: type) -> InParts | None:
    return BUILT_IN.get(cls) or FOREIGN.get(f"{package_of(cls)}.{cls.__name__}")


def rule_owner(kind: type) -> type | None:
    """The nearest class that has a rule."""
    return next((cls for cls in kind.__mro__ if cls in _REGISTERED or _known_rule(cls)), None)


class StepSizes:
    """Reads an optimizer's groups and state afresh in every step."""

    def __init__(self, optimizer: Optimizer, precondition: bool) -> None:
        self._optimizer = optimizer
        owner = rule_owner(type(optimizer))
        self._users_rule = _REGISTERED.get(owner) if precondition else None
        self._rule = _known_rule(owner or object) if precondition else learning_rate
        self._first_counts: dict[Tensor, float] = {}

    def is_per_weight(self, group: Group) -> bool:
        """Whether η is known to be a tensor in the long run. Raises if there is no rule."""
        return not self._users_rule and self._step(group, 1e9).accumulator is not None

    def has_memory(self, group: Group) -> bool:
        """Whether a step may depend on earlier gradients."""
        return bool(self._users_rule or self.is_per_weight(group) or self._step(group, 1e9).momentum)

    def _step(self, group: Group, count: Scalar) -> Step:
        try:
            if self._rule is None:
                raise NoRule
            return self._rule(group, host_scalar(group["lr"]), count)
        except NoRule as option:
            name = " with ".join([type(self._optimizer).__name__, *option.args])
            raise ValueError(
                f'mode="proximal" needs the optimizer\'s step size, and no exact rule is known for {name}. '
                'Use mode="gradient", or pass precondition=False to shrink by the learning rate, or give '
                "a rule to torchreg.register_step_size."
            ) from None

    def of(self, group: Group, weights: Sequence[Tensor]) -> Iterator[tuple[list[int], StepSize]]:
        """η for each set of the weights, by their indices, that shares its scalar parts."""
        if self._users_rule:
            for index, weight in enumerate(weights):
                yield [index], self._registered(self._users_rule, group, weight)
            return
        state = self._optimizer.state
        counts = [state[weight].get("step", 1) if weight in state else 1 for weight in weights]
        cohorts = defaultdict(list)
        for index, label in enumerate(self._labels(counts)):
            cohorts[label].append(index)
        for indices in cohorts.values():
            yield indices, self._in_parts(group, [weights[index] for index in indices], counts[indices[0]])

    def _in_parts(self, group: Group, weights: list[Tensor], count: Scalar) -> StepSize:
        count = host_scalar(count)
        if isinstance(count, Tensor) and weights[0].dtype == torch.float64:
            count = count.double()  # or the bias correction would be rounded to float32
        step = self._step(group, count.clamp_min(1) if isinstance(count, Tensor) else max(count, 1))
        if step.accumulator is None:
            return StepSize(step.rate)
        accumulators = [self._optimizer.state[weight][step.accumulator] for weight in weights]
        limit = host_scalar(group["lr"]) * (_MOST_STEPS * step.reach / (1 - step.momentum))
        return StepSize(step.rate, accumulators, step.eps, step.root, limit)

    def _registered(self, rule: Rule, group: Group, weight: Tensor) -> StepSize:
        size = rule(group, self._optimizer.state.get(weight, {}))
        name = f"The registered step size of {type(self._optimizer).__name__}"
        if not isinstance(size, Tensor) or (on_host(size) and size.ndim == 0):
            return StepSize(check_number(name, size))
        if size.ndim == 0:
            return StepSize(size)
        try:
            size = size.expand_as(weight)
        except RuntimeError:
            raise ValueError(
                f"{name} has the shape {tuple(size.shape)} for a weight of shape {tuple(weight.shape)}. "
                "Return a number, or a tensor that broadcasts to the weight."
            ) from None
        return StepSize(1.0, [upcast(size).reciprocal()], root=False)

    def _labels(self, counts: list[Scalar]) -> list[float]:
        on_device = [count for count in counts if isinstance(count, Tensor) and not on_host(count)]
        if len(on_device) < len(counts):
            return list(map(float, counts))
        # Fused optimizers count on the device. These weights step together, so one reading is enough.
        if any(count not in self._first_counts for count in on_device):
            self._first_counts.update(zip(on_device, torch.stack(on_device).tolist(), strict=True))
        return [self._first_counts[count] for count in on_device]
