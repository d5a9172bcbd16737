"""The base classes. Every penalty is strength × Ω(W)."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._core.checks import check_number
from .._core.model.selection import Catalogue, Patterns, Selector, as_patterns
from .._core.model.sites import Site, Sites, Weight
from .._core.model.slots import Slot
from .._core.model.wrappers import Model, Resolved, as_model
from .._core.stored import Unpickled
from .._core.tensors import Scalar, add_up
from .._core.terms.compiled import CompiledFormula
from .._core.terms.formula import Formula
from .._core.terms.memory import Estimation, Memory
from .._core.terms.stacks import unstacking
from .._core.terms.term import Prox, Term
from .._core.terms.zeroed import found_groups


class Use(NamedTuple):
    """What a penalty is built into a term for. Without `estimation`, it is a call of the penalty itself."""

    model: Resolved
    estimation: "Callable[[Penalty], Estimation] | None" = None
    compile: bool = False


def rewrites(penalty: "Penalty", method: str, since: str) -> bool:
    """Whether a subclass has rewritten `method` below the class that defines `since`."""
    for cls in type(penalty).__mro__:
        if since in vars(cls) or method in vars(cls):
            return since not in vars(cls)
    raise AttributeError(method)


class Penalty(Unpickled, nn.Module):
    """strength × Ω(model). For an Ω of the whole network, subclass this and write `omega`.

    Args:
        strength: λ, finite and not negative.
        include: Globs on parameter names, or module types. By default, every trainable weight that
            the model's authors do not exempt from weight decay.
        exclude: The same, to leave out.
        biases: Whether to penalise biases.
        norms: Whether to penalise normalisation layers and other vectors, also those with added axes.

    Raises:
        TypeError: The strength is not a plain number, or a pattern is neither a glob nor a module type.
        ValueError: The strength is negative or not finite. When called: a pattern matches nothing.
    """

    _needs_model: ClassVar[bool] = False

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
        self._selector = Selector.of(include, exclude, biases, norms)
        self._memory = Memory()

    @property
    def strength(self) -> float:
        """λ. It can be set at any time, also while the penalty is attached."""
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_number("strength", value)

    def forward(self, model: Model) -> Tensor:
        """λ·Ω as a term of the loss. The model may also be a tensor or an iterable of tensors."""
        return self.strength * self.omega(model)

    def omega(self, model: Model) -> Tensor:
        """Ω, which does not depend on the strength."""
        raise NotImplementedError(f"{type(self).__name__} must define omega(model).")

    def select(self, model: Model) -> list[Weight]:
        """The chosen weights, each as (name, module, tensor)."""
        sites = [slot.site() for slot in self._selected(Catalogue(as_model(model))) if slot.trainable]
        return [Weight(site.name, site.layer, site.tensor) for site in sites]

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

    def _summands(self) -> list[tuple[float, "Penalty"]]:
        """The penalties inside, each with the factor that enclosing sums put on it."""
        return [(1.0, self)]

    def _check(self, model: Resolved) -> None:
        """Raises now what the first step would raise."""

    def _selected(self, catalogue: Catalogue) -> list[Slot]:
        return self._selector.slots(catalogue, exemptions=isinstance(self, WeightPenalty))

    def _slots(self, model: Resolved, catalogue: Catalogue) -> list[Slot]:
        if type(self).select is Penalty.select:
            return self._selected(catalogue)
        names = {weight.name for weight in self.select(model)}
        return [slot for slot in Selector(biases=True, norms=True).slots(catalogue) if slot.name in names]

    def _term(self, use: Use) -> Term:
        """The most general term: Ω reads the model as it likes, and autograd derives it."""

        def value(sites: Sites) -> Tensor:
            with ExitStack() as loans:
                for part in self.modules():
                    if use.estimation and isinstance(part, Penalty):
                        loans.enter_context(part._memory.lending(use.estimation(part)))
                return self(use.model) / self.strength if self.strength else self.omega(use.model)

        return Term(value)


class WeightPenalty(Penalty):
    """Ω is a sum over weight tensors. Subclass this and write `value`, and optionally `prox` and `project`.

    Attributes:
        smooth: Set it to True if Ω is differentiable. In a sum in proximal mode, the penalty then goes
            through the gradient although it has a `prox`, and so can share weights with L1.

    >>> import torch
    >>> class Quartic(WeightPenalty):
    ...     def value(self, weight):
    ...         return weight.pow(4).sum()
    >>> Quartic(0.5)(torch.tensor([1.0, 2.0]))
    tensor(8.5000)
    """

    smooth: ClassVar[bool] = False
    _elementwise: bool = False  # `value` can work on each shard alone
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
        return self._by_site(Use(model)).value(self._sites(model, Catalogue(model)))

    def _sites(self, model: Resolved, catalogue: Catalogue, strength: float = 1.0) -> list[Site]:
        if type(self).select is not Penalty.select:
            return [Site(*weight, strength) for weight in self.select(model)]
        return [slot.site(strength) for slot in self._slots(model, catalogue) if slot.trainable]

    def _term(self, use: Use) -> Term:
        is_plain_sum = type(self).omega is WeightPenalty.omega and type(self).forward is Penalty.forward
        return self._by_site(use) if is_plain_sum else super()._term(use)

    def _check(self, model: Resolved) -> None:
        if type(self)._as_argument is not WeightPenalty._as_argument:  # which takes any weight
            for site in self._sites(model, Catalogue(model)):
                self._as_argument(site, torch.empty(site.tensor.shape, device="meta"))

    def _stack(self, stacked: Patterns) -> None:
        if stacked is not None:
            self._selector = replace(self._selector, stacked=as_patterns("stacked", stacked))

    def _by_site(self, use: Use) -> Term:
        term = self._fastest_term(use)
        return unstacking(term) if self._selector.stacked else term

    def _fastest_term(self, use: Use) -> Term:
        """Tuned code serves only the methods that it was written for."""
        plain = self._plain_term(use)
        if rewrites(self, "value", since="_tuned_term"):
            return plain
        term = self._tuned_term(plain, use)
        if rewrites(self, "prox", since="_tuned_term"):
            term = term._replace(prox=plain.prox, key=None)
        if rewrites(self, "project", since="_tuned_term"):
            term = term._replace(projections=plain.projections, norm=None, key=None)
        return term

    def _plain_term(self, use: Use) -> Term:
        """What a parent class says about its own formula does not hold for a rewritten one."""
        elementwise = self._elementwise and not rewrites(self, "value", since="_elementwise")
        kind = partial(CompiledFormula, type(self).__name__) if use.compile else Formula
        formula = kind(self._value_at, self._prox_at, self.project, elementwise)
        has_prox = type(self).prox is not WeightPenalty.prox and not rewrites(self, "value", since="prox")
        projects = type(self).project is not WeightPenalty.project and not rewrites(self, "value", "project")
        groups = None if elementwise else partial(found_groups, formula.shrink, {})
        return Term(
            formula.value,
            formula.add_gradient,
            Prox(formula.shrink, self._makes_zeros, self._takes_tensor_steps, groups) if has_prox else None,
            projections={"layer": formula.project} if projects else {},
            compiles=True,
            smooth=self.smooth,
        )

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        return plain

    # A penalty that depends on the layer overrides the first two, or the last two.

    def _as_argument(self, site: Site, tensor: Tensor) -> Tensor:
        """Anything of the site's shape, as `value` and `prox` take it. Raises if they cannot."""
        return tensor

    def _as_weight(self, site: Site, argument: Tensor) -> Tensor:
        return argument

    def _value_at(self, site: Site, tensor: Tensor) -> Tensor:
        return self.value(self._as_argument(site, tensor))

    def _prox_at(self, site: Site, tensor: Tensor, step: Scalar) -> Tensor:
        step = self._as_argument(site, step) if isinstance(step, Tensor) and step.ndim else step
        return self._as_weight(site, self.prox(self._as_argument(site, tensor), step))


class Sum(Penalty):
    """The sum of several penalties, each with its own strength and selection. `p + q` builds one.

    Args:
        penalties: The terms. A subclass that writes its own `omega` is attached as one term.

    Raises:
        ValueError: The list is empty.
        TypeError: An item is not a Penalty.

    >>> import torch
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
        catalogue, values = Catalogue(model), []
        merged: dict[Hashable, tuple[Term, list[Site]]] = {}
        for factor, penalty in self._inner():
            term = penalty._term(Use(model))
            if not (term.is_by_site and isinstance(penalty, WeightPenalty)) or penalty._forward_hooks:
                values.append(factor * penalty(model))
                continue
            _, sites = merged.setdefault(term.key or id(penalty), (term, []))
            sites += penalty._sites(model, catalogue, factor * penalty.strength)
        return add_up([*values, *(term.value(sites) for term, sites in merged.values())])

    def select(self, model: Model) -> list[Weight]:
        model = as_model(model)
        by_name = {weight.name: weight for _, part in self._inner() for weight in part.select(model)}
        return list(by_name.values())

    def _inner(self) -> list[tuple[float, Penalty]]:
        parts = self._modules["penalties"]._modules.values()  # type: ignore[union-attr]
        return [summand for part in parts if isinstance(part, Penalty) for summand in part._summands()]

    def _summands(self) -> list[tuple[float, Penalty]]:
        if type(self).omega is not Sum.omega or type(self).forward is not Penalty.forward:
            return super()._summands()
        return [(self._strength * factor, part) for factor, part in self._inner()]

    def _check(self, model: Resolved) -> None:
        for _, part in self._inner():
            part._check(model)


def check_penalty(penalty: object) -> None:
    if not isinstance(penalty, Penalty):
        is_module = isinstance(penalty, nn.Module)
        hint = " A penalty that needs data can only be a term of the loss." if is_module else ""
        raise TypeError(
            "The first argument must be a Penalty such as torchreg.L2(1e-4), not a "
            f"{type(penalty).__name__}.{hint}"
        )
