"""Keeping zeros at zero: `keep_zeros`, and the end of `TargetSparsity(hold=True)`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._checks import check_state
from .._model.wrappers import Model
from .._optimizers.dispatch import Scaling
from .._penalties.shrinkage import L1
from .._tensors import local, shard_like, whole
from .handle import Handle
from .hook import Hook
from .plan import Plan
from .proximal import Proximal


class Zeros:
    """Masks by the parameter's place in the plan."""

    def __init__(self, plan: Plan, masks: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        places = {id(parameter): str(place) for place, parameter in enumerate(plan.parameters)}
        self._masks = {places[id(weight)]: mask.contiguous() for weight, mask in masks if mask.any()}
        self._weights = {place: plan.parameters[int(place)] for place in self._masks}

    @classmethod
    def loaded(cls, state: Mapping[str, Tensor], plan: Plan) -> "Zeros":
        for place, mask in state.items():
            if int(place) >= len(plan.parameters) or plan.parameters[int(place)].shape != mask.shape:
                raise ValueError("This state holds the zeros of another model. Start without it.")
        return cls(plan, [(plan.parameters[int(place)], mask.clone()) for place, mask in state.items()])

    def state_dict(self) -> dict[str, Tensor]:
        return {place: mask.clone() for place, mask in self._masks.items()}

    def clear(self, part_of: Callable[[Tensor], Tensor | None] = lambda weight: weight) -> None:
        """In the weights, or in their gradients."""
        for place, weight in self._weights.items():
            tensor = part_of(weight)
            if tensor is not None and not tensor.is_sparse:
                mask = self._masks[place] = self._masks[place].to(tensor.device)
                local(tensor).masked_fill_(shard_like(mask, tensor), 0)


def landing(mode: Proximal, scaling: Scaling, fraction: float) -> Zeros | None:
    """Shrinks, and if that reaches the fraction, takes the step back for all but just enough groups."""
    plan, before = mode.plan, mode.groups()
    kept = [(p, p.detach().clone()) for p in plan.parameters if id(p) in mode.shrunk]
    mode.after_update(scaling)
    is_zero, sizes = (
        _joined([g.magnitudes == 0 for g in mode.groups()]),
        _joined([g.sizes for g in before]).double(),
    )
    wanted = fraction * sizes.sum()
    if sizes[is_zero].sum() < wanted - sizes.max() / 2:
        return None
    candidates = is_zero.nonzero()[:, 0]
    candidates = candidates[_joined([g.magnitudes for g in before])[candidates].argsort(stable=True)]
    reached = torch.nn.functional.pad(sizes[candidates].cumsum(0), (1, 0))
    chosen = torch.zeros_like(is_zero).index_fill_(
        0, candidates[: int((reached - wanted).abs().argmin())], True
    )
    for parameter, old in kept:
        parameter.copy_(old)
    flags = chosen.split([len(g.sizes) for g in before])
    return Zeros(
        plan, [pair for g, own in zip(before, flags, strict=True) for pair in g.masks(own.to(g.sizes.device))]
    )


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors])


def keep_zeros(model: Model, optimizer: Optimizer) -> Handle:
    """Keeps every parameter that is exactly zero now at zero, whatever momentum or weight decay do.

    A vector that is zero throughout, such as a fresh bias, stays free. The handle's state has the masks.

    Args:
        model: The module, or a tensor or an iterable of tensors.
        optimizer: Only the parameters that it holds are kept.

    Raises:
        ValueError: The optimizer holds none of the model's parameters.

    >>> w = torch.tensor([0.0, 1.0], requires_grad=True)
    >>> optimizer = torch.optim.SGD([w], lr=0.5)
    >>> handle = keep_zeros(w, optimizer)
    >>> w.sum().backward()
    >>> optimizer.step()
    >>> w.data
    tensor([0.0000, 0.5000])
    """
    return Handle(_Keeper(model, optimizer))


class _Keeper(Hook):
    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        super().__init__(L1(0.0, biases=True, norms=True), model, optimizer)  # for its selection
        self.start()
        masks = [(p, whole(p.detach()) == 0) for p in self.plan.parameters]
        self._zeros = Zeros(self.plan, [(p, mask) for p, mask in masks if p.ndim > 1 or not mask.all()])
        self.listen(assumption=None)

    def describe(self) -> str:
        return "keep_zeros"

    def metrics(self) -> dict[str, float]:
        return {"sparsity": self.sparsity()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"zeros": self._zeros.state_dict()}

    def _load_own(self, state: Mapping[str, Any]) -> None:
        check_state("handle", state, state["format"], ("zeros",))
        self._zeros = Zeros.loaded(state["zeros"], self.plan)

    def add_gradient(self, scaling: Scaling) -> None:
        self._zeros.clear(lambda weight: weight.grad)

    def project(self) -> None:
        self._zeros.clear()
