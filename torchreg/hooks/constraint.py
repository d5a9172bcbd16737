"""`constrain`: a projection after every optimizer step."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.checks import State, StoredState, check_choice, check_number
from .._core.handle import Handle
from .._core.hook import Hook
from .._core.model.sites import Site
from .._core.model.wrappers import Model
from .._core.optimizers.dispatch import Limits, Phases, Scaling
from .._core.tensors import gather, is_half, local, outside_autograd, upcast
from .._core.terms.balls import rescale
from .._core.terms.stacks import scopes
from .._core.terms.term import SCOPES, Term
from ..penalties.base import Penalty, Use, check_penalty
from .plan import Plan, refuse_computed
from .residuals import write_towards_zero


def constrain(
    penalty: Penalty,
    model: Model,
    optimizer: Optimizer,
    *,
    bound: float,
    per: str = "model",
    equal: bool = False,
) -> Handle:
    """Keeps `penalty(model) ≤ bound`, from now on and after every `optimizer.step()`.

    Args:
        penalty: What to keep under the bound.
        model: The module, or a tensor or an iterable of tensors.
        optimizer: Only the weights that it holds are constrained.
        bound: The most that the penalty may be, with its strength. It may be 0 for a penalty such as `Box`.
        per: What the bound applies to: the whole "model", each "layer", each "unit" (neuron or filter),
            or each "input" (feature or channel).
        equal: Also scales smaller weights up, so that the penalty equals the bound. For L1, L2,
            GroupLasso and SpectralNorm.

    Raises:
        ValueError: The penalty has no projection for this `per`, or a weight is pruned or parametrized.

    >>> import torch, torchreg
    >>> w = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> handle = constrain(torchreg.L2(), w, torch.optim.SGD([w]), bound=1.0)
    >>> w.data
    tensor([0.6000, 0.8000])
    """
    return Handle(Constraint(penalty, model, optimizer, bound, per, equal))


def check_options(penalty: Penalty, bound: float, per: str, equal: bool) -> None:
    check_penalty(penalty)
    term = penalty._term(Use([]))
    is_norm = term.norm is not None
    check_number("bound", bound, positive=is_norm)
    if equal and not is_norm:
        raise ValueError(
            f"equal=True needs a norm such as L2, and {type(penalty).__name__} is none. Leave it out."
        )
    check_choice("per", per, SCOPES)
    # A model of one weight is one layer, so that case waits for the model.
    if per not in term.projections and not (per == "model" and term.projections):
        raise _no_projection(penalty, per)


def _no_projection(penalty: Penalty, per: str) -> ValueError:
    others = "".join(f'per="{scope}", or ' for scope in penalty._term(Use([])).projections)
    return ValueError(
        f'{type(penalty).__name__} has no projection for per="{per}". Use {others}'
        "attach(..., schedule=torchreg.schedules.Budget(omega)), which finds the λ that meets a budget."
    )


class Constraint(Hook):
    def __init__(
        self, penalty: Penalty, model: Model, optimizer: Optimizer, bound: float, per: str, equal: bool
    ) -> None:
        check_options(penalty, bound, per, equal)
        super().__init__(model, optimizer)
        self.penalty, self._bound, self._per, self._equal = penalty, float(bound), per, equal
        self._adopt(Plan(penalty, self.model, self.optimizer))
        penalty._check(self.model)
        with outside_autograd():
            self._project(spares=True)
        self.listen(assumption="")

    @property
    def strength(self) -> float:
        return self.penalty.strength

    def describe(self) -> str:
        return f"{self.plan.kinds} (constraint)"

    def report(self) -> list[str]:
        return [*super().report(), f"{self.penalty} <= {self._bound:g} per {self._per}."]

    def metrics(self) -> dict[str, float]:
        self._refresh()
        return self.plan.metrics([self.penalty.strength])

    def state_dict(self) -> State:
        return super().state_dict() | {"estimates": self.plan.estimates_state()}

    def _load(self, state: StoredState) -> None:
        self.plan.load_estimates(state["estimates"])

    def limits(self) -> Limits:
        return Limits(projects=True, bounded=self.written)

    def _refresh(self) -> None:
        if self.plan.given_strengths() is None:
            self._adopt(self.plan.renewed())

    def _adopt(self, plan: Plan) -> None:
        refuse_computed(plan.parts, "constrain", "Use attach(..., schedule=torchreg.schedules.Budget(omega))")
        (part,) = plan.parts
        if self._per not in part.term.projections and len(part.slots) > 1:
            raise _no_projection(self.penalty, self._per)
        self.plan, self.written = plan, set(plan.weights())

    def begin_step(self, scaling: Scaling) -> Phases | None:
        if not self.is_acting:
            return None
        self._refresh()
        return Phases(project=lambda _: self._project(spares=False), end_step=self.count_step)

    def _project(self, spares: bool) -> None:
        """With `spares`, weights that were projected before, as on a resume, are not rounded once more."""
        (part,) = self.plan.parts
        sites = [slot.site() for slot in part.slots]
        if not (sites and self.penalty.strength):
            return
        per = self._per if self._per in part.term.projections else "layer"
        is_together = per == "model" or not part.term.is_by_site
        for together in [sites] if is_together else [[site] for site in sites]:
            before = [(site.tensor, site.tensor.clone()) for site in together if spares]
            self._bring_inside(part.term, together, per)
            if all(_is_close(new, old, part.term.precision) for new, old in before):
                for new, old in before:
                    new.copy_(old)

    def _bring_inside(self, term: Term, sites: list[Site], per: str) -> None:
        bound = self._bound / self.penalty.strength
        exact = [site.holding(upcast(site.tensor)) if term.is_by_site else site for site in sites]
        term.projections[per](exact, bound)
        if self._equal and term.norm is not None:
            for scope in scopes(exact, per):
                rescale(term.norm, term.value, per, scope, bound, fills=True)
        for site, projected in zip(sites, exact, strict=True):
            if projected is not site:
                write_towards_zero(local(site.tensor), local(projected.tensor))


def _is_close(new: Tensor, old: Tensor, precision: float) -> bool:
    rounding = (1 if is_half(old) else 16) * torch.finfo(old.dtype).eps
    new, old = gather(new), gather(old)
    return not old.numel() or bool((new - old).abs().max() <= max(precision, rounding) * old.abs().max())
