"""Applying λ∇Ω in an optimizer step: through the gradient, or straight to the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from .._kernels.batching import spans
from .._penalty import Resolved
from .._selection import Weight
from .._tensors import Scalar, add_scaled_, host_scalar, local
from .dispatch import Scaling, updater
from .plan import Plan, is_weight_sum
from .residuals import Residuals


class Mode:
    """Each phase gets the λ in force for each of the plan's terms."""

    def __init__(self, model: Resolved, optimizer: optim.Optimizer, precondition: bool) -> None:
        self.model, self.optimizer, self.precondition = model, optimizer, precondition
        self.residuals = Residuals()
        self.through_gradient: list[int] = []  # the terms that go this way
        self.shrunk: set[int] = set()  # the ids of the parameters that get a prox
        self.makes_zeros = False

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
        signs = self.gradient_scales(scaling)
        for batch in self.plan.batches:
            terms = [index for index in batch.terms if index in self.through_gradient]
            if terms:
                gradients = [dense_gradient(weight.tensor) for weight in batch.weights]
                for index in terms:
                    if strengths[index]:
                        scale = strengths[index] * signs[batch.group]
                        self.terms[index]._add_gradient(self.model, batch.weights, gradients, scale)
        for parameter, gradient in self.autograd(strengths):
            add_scaled_(dense_gradient(parameter), gradient, signs[self.plan.group_of[id(parameter)]])
        if isinstance(updater(self.optimizer), optim.SparseAdam):
            for parameter in self.plan.parameters:
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_sparse(1)

    def gradient_scales(self, scaling: Scaling) -> list[Scalar]:
        """What a gradient must be multiplied by to join each parameter group's."""
        return [
            scaling.gradient_scale * (-1 if g.get("maximize") else 1) for g in self.optimizer.param_groups
        ]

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


def dense_gradient(parameter: Tensor) -> Tensor:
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
        require_learning_rates(self.optimizer, "decoupled")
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


def require_learning_rates(optimizer: optim.Optimizer, mode: str) -> None:
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise ValueError(
            f'mode="{mode}" needs a learning rate, and {type(optimizer).__name__} has no "lr" in its '
            'parameter groups. Use mode="gradient".'
        )
