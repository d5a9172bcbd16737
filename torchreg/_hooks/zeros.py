"""Keeping zeros at zero: `keep_zeros`, and `TargetSparsity(hold=True)` once it has landed."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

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


class Zeros:
    """Masks by the parameter's place in the plan."""

    def __init__(self, plan: Plan, masks: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self._masks = {
            str(plan.place_of[id(weight)]): mask.contiguous() for weight, mask in masks if mask.any()
        }
        self._weights = {place: plan.parameters[int(place)] for place in self._masks}

    @classmethod
    def loaded(cls, state: Mapping[str, Tensor], plan: Plan) -> "Zeros":
        return cls(
            plan,
            [(plan.parameter_at(place, mask, "the zeros of"), mask.clone()) for place, mask in state.items()],
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {place: mask.clone() for place, mask in self._masks.items()}

    def clear(self, part_of: Callable[[Tensor], Tensor | None] = lambda weight: weight) -> None:
        """In the weights, or in their gradients."""
        for place, weight in self._weights.items():
            tensor = part_of(weight)
            if tensor is not None and not tensor.is_sparse:
                mask = self._masks[place] = self._masks[place].to(tensor.device)
                local(tensor).masked_fill_(shard_like(mask, tensor), 0)


def keep_zeros(model: Model, optimizer: Optimizer) -> Handle:
    """Keeps every parameter that is exactly zero now at zero, whatever momentum or weight decay do.

    A vector that is zero throughout, such as a fresh bias, stays free. The handle's state has the masks.

    Args:
        model: The module, or a tensor or an iterable of tensors.
        optimizer: Only the parameters that it holds are kept.

    Raises:
        ValueError: The optimizer holds none of the model's parameters.

    >>> import torch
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
