"""Proximal mode: after the optimizer's update, shrink by the step size that it really took."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from .._penalty import Penalty, Resolved, WeightPenalty
from .._selection import Weight
from .._tensors import host_scalar
from .collapse import CollapseWatch
from .dispatch import Scaling, updater
from .modes import Mode, dense_gradient, require_learning_rates
from .plan import Batch, Plan, is_weight_sum
from .steps import StepSizes


class _Work(NamedTuple):
    term: int
    batch: Batch
    own: list[Weight]  # under ZeRO, this rank's share
    by_prox: WeightPenalty
    by_gradient: WeightPenalty | None


class Proximal(Mode):
    def __init__(self, model: Resolved, optimizer: optim.Optimizer, precondition: bool) -> None:
        super().__init__(model, optimizer, precondition)
        self._watch = CollapseWatch()

    def adopt(self, plan: Plan) -> None:
        require_learning_rates(self.optimizer, "proximal")
        able = [index for index, term in enumerate(plan.terms) if _has_prox(term)]
        if not able:
            names = " or ".join(type(term).__name__ for term in plan.terms)
            raise ValueError(
                f'mode="proximal" needs a prox(weight, step) for the penalty\'s formula, and {names} has '
                'none. Use mode="gradient" or mode="decoupled".'
            )
        proximal = [index for index in able if len(plan.terms) == 1 or not plan.terms[index]._smooth]
        plan.refuse_computed('mode="proximal"', 'Use mode="gradient"', proximal)
        # Sorting weights by their step counts holds only while the same weights step together.
        sizes = StepSizes(updater(self.optimizer), self.precondition)
        updated = {id(p) for group in updater(self.optimizer).param_groups for p in group["params"]}
        work = []
        for batch in plan.batches:
            indices = [index for index in batch.terms if index in proximal]
            terms: list[Any] = [plan.terms[index] for index in indices]
            if terms:
                self._check(batch, terms, sizes)
                split = sizes.has_memory(self.optimizer.param_groups[batch.group]) and terms[0]._split()
                own = [weight for weight in batch.weights if id(weight.tensor) in updated]
                work.append(_Work(indices[0], batch, own, *(split or (terms[0], None))))
        super().adopt(plan)
        self._sizes, self._work, self._own = sizes, work, [item.own for item in work]
        self.makes_zeros = any(self.terms[index]._makes_zeros for index in proximal)
        self.through_gradient = [index for index in range(len(plan.terms)) if index not in proximal]
        self.shrunk = {id(weight.tensor) for item in work for weight in item.batch.weights}
        self._watch.look(self._own)

    def _check(self, batch: Batch, terms: list[Any], sizes: StepSizes) -> None:
        first, names = batch.weights[0], [type(term).__name__ for term in terms]
        if len(terms) > 1:
            raise ValueError(
                f"{' and '.join(names)} are both non-smooth on {first.name!r}, and their proximal steps do "
                "not add up. "
                'Give them different weights with include, or attach one of them with mode="gradient".'
            )
        per_weight = sizes.is_per_weight(self.optimizer.param_groups[batch.group])
        if per_weight and (first.tensor.is_complex() or not terms[0]._takes_tensor_steps):
            raise ValueError(
                f"{type(updater(self.optimizer)).__name__} takes a step size per weight, for which "
                f"{names[0]} has no "
                f"proximal rule{' on complex weights' * first.tensor.is_complex()}. Use SGD or "
                'mode="gradient", or pass precondition=False to shrink by the learning rate.'
            )

    def add_gradient(self, strengths: list[float], scaling: Scaling) -> None:
        super().add_gradient(strengths, scaling)
        sparse = isinstance(updater(self.optimizer), optim.SparseAdam)
        for index, batch, _, _, smooth in () if sparse else self._work:
            if smooth is not None:
                scale = strengths[index] * self.gradient_scales(scaling)[batch.group]
                smooth._add_gradient(
                    self.model, batch.weights, [dense_gradient(w.tensor) for w in batch.weights], scale
                )
            for _, _, tensor in batch.weights:
                if tensor.grad is None:  # the optimizer would skip it, and keep no step size for it
                    tensor.grad = torch.zeros_like(tensor)

    @torch.no_grad()
    def shrink(self, strengths: list[float], scaling: Scaling) -> None:
        for index, batch, own, term, _ in self._work:
            group = self.optimizer.param_groups[batch.group]
            lr = host_scalar(group["lr"])
            if not (own and strengths[index] and (isinstance(lr, Tensor) or lr)):
                continue
            for members, size in self._sizes.of(group, own, strengths[index] * scaling.taken):
                for span, weights in self.residuals.updating(members):
                    accumulators = size.accumulators and size.accumulators[span]
                    term._shrink(weights, size._replace(accumulators=accumulators))
        self._watch.after_step(self._own)

    def finish(self) -> None:
        self._watch.look(self._own)
        self._watch.report()


def _has_prox(term: Penalty) -> bool:
    return is_weight_sum(term) and term._has("prox")
