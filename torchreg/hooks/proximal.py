"""Proximal mode: after the optimizer's update, shrink by the step size that it really took."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, optim

from .._core.kernels.device import host_scalar
from .._core.model.sites import Site, holding, tensors_of
from .._core.optimizers.dispatch import Phases, Scaling
from .._core.optimizers.step_sizes import StepSizes
from .._core.optimizers.wrappers import updater
from .._core.tensors import Scalar, is_half
from .._core.terms.term import AddGradient, Groups, Shrink, Term
from .._core.terms.zeroed import single_weights
from .modes import Mode, dense_gradient, require_learning_rates
from .plan import Plan, TermSites, refuse_computed


class _Work(NamedTuple):
    group: int
    sites: list[Site]
    own: list[Site]  # under ZeRO, this rank's share
    shrink: Shrink
    smooth_rest: AddGradient | None


class Proximal(Mode):
    name = "proximal"
    assumption = "its step size is that of the class it extends, or lr with precondition=False, and that "

    def phases(self) -> Phases:
        return Phases(self.add_value, self.add_gradient, after_update=self.shrink)

    def through_gradient(self, term: Term) -> bool:
        return not (_by_prox(term, self.plan) or self._is_joint(term))

    def _is_joint(self, term: Term) -> bool:
        return term.joint_prox is not None

    def adopt(self, plan: Plan) -> None:
        require_learning_rates(self.optimizer, self.name)
        if not any(part.term.prox or part.term.joint_prox for part in plan.parts):
            names = " or ".join(part.kind for part in plan.parts)
            raise ValueError(
                f'mode="proximal" needs a prox(weight, step) for the penalty\'s formula, and {names} has '
                'none. Use mode="gradient" or mode="decoupled".'
            )
        proximal = [part for part in plan.parts if _by_prox(part.term, plan)]
        refuse_computed(proximal, 'mode="proximal"', 'Use mode="gradient"')
        # Sorting weights by their step counts holds only while the same weights step together.
        sizes = StepSizes(updater(self.optimizer), self.precondition)
        updated = {id(p) for group in updater(self.optimizer).param_groups for p in group["params"]}
        work = []
        for batch in plan.batches:
            if runs := [run for run in batch.runs if _by_prox(run.term, plan)]:
                own = [site for site in runs[0].sites if id(site.tensor) in updated]
                work.append(_Work(batch.group, runs[0].sites, own, *self._steps(runs, batch.group, sizes)))
        shrunk = {id(site.tensor) for item in work for site in item.sites}
        joint = {index: part.term.joint_prox for index, part in enumerate(plan.parts) if part.term.joint_prox}
        for index, prox in joint.items():
            self._check_joint(plan.parts[index].kind, prox.weights(), updated - shrunk)
            shrunk |= set(map(id, prox.weights()))
            for group in self.optimizer.param_groups:
                sizes.is_per_weight(group)  # raises if there is no rule
        super().adopt(plan)
        self._joint, self._sizes, self._work, self.shrunk = joint, sizes, work, shrunk
        self.makes_zeros = [_makes_zeros(part.term, plan) for part in plan.parts]

    def _check_joint(self, kind: str, weights: list[Tensor], available: set[int]) -> None:
        if not available.issuperset(map(id, weights)) or any(is_half(w) or w.is_complex() for w in weights):
            raise ValueError(
                f"{kind}'s proximal step needs all of its weights in float32 or float64, in this optimizer "
                'on this rank, and under no other non-smooth penalty. Use mode="gradient", or exclude some.'
            )

    def _step_of(
        self, scale: Scalar, weight: Tensor, rows: tuple[slice | Tensor, ...]
    ) -> tuple[Scalar, Scalar | None]:
        group = self.optimizer.param_groups[self.plan.group_of[id(weight)]]
        ((_, size),) = self._sizes.of(group, [weight])
        size = size.times(scale)
        return size.given(size.accumulators[0][rows]) if size.accumulators else size.rate, size.limit

    def _steps(
        self, runs: list[TermSites], index: int, sizes: StepSizes
    ) -> tuple[Shrink, AddGradient | None]:
        """What goes through the prox, and what through the gradient. Raises if there is no right way."""
        (kind, term, (first, *_)), group = runs[0], self.optimizer.param_groups[index]
        assert term.prox is not None
        if len(runs) > 1:
            raise ValueError(
                f"{' and '.join(run.kind for run in runs)} are both non-smooth on {first.name!r}, and their "
                "proximal steps do not add up. Give them different weights with include, or attach one of "
                'them with mode="gradient".'
            )
        if sizes.is_per_weight(group) and (first.tensor.is_complex() or not term.prox.takes_tensor_steps):
            raise ValueError(
                f"{type(updater(self.optimizer)).__name__} takes a step size per weight, for which {kind} "
                f"has no proximal rule{' on complex weights' * first.tensor.is_complex()}. Use SGD or "
                'mode="gradient", or pass precondition=False to shrink by the learning rate.'
            )
        return term.prox.split if term.prox.split and sizes.has_memory(group) else (term.prox.shrink, None)

    def add_gradient(self, scaling: Scaling) -> None:
        super().add_gradient(scaling)
        if isinstance(updater(self.optimizer), optim.SparseAdam):
            return
        for work in self._work:
            if work.smooth_rest is not None:
                gradients = [dense_gradient(site.tensor) for site in work.sites]
                work.smooth_rest(work.sites, gradients, self.gradient_scales(scaling)[work.group])
        for weight in self.plan.parameters:
            if weight.grad is None and id(weight) in self.shrunk:
                weight.grad = torch.zeros_like(weight)  # the optimizer would keep no step size for it

    def shrink(self, scaling: Scaling) -> None:
        with self.around_prox():
            self._shrink(scaling)

    def _shrink(self, scaling: Scaling) -> None:
        for work in self._work:
            group = self.optimizer.param_groups[work.group]
            lr = host_scalar(group["lr"])
            if not (any(site.strength for site in work.own) and (isinstance(lr, Tensor) or lr)):
                continue
            for indices, size in self._sizes.of(group, tensors_of(work.own)):
                sites = [work.own[index] for index in indices]
                for span, tensors in self.residuals.updating(sites):
                    work.shrink(holding(sites[span], tensors), size.of(span).times(scaling.taken))
        for index, prox in self._joint.items():
            if strength := self.plan.strengths[index]:
                prox.shrink(partial(self._step_of, strength * scaling.taken), self.keeps_scale)

    def groups(self) -> list[Groups]:
        found = self.plan.channel_groups()
        for part, makes_zeros in zip(self.plan.parts, self.makes_zeros, strict=True):
            if part.term.prox and makes_zeros:
                found += [(part.term.prox.groups or single_weights)(slot.site()) for slot in part.slots]
        return found


def _makes_zeros(term: Term, plan: Plan) -> bool:
    return bool(term.joint_prox or (term.prox and term.prox.makes_zeros and _by_prox(term, plan)))


def _by_prox(term: Term, plan: Plan) -> bool:
    return term.prox is not None and (len(plan.parts) == 1 or not term.smooth)
