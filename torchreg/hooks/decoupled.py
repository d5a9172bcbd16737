"""Decoupled mode: subtract lr·λ∇Ω from the weights, apart from the optimizer's own step."""

from operator import attrgetter

import torch
from torch import Tensor, optim

from .._core.kernels.batching import spans
from .._core.model.sites import Site, holding, tensors_of
from .._core.optimizers.dispatch import Phases, Scaling
from .._core.optimizers.families import decay_rate
from .._core.optimizers.schedule_free import is_schedule_free
from .._core.optimizers.wrappers import updater
from .._core.tensors import (
    Scalar,
    add_all_scaled_,
    add_scaled_,
    all_local,
    is_half,
    is_sharded,
    local,
    parameters_of,
    placed_like,
    upcast,
)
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

    def rates(self, scaling: Scaling) -> list[Scalar]:
        factor = -self.period * scaling.taken
        return [factor * decay_rate(self.optimizer, group) for group in self.optimizer.param_groups]

    def decay(self, scaling: Scaling) -> None:
        if not (any(self.plan.strengths) or self._reusing):
            return
        rates = self.rates(scaling)
        # These come first, so that every term sees the weights before the step.
        moves = self.whole_gradients()
        for batch in self.plan.batches:
            gradients = map(attrgetter("grad"), batch.tensors)
            if not is_half(batch.tensors[0]) and type(None) not in map(type, gradients):
                self._descend(batch.runs, batch.tensors, batch.tensors, rates[batch.group])
                continue
            moving = self._in_use()
            runs = [run._replace(sites=[s for s in run.sites if s.tensor in moving]) for run in batch.runs]
            for span, tensors in self.residuals.updating(runs[0].sites) if runs[0].sites else ():
                exact = [run._replace(sites=holding(run.sites[span], tensors)) for run in runs]
                self._descend(exact, tensors, tensors_of(runs[0].sites[span]), rates[batch.group])
        moving = self._in_use() if moves else set()
        for strength, group, parameters, gradients_ in moves:
            pairs = [pair for pair in zip(parameters, gradients_, strict=True) if pair[0] in moving]
            sites = [self._bare_site(p) for p, _ in pairs]
            for span, tensors in self.residuals.updating(sites) if sites else ():
                add_all_scaled_(tensors, [gradient for _, gradient in pairs[span]], strength * rates[group])

    def _bare_site(self, parameter: Tensor) -> Site:
        return Site(f"#{self.plan.name_of[id(parameter)]}", None, parameter)

    def _in_use(self) -> set[Tensor]:
        """As under AdamW, a weight with no gradient stays. With no data at all, the penalty acts alone."""
        stepped = parameters_of(self.optimizer)
        return {p for p in stepped if p.grad is not None} or set(() if self.spares_untrained else stepped)

    def _descend(
        self, runs: list[TermSites], tensors: list[Tensor], weights: list[Tensor], rate: Scalar
    ) -> None:
        """Moves `tensors`, which are the `weights` or stand for them."""
        if len(runs) == 1 and not self.spares_untrained:
            add_gradient(runs[0], tensors, rate)
            return
        for piece in spans(tensors):
            moves = list(map(torch.zeros_like, tensors[piece]))
            for run in runs:
                add_gradient(run._replace(sites=run.sites[piece]), moves, rate)
            targets, moves = all_local(tensors[piece]), all_local(moves)
            if not self.spares_untrained:
                torch._foreach_add_(targets, moves)
                continue
            is_trained = torch._foreach_sign(all_local(list(map(self._push, weights[piece]))))
            torch._foreach_abs_(is_trained)
            torch._foreach_addcmul_(targets, moves, is_trained)

    def _push(self, weight: Tensor) -> Tensor:
        """It is 0 where the data moves nothing. Momentum remembers a rare input that this batch lacks."""
        state = self.optimizer.state.get(weight, {})
        momentum = state.get("exp_avg", state.get("momentum_buffer"))
        push = momentum if momentum is not None and momentum.shape == weight.shape else weight.grad
        assert push is not None
        if type(push) is Tensor and not push.is_sparse:
            return push
        return placed_like(push, weight) if is_sharded(push) else push.to_dense()


class Cautious(Decoupled):
    """Applies the decay only where the optimizer's own step goes the same way, or nowhere."""

    def adopt(self, plan: Plan) -> None:
        if any(p.is_complex() for p in plan.weights()):
            raise ValueError("cautious=True compares signs, which complex weights lack. Leave it out.")
        super().adopt(plan)
        self._runs = {
            tensor: [run._replace(sites=[run.sites[index]]) for run in batch.runs]
            for batch in plan.batches
            for index, tensor in enumerate(batch.tensors)
        }
        self._before: dict[Tensor, Tensor] = {}  # kept, since paging in fresh memory costs more than a copy

    def phases(self) -> Phases:
        return Phases(before_update=self._remember, after_update=self.decay)

    def _remember(self, scaling: Scaling) -> None:
        self._others: dict[Tensor, list[tuple[float, Tensor]]] = {}
        for strength, _, parameters, gradients in self.whole_gradients():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                self._others.setdefault(parameter, []).append((strength, gradient))
        in_use = self._in_use() if any(self.plan.strengths) else set()
        self._moving = [p for p in self._runs | self._others if p in in_use]
        for weight in self._moving:
            if weight not in self._before:
                self._before[weight] = torch.empty_like(weight)
            local(self._before[weight]).copy_(local(weight))
        # A schedule-free optimizer steps a copy of its own, which the weights hold during `decay`.
        state = self.optimizer.state if is_schedule_free(self.optimizer) else {}
        self._stepped = {p: state[p]["z"].clone() for p in self._moving if "z" in state.get(p, ())}
        self._rates = self.rates(scaling)

    def decay(self, scaling: Scaling) -> None:
        for weight in self._moving:
            before, rate = upcast(self._before[weight]), self._rates[self.plan.group_of[id(weight)]]
            move = torch.zeros_like(before)
            for run in self._runs.get(weight, ()):
                add_gradient(run._replace(sites=holding(run.sites, [before])), [move], rate)
            for strength, gradient in self._others.get(weight, ()):
                add_scaled_(move, gradient, strength * rate)
            back = local(self._stepped.get(weight, before)).sub_(local(weight))  # minus the optimizer's step
            if is_half(weight) and weight.grad is not None:
                back = back.where(back != 0, self._meant_step_back(weight))
            agrees = back.mul_(local(move)).le_(0)
            for _, (exact,) in self.residuals.updating([self._bare_site(weight)]):
                local(exact).addcmul_(local(move), agrees)

    def _meant_step_back(self, weight: Tensor) -> Tensor:
        """A step that rounds away still has a direction. Momentum has `maximize` in it already."""
        push, group = self._push(weight), self.optimizer.param_groups[self.plan.group_of[id(weight)]]
        return upcast(local(-push if push is weight.grad and group.get("maximize") else push))
