"""The three ways of applying λΩ in an optimizer step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from .._kernels.batching import spans
from .._penalty import Penalty, Resolved, WeightPenalty
from .._selection import Weight
from .._tensors import Scalar, add_scaled_, host_scalar, local
from .collapse import CollapseWatch
from .dispatch import Scaling, updater
from .plan import Batch, Plan, is_weight_sum
from .residuals import Residuals
from .steps import StepSizes


class Mode:
    """Each phase gets the λ in force for each of the plan's terms."""

    def __init__(self, model: Resolved, optimizer: optim.Optimizer, precondition: bool) -> None:
        self.model, self.optimizer, self.precondition = model, optimizer, precondition
        self.residuals = Residuals()
        self.through_gradient: list[int] = []  # the terms that go this way
        self.shrunk: set[int] = set()  # the ids of the parameters that get a prox

    def adopt(self, plan: Plan) -> None:
        """Raises if the plan cannot work."""
        self.plan = plan
        self.terms: list[Any] = plan.terms
        self.by_autograd = [
            index
            for index, term in enumerate(plan.terms)
            if not is_weight_sum(term) or any(slot.computed for slot in plan.slots[index])
        ]

    def add_gradient(self, strengths: list[float], scaling: Scaling) -> None:
        if not self.through_gradient:
            return
        groups = self.optimizer.param_groups
        signs = [scaling.gradient_scale * (-1 if group.get("maximize") else 1) for group in groups]
        for batch in self.plan.batches:
            terms = [index for index in batch.terms if index in self.through_gradient]
            if terms:
                gradients = [_dense_gradient(weight.tensor) for weight in batch.weights]
                for index in terms:
                    if strengths[index]:
                        scale = strengths[index] * signs[batch.group]
                        self.terms[index]._add_gradient(self.model, batch.weights, gradients, scale)
        for parameter, gradient in self.autograd(strengths):
            add_scaled_(_dense_gradient(parameter), gradient, signs[self.plan.group_of[id(parameter)]])
        if isinstance(updater(self.optimizer), optim.SparseAdam):
            for parameter in self.plan.parameters:
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_sparse(1)

    def decay(self, strengths: list[float], scaling: Scaling) -> None: ...

    def shrink(self, strengths: list[float], scaling: Scaling) -> None: ...

    def finish(self) -> None: ...

    def autograd(self, strengths: list[float]) -> list[tuple[Tensor, Tensor]]:
        """λ∇Ω of whole-network terms and of weights that are computed from other parameters."""
        if not self.by_autograd:
            return []
        parameters = [p for p in self.plan.parameters if p.requires_grad]
        with torch.enable_grad():
            values = [
                self._loose_value(index, strengths[index]) for index in self.by_autograd if strengths[index]
            ]
        values = [value for value in values if value.requires_grad]
        if not (values and parameters):
            return []
        # Not backward(), which would start a second round of DDP's or FSDP's gradient reduction.
        gradients = torch.autograd.grad(values, parameters, allow_unused=True)
        return [
            (p, gradient) for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None
        ]

    def _loose_value(self, index: int, strength: float) -> Tensor:
        term = self.terms[index]
        if not is_weight_sum(term):
            return strength / term.strength * term(self.model)
        return strength * term._total(
            self.model, [slot.weight() for slot in self.plan.slots[index] if slot.computed]
        )


def _dense_gradient(parameter: Tensor) -> Tensor:
    """As the loss term would have left it. `zeros_like` keeps the strides, which fused optimizers rely on."""
    gradient = parameter.grad
    if gradient is None:
        gradient = parameter.grad = torch.zeros_like(parameter)
    elif gradient.is_sparse:
        gradient = parameter.grad = torch.zeros_like(parameter).add_(gradient)
    return gradient


class Gradient(Mode):
    def adopt(self, plan: Plan) -> None:
        super().adopt(plan)
        self.through_gradient = list(range(len(plan.terms)))


class Decoupled(Mode):
    def adopt(self, plan: Plan) -> None:
        if isinstance(updater(self.optimizer), optim.LBFGS):
            raise ValueError('LBFGS would undo mode="decoupled" within its own step. Use mode="gradient".')
        _require_learning_rates(self.optimizer, "decoupled")
        plan.refuse_computed('mode="decoupled"', 'Use mode="gradient"')
        super().adopt(plan)

    def decay(self, strengths: list[float], scaling: Scaling) -> None:
        rates = [-host_scalar(group["lr"]) * scaling.taken for group in self.optimizer.param_groups]
        loose = self.autograd(strengths)  # first, so that every term sees the weights before the step
        for batch in self.plan.batches:
            scales = {
                index: strengths[index] * rates[batch.group] for index in batch.terms if strengths[index]
            }
            for _, weights in self.residuals.updating(batch.weights):
                self._descend(weights, scales)
        positions = {id(p): index for index, p in enumerate(self.plan.parameters)} if loose else {}
        for parameter, gradient in loose:
            for _, (weight,) in self.residuals.updating(
                [Weight(f"#{positions[id(parameter)]}", None, parameter)]
            ):
                add_scaled_(weight.tensor, gradient, rates[self.plan.group_of[id(parameter)]])

    def _descend(self, weights: Sequence[Weight], scales: dict[int, Scalar]) -> None:
        tensors = [weight.tensor for weight in weights]
        for span in spans(tensors) if len(scales) > 1 else [slice(None)]:
            moves = [torch.zeros_like(t) for t in tensors[span]] if len(scales) > 1 else tensors
            for index, scale in scales.items():
                self.terms[index]._add_gradient(self.model, weights[span], moves, scale)
            if moves is not tensors:
                torch._foreach_add_(list(map(local, tensors[span])), list(map(local, moves)))


class Proximal(Mode):
    def __init__(self, model: Resolved, optimizer: optim.Optimizer, precondition: bool) -> None:
        super().__init__(model, optimizer, precondition)
        self._watch = CollapseWatch()

    def adopt(self, plan: Plan) -> None:
        _require_learning_rates(self.optimizer, "proximal")
        able = [index for index, term in enumerate(plan.terms) if _has_prox(term)]
        if not able:
            names = " or ".join(type(term).__name__ for term in plan.terms)
            raise ValueError(
                f'mode="proximal" needs a prox(weight, step) for the penalty\'s formula, and {names} has none. '
                'Use mode="gradient" or mode="decoupled".'
            )
        proximal = [index for index in able if len(plan.terms) == 1 or not plan.terms[index]._smooth]
        plan.refuse_computed('mode="proximal"', 'Use mode="gradient"', proximal)
        # Sorting weights by their step counts holds only while the same weights step together.
        sizes = StepSizes(updater(self.optimizer), self.precondition)
        work = []
        for batch in plan.batches:
            own = [index for index in batch.terms if index in proximal]
            if own:
                self._check(batch, [plan.terms[index] for index in own], sizes)
                work.append((own[0], batch))
        super().adopt(plan)
        self._sizes, self._work = sizes, work
        self.through_gradient = [index for index in range(len(plan.terms)) if index not in proximal]
        self.shrunk = {id(weight.tensor) for _, batch in work for weight in batch.weights}
        updated = {id(p) for group in updater(self.optimizer).param_groups for p in group["params"]}
        self._own = [
            [weight for weight in batch.weights if id(weight.tensor) in updated] for _, batch in work
        ]
        self._watch.look(self._own)

    def _check(self, batch: Batch, terms: list[Any], sizes: StepSizes) -> None:
        first, names = batch.weights[0], [type(term).__name__ for term in terms]
        if len(terms) > 1:
            raise ValueError(
                f"{' and '.join(names)} are both non-smooth on {first.name!r}, and their proximal steps do not add up. "
                'Give them different weights with include, or attach one of them with mode="gradient".'
            )
        per_weight = sizes.is_per_weight(self.optimizer.param_groups[batch.group])
        if per_weight and (first.tensor.is_complex() or not terms[0]._takes_tensor_steps):
            raise ValueError(
                f"{type(updater(self.optimizer)).__name__} takes a step size per weight, for which {names[0]} has no "
                f'proximal rule{" on complex weights" * first.tensor.is_complex()}. Use SGD or mode="gradient", '
                "or pass precondition=False to shrink by the learning rate."
            )

    def add_gradient(self, strengths: list[float], scaling: Scaling) -> None:
        super().add_gradient(strengths, scaling)
        sparse = isinstance(updater(self.optimizer), optim.SparseAdam)
        for _, batch in () if sparse else self._work:
            for _, _, tensor in batch.weights:
                if tensor.grad is None:  # the optimizer would skip it, and keep no step size for it
                    tensor.grad = torch.zeros_like(tensor)

    @torch.no_grad()
    def shrink(self, strengths: list[float], scaling: Scaling) -> None:
        for (index, batch), own in zip(self._work, self._own, strict=True):
            group = self.optimizer.param_groups[batch.group]
            lr = host_scalar(group["lr"])
            if not (own and strengths[index] and (isinstance(lr, Tensor) or lr)):
                continue
            for members, size in self._sizes.of(group, own, strengths[index] * scaling.taken):
                for span, weights in self.residuals.updating(members):
                    accumulators = size.accumulators and size.accumulators[span]
                    self.terms[index]._shrink(weights, size._replace(accumulators=accumulators))
        self._watch.after_step(self._own)

    def finish(self) -> None:
        self._watch.look(self._own)
        self._watch.report()


def _has_prox(term: Penalty) -> bool:
    return isinstance(term, WeightPenalty) and is_weight_sum(term) and term._has("prox")


def _require_learning_rates(optimizer: optim.Optimizer, mode: str) -> None:
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise ValueError(
            f'mode="{mode}" needs a learning rate, and {type(optimizer).__name__} has no "lr" in its parameter groups. '
            'Use mode="gradient".'
        )


MODES: dict[str, type[Mode]] = {"gradient": Gradient, "decoupled": Decoupled, "proximal": Proximal}
