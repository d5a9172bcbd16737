"""Decoupled mode: subtract lr·λ∇Ω from the weights, apart from the optimizer's own step."""

import torch
from torch import Tensor, optim

from .._core.kernels.batching import spans
from .._core.model.sites import Site, holding
from .._core.optimizers.dispatch import Phases, Scaling
from .._core.optimizers.families import decay_rate
from .._core.optimizers.wrappers import updater
from .._core.tensors import Scalar, add_all_scaled_, all_local, is_half
from .modes import Mode, add_gradient, require_learning_rates
from .plan import Plan, TermSites, refuse_computed


class Decoupled(Mode):
    name = "decoupled"
    assumption = "lr is the size of its step, and that "

    def adopt(self, plan: Plan) -> None:
        if isinstance(updater(self.optimizer), optim.LBFGS):
            raise ValueError('LBFGS would undo mode="decoupled" within its own step. Use mode="gradient".')
        require_learning_rates(self.optimizer, self.name)
        refuse_computed(plan.parts, 'mode="decoupled"', 'Use mode="gradient"')
        super().adopt(plan)

    def phases(self) -> Phases:
        return Phases(before_update=self.decay)

    def decay(self, scaling: Scaling) -> None:
        if not (any(self.plan.strengths) or self._reusing):
            return
        rates = [-decay_rate(self.optimizer, group) * scaling.taken for group in self.optimizer.param_groups]
        # These come first, so that every term sees the weights before the step.
        moves = self._by_autograd() if self._indirect or self._reusing else []
        for batch in self.plan.batches:
            if not is_half(batch.tensors[0]):
                _descend(batch.runs, batch.tensors, rates[batch.group])
                continue
            for span, tensors in self.residuals.updating(batch.runs[0].sites):
                runs = [run._replace(sites=holding(run.sites[span], tensors)) for run in batch.runs]
                _descend(runs, tensors, rates[batch.group])
        for strength, group, parameters, gradients in moves:
            sites = [Site(f"#{self.plan.name_of[id(p)]}", None, p) for p in parameters]
            for span, tensors in self.residuals.updating(sites):
                add_all_scaled_(tensors, gradients[span], strength * rates[group])

    def _by_autograd(self) -> list[tuple[float, int, list[Tensor], list[Tensor]]]:
        """λ, the parameter group, its parameters and their ∇Ω, for terms that no batch has."""
        fresh = [(1.0, self.plan.group_of[id(p)], [p], [grad]) for p, grad in self.indirect_gradients()]
        return fresh + self.reused_gradients()


def _descend(runs: list[TermSites], tensors: list[Tensor], rate: Scalar) -> None:
    if len(runs) == 1:
        add_gradient(runs[0], tensors, rate)
        return
    for piece in spans(tensors):
        moves = [torch.zeros_like(tensor) for tensor in tensors[piece]]
        for run in runs:
            add_gradient(run._replace(sites=run.sites[piece]), moves, rate)
        torch._foreach_add_(all_local(tensors[piece]), all_local(moves))
