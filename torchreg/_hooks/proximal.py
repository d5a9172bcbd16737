"""Proximal mode: after the optimizer's update, shrink by the step size that it really took."""

from typing import NamedTuple

import torch
from torch import Tensor, optim

from .._model.sites import Site, holding, tensors_of
from .._optimizers.dispatch import Scaling
from .._optimizers.step_sizes import StepSizes
from .._optimizers.wrappers import updater
from .._tensors import host_scalar
from .._terms.term import AddGradient, Shrink, Term
from .collapse import CollapseWatch
from .modes import Mode, dense_gradient, require_learning_rates
from .plan import Plan, Run, refuse_computed


class _Work(NamedTuple):
    group: int
    sites: list[Site]
    own: list[Site]  # under ZeRO, this rank's share
    shrink: Shrink
    smooth_rest: AddGradient | None


class Proximal(Mode):
    name = "proximal"

    def __init__(self, optimizer: optim.Optimizer, precondition: bool) -> None:
        super().__init__(optimizer, precondition)
        self._watch = CollapseWatch()

    @property
    def has_warned(self) -> bool:
        return self._watch.has_warned

    def through_gradient(self, term: Term) -> bool:
        return not _by_prox(term, self.plan)

    def adopt(self, plan: Plan) -> None:
        require_learning_rates(self.optimizer, self.name)
        if not any(part.term.prox for part in plan.parts):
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
        super().adopt(plan)
        self._sizes, self._work, self._own = sizes, work, [item.own for item in work]
        self.makes_zeros = any(part.term.prox and part.term.prox.makes_zeros for part in proximal)
        self.shrunk = {id(site.tensor) for item in work for site in item.sites}
        self._watch.look(self._own)

    def _steps(self, runs: list[Run], index: int, sizes: StepSizes) -> tuple[Shrink, AddGradient | None]:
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
            for tensor in tensors_of(work.sites):
                if tensor.grad is None:  # the optimizer would skip it, and keep no step size for it
                    tensor.grad = torch.zeros_like(tensor)

    def after_update(self, scaling: Scaling) -> None:
        for work in self._work:
            group = self.optimizer.param_groups[work.group]
            lr = host_scalar(group["lr"])
            if not (any(site.strength for site in work.own) and (isinstance(lr, Tensor) or lr)):
                continue
            for indices, size in self._sizes.of(group, tensors_of(work.own)):
                sites = [work.own[index] for index in indices]
                for span, tensors in self.residuals.updating(sites):
                    work.shrink(holding(sites[span], tensors), size.of(span).times(scaling.taken))
        self._watch.after_step(self._own)

    def finish(self) -> None:
        self._watch.look(self._own)
        self._watch.report()


def _by_prox(term: Term, plan: Plan) -> bool:
    return term.prox is not None and (len(plan.parts) == 1 or not term.smooth)
