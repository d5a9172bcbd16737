"""Applying λ∇Ω in an optimizer step: through the gradient, or straight to the weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import torch
from torch import Tensor, optim

from .._core.optimizers.dispatch import Phases, Scaling
from .._core.optimizers.wrappers import updater
from .._core.replicas import Replicas
from .._core.tensors import Scalar, add_all_scaled_, is_sharded, placed_like
from .._core.terms.term import Groups, Term
from .gradient_cache import GradientCache
from .plan import Plan, TermSites, gradients_of, indirect_omega, is_indirect, omega
from .residuals import Residuals


class Mode:
    """This is gradient mode, which the others build on."""

    name: ClassVar[str] = "gradient"
    assumption: ClassVar[str | None] = None  # about an unknown optimizer

    def __init__(self, optimizer: optim.Optimizer, precondition: bool, replicas: Replicas) -> None:
        self.optimizer, self.precondition, self.replicas = optimizer, precondition, replicas
        self.residuals = Residuals()
        self.shrunk: set[int] = set()  # the ids of the parameters that get a prox
        self.keeps_scale = False  # whether a prox over channels may only shrink them against each other
        self.around_prox: Callable[[], AbstractContextManager[None]] = nullcontext
        self.spares_untrained = False  # leaves alone each entry that the data gives no gradient
        self.period = 1  # it acts in every so many steps, by as much as all of them would
        self.step = 0
        self.given: list[float] = []  # each term's λ before any schedule

    def adopt(self, plan: Plan) -> None:
        """Raises if the plan cannot work."""
        self.plan, self.cache = plan, GradientCache(plan)
        self.makes_zeros = [False] * len(plan.parts)
        self._indirect = [
            index
            for index, part in enumerate(plan.parts)
            if is_indirect(part) and part.term.every == 1 and not self._is_joint(part.term)
        ]
        self._reusing = [index for index, part in enumerate(plan.parts) if part.term.every > 1]
        self.is_caching = bool(self._reusing)
        self._needs_sparse = isinstance(updater(self.optimizer), optim.SparseAdam)

    def phases(self) -> Phases:
        return Phases(self.add_value, self.add_gradient)

    def groups(self) -> list[Groups]:
        """All that this mode's steps can set to zero."""
        return []

    def through_gradient(self, term: Term) -> bool:
        return True

    def _is_joint(self, term: Term) -> bool:
        """Whether a prox over several tensors stands in for its gradient."""
        return False

    def add_value(self, loss: Scalar) -> Scalar:
        sign = -1 if self.optimizer.param_groups[0].get("maximize") else 1
        for part, strength in zip(self.plan.parts, self.plan.strengths, strict=True):
            if self.through_gradient(part.term):
                loss = loss + sign * strength * omega(part)
        return loss

    def add_gradient(self, scaling: Scaling) -> None:
        if not self.spares_untrained:
            return self._add_gradient(scaling)
        # 1 where the data moves an entry. On a CPU this is three times as fast as a mask of booleans.
        trained = {p: p.grad.to_dense().sgn().abs() for p in self.plan.penalised if p.grad is not None}
        self._add_gradient(scaling)
        for parameter in self.plan.penalised:
            if parameter not in trained:
                parameter.grad = None
            elif parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.mul_(trained[parameter])
        return None

    def _add_gradient(self, scaling: Scaling) -> None:
        signs = self.gradient_scales(scaling)
        for batch in self.plan.batches:
            targets: list[Tensor] = []
            for run in batch.runs:
                if self.through_gradient(run.term):
                    targets = targets or list(map(dense_gradient, batch.tensors))
                    add_gradient(run, targets, signs[batch.group])
        for strength, group, parameters, gradients in self.whole_gradients():
            add_all_scaled_(list(map(dense_gradient, parameters)), gradients, strength * signs[group])
        if self._needs_sparse and any(self.through_gradient(part.term) for part in self.plan.parts):
            for parameter in self.plan.parameters:
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_sparse(1)

    def gradient_scales(self, scaling: Scaling) -> list[Scalar]:
        """What a gradient must be multiplied by to join each parameter group's."""
        scale = self.period * scaling.gradient_scale
        return [-scale if group.get("maximize") else scale for group in self.optimizer.param_groups]

    def whole_gradients(self) -> list[tuple[float, int, list[Tensor], list[Tensor]]]:
        """λ, a parameter group, its parameters and their ∇Ω, for the terms that no batch has.

        Those are terms of the whole network, on weights that are computed from others, or with `every`.
        """
        plan, fresh = self.plan, []
        if self._indirect or (self._reusing and self.cache.due(self.step)):
            with self.agreeing():
                parts = [(plan.parts[index], plan.strengths[index]) for index in self._indirect]
                values = [indirect_omega(part, part.term, strength) for part, strength in parts if strength]
                fresh = gradients_of(values, plan.parameters)
                self.cache.refresh(self.step)
        reused = [(plan.strengths[i], *each) for i in self._reusing for each in self.cache.of(plan.parts[i])]
        return [(1.0, plan.group_of[id(p)], [p], [gradient]) for p, gradient in fresh] + reused

    def omega(self) -> float:
        """The same on every rank."""
        with self.agreeing():
            omegas, own = self.plan.omegas(), self.plan.penalty.strength
        if self.given == [own]:
            return omegas[0]
        return sum(strength * value for strength, value in zip(self.given, omegas, strict=True)) / own

    def agreeing(self) -> AbstractContextManager[None]:
        """Within it, Ω is the same on every rank."""
        return self.replicas.with_equal_buffers() if self.plan.reads_whole_model else nullcontext()


def add_gradient(run: TermSites, targets: Sequence[Tensor], scale: Scalar) -> None:
    assert run.term.add_gradient is not None
    if any(site.strength for site in run.sites):
        run.term.add_gradient(run.sites, targets, scale)


def dense_gradient(parameter: Tensor) -> Tensor:
    """As the loss term would have left it. `zeros_like` keeps the strides, which fused optimizers rely on."""
    gradient = parameter.grad
    if gradient is None:
        gradient = parameter.grad = torch.zeros_like(parameter)
    elif gradient.is_sparse:
        gradient = parameter.grad = torch.zeros_like(parameter).add_(gradient)
    elif is_sharded(gradient):  # each rank's part of a sum would get the whole penalty
        gradient = parameter.grad = placed_like(gradient, parameter)
    return gradient


def require_learning_rates(optimizer: optim.Optimizer, mode: str) -> None:
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise ValueError(
            f'mode="{mode}" needs a learning rate, and {type(optimizer).__name__} has no "lr" in its '
            'parameter groups. Use mode="gradient".'
        )
