"""The base classes. Every penalty is strength × Ω(W)."""

import copy
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from ._checks import check_number
from ._memory import Memory
from ._models import Model, as_model
from ._selection import Patterns, Selector, Weight, as_patterns
from ._step_size import StepSize
from ._tensors import (
    Scalar,
    add_scaled_,
    add_up,
    full_precision,
    local,
    shard_like,
    sum_shards,
    whole,
    widen,
)

Resolved = nn.Module | list[Tensor]


class Penalty(nn.Module):
    """strength × Ω(model). For an Ω of the whole network, subclass this and write `omega`.

    Args:
        strength: λ, finite and not negative.
        include: Globs on parameter names, or module types. By default, every trainable weight.
        exclude: The same, to leave out.
        biases: Whether to penalise biases.
        norms: Whether to penalise normalisation layers and other parameters of under two dimensions.
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__()
        self.strength = strength
        self._selector = Selector(
            None if include is None else as_patterns("include", include),
            () if exclude is None else as_patterns("exclude", exclude),
            biases,
            norms,
        )
        self._memory = Memory()

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_number("strength", value)

    def forward(self, model: Model) -> Tensor:
        return self.strength * self.omega(model)

    def omega(self, model: Model) -> Tensor:
        """Ω, which does not depend on the strength."""
        raise NotImplementedError(f"{type(self).__name__} must define omega(model).")

    def select(self, model: Model) -> list[Weight]:
        """The chosen weights, each as (name, module, tensor)."""
        return [slot.weight() for slot in self._selector.slots(as_model(model)) if slot.trainable]

    def __add__(self, other: "Penalty") -> "Sum":
        if not isinstance(other, Penalty):
            return NotImplemented
        parts = [p.penalties if type(p) is Sum and p.strength == 1 else [p] for p in (self, other)]
        return Sum([*parts[0], *parts[1]])  # type: ignore[list-item]

    def __rmul__(self, factor: float) -> Self:
        if not isinstance(factor, Real):
            return NotImplemented
        scaled = copy.copy(self)
        scaled.strength = check_number("The factor of a penalty's strength", factor) * self.strength
        scaled._memory = Memory()
        return scaled

    __mul__ = __rmul__

    def extra_repr(self) -> str:
        default = vars(Selector())
        options = {k: v for k, v in vars(self._selector).items() if v != default[k]} | self._options()
        return ", ".join([f"{self.strength:g}", *(f"{k}={v!r}" for k, v in options.items())])

    def _options(self) -> dict[str, object]:
        return {}

    def _terms(self) -> list[tuple[float, "Penalty"]]:
        """The penalties inside, each with the factor that enclosing sums put on it."""
        return [(1.0, self)]

    def _check(self, model: Resolved) -> None:
        """Raises now what the first step would raise."""

    def _keeps(self, cls: type, *methods: str) -> bool:
        """Whether these methods are still `cls`'s own, so that code tuned for its formula applies."""
        return all(getattr(type(self), name) is getattr(cls, name) for name in methods)


class WeightPenalty(Penalty):
    """Ω is a sum over weight tensors. Subclass this and write `value`, and optionally `prox` and `project`.

    >>> class Quartic(WeightPenalty):
    ...     def value(self, weight):
    ...         return weight.pow(4).sum()
    >>> Quartic(0.5)(torch.tensor([1.0, 2.0]))
    tensor(8.5000)
    """

    _elementwise: ClassVar[bool] = False  # it can work on each shard alone
    _smooth: ClassVar[bool] = False  # in a sum, it goes through the gradient although it has a prox
    _makes_zeros: ClassVar[bool] = True
    _takes_tensor_steps: ClassVar[bool] = True

    def value(self, weight: Tensor) -> Tensor:
        """Ω of one tensor."""
        raise NotImplementedError(f"{type(self).__name__} must define value(weight).")

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        """The x that minimises Ω(x) + Σ (x − weight)² / (2·step). `step` includes λ and may be a tensor."""
        raise NotImplementedError(f"{type(self).__name__} has no proximal rule.")

    def project(self, weight: Tensor, bound: float) -> Tensor:
        """The x nearest to `weight` with Ω(x) ≤ bound."""
        raise NotImplementedError(f"{type(self).__name__} has no projection.")

    def omega(self, model: Model) -> Tensor:
        model = as_model(model)
        return self._total(model, self.select(model))

    def _has(self, rule: str) -> bool:
        """Whether `prox` or `project` is defined, and not left over from a parent with another formula."""
        for cls in type(self).mro():
            if rule in vars(cls):
                return cls is not WeightPenalty
            if "value" in vars(cls):
                break
        return False

    @property
    def _by_shard(self) -> bool:
        writer = next(cls for cls in type(self).__mro__ if "value" in vars(cls))
        return vars(writer).get("_elementwise", False)

    def _part(self, tensor: Tensor) -> Tensor:
        return widen(local(tensor) if self._by_shard else whole(tensor))

    # A penalty that depends on the layer overrides these two; `tensor` is `_part` of the weight.

    def _value_in(self, weight: Weight, tensor: Tensor) -> Tensor:
        return self.value(tensor)

    def _prox_in(self, weight: Weight, tensor: Tensor, step: Scalar) -> Tensor:
        return self.prox(tensor, step)

    # The hooks call the rest, with weights of one device and dtype. Tuned penalties override them.

    def _total(self, model: Resolved, weights: Sequence[Weight]) -> Tensor:
        values = []
        for weight in weights:
            with full_precision(weight.tensor.device):
                value = self._value_in(weight, self._part(weight.tensor))
            values.append(sum_shards(value, weight.tensor) if self._by_shard else value)
        return add_up(values)

    def _add_gradient(
        self, model: Resolved, weights: Sequence[Weight], targets: Sequence[Tensor], scale: Scalar
    ) -> None:
        """target += scale · ∇Ω. A target may be its weight."""
        for weight, target in zip(weights, targets, strict=True):
            leaf = self._part(weight.tensor).detach().requires_grad_()
            with torch.enable_grad(), full_precision(leaf.device):
                if self._by_shard:
                    value = self._value_in(weight, leaf)
                else:
                    value = self._total(model, [weight._replace(tensor=leaf)])
            (gradient,) = torch.autograd.grad(value, leaf)
            add_scaled_(target, gradient if self._by_shard else shard_like(gradient, target), scale)

    def _shrink(self, weights: Sequence[Weight], size: StepSize) -> None:
        """Applies the prox in place."""
        for index, weight in enumerate(weights):
            old = self._part(weight.tensor)
            step = size.given(self._part(size.accumulators[index])) if size.accumulators else size.rate
            with full_precision(old.device):
                new = self._prox_in(weight, old.clone(), step)
            if size.limit is not None:
                new = new.clamp(old - size.limit, old + size.limit)
            local(weight.tensor).copy_(new if self._by_shard else shard_like(new, weight.tensor))

    def _split(self) -> "tuple[WeightPenalty, WeightPenalty] | None":
        """Ω as one part for the prox and one for the gradient, if its own prox is unstable under momentum."""
        return None

    def _scopes(self) -> tuple[str, ...]:
        """The values of `per` for which `_project` is exact."""
        return ("layer",) if self._has("project") else ()

    def _project(self, model: Resolved, weights: Sequence[Weight], bound: float, per: str) -> None:
        """Brings Ω under `bound` in place."""
        for weight in weights:
            local(weight.tensor).copy_(shard_like(self.project(whole(weight.tensor), bound), weight.tensor))


class Sum(Penalty):
    """The sum of several penalties, each with its own strength and selection. `p + q` builds one.

    >>> from torchreg import L1, L2
    >>> (L1(1.0) + 2 * L2(0.5))(torch.tensor([3.0, -4.0]))
    tensor(32.)
    """

    def __init__(self, penalties: Sequence[Penalty]) -> None:
        super().__init__()
        terms = list(penalties) if isinstance(penalties, Iterable) else []
        if not terms:
            raise ValueError("Sum needs a list of at least one penalty, as in Sum([L1(1e-4), L2(1e-4)]).")
        for term in terms:
            if not isinstance(term, Penalty):
                raise TypeError(f"Sum takes instances of Penalty, and {term!r} is not one.")
        self.penalties = nn.ModuleList(terms)

    def omega(self, model: Model) -> Tensor:
        model = as_model(model)
        return add_up([penalty(model) for penalty in self.penalties])

    def select(self, model: Model) -> list[Weight]:
        model = as_model(model)
        return list(
            {weight.name: weight for _, term in self._terms() for weight in term.select(model)}.values()
        )

    def _terms(self) -> list[tuple[float, Penalty]]:
        parts: list[Penalty] = list(self.penalties)  # type: ignore[arg-type]
        return [(self.strength * factor, term) for part in parts for factor, term in part._terms()]
