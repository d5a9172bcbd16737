"""Keeping zeros at zero: `keep_zeros`, and `TargetSparsity(hold=True)` once it has landed."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from .._core.checks import State, StoredState, check_state
from .._core.handle import Handle
from .._core.hook import Hook, NoWeights
from .._core.model.wrappers import Model, parameters_by_name, reshard
from .._core.optimizers.dispatch import Limits, Listener, Phases, Scaling
from .._core.stored import FORMAT, owner_of
from .._core.tensors import gather, local, parameters_of, shard_like, share_of_zeros


def keep_zeros(model: Model, optimizer: Optimizer) -> Handle:
    """Keeps every parameter that is exactly zero now at zero, whatever momentum or weight decay do.

    A parameter that is zero throughout, such as a fresh bias or adapter, stays free. The handle's state has
    the masks.

    Args:
        model: The module, or a tensor or an iterable of tensors.
        optimizer: Only the parameters that it holds are kept. One that joins it later keeps the zeros that
            it has then.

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
    return Handle(KeepZeros(model, optimizer))


class Masks(Listener):
    """Clears the masked entries of the gradients before each step, and of the weights after it."""

    def __init__(self, owner: Hook) -> None:
        self.model, self._owner = owner.model, owner
        self.is_holding = False
        self._masks: dict[str, tuple[Tensor, Tensor]] = {}  # by name, a weight and its mask

    def add(self, masks: Iterable[tuple[Tensor, Tensor]]) -> None:
        names = {id(p): name for name, p in parameters_by_name(self.model).items()}
        self._masks |= {names[id(p)]: (p, mask.contiguous()) for p, mask in masks if mask.any()}

    def hold(self, masks: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Zeroes the flagged entries of each weight, and from now on keeps just those zero."""
        self._masks, self.is_holding = {}, True
        self.add(masks)
        self.project()

    def masks(self) -> dict[str, Tensor]:
        return {name: mask for name, (_, mask) in self._masks.items()}

    def load_masks(self, stored: Mapping[str, Tensor]) -> None:
        parameters = parameters_by_name(self.model)
        self._masks = {name: (owner_of(name, m, parameters), m.clone()) for name, m in stored.items()}

    def _clear(self, part_of: Callable[[Tensor], Tensor | None]) -> None:
        for name, (weight, mask) in self._masks.items():
            tensor = part_of(weight)
            if tensor is not None and not tensor.is_sparse:
                self._masks[name] = weight, (mask := mask.to(tensor.device))
                local(tensor).masked_fill_(shard_like(mask, tensor), 0)

    def begin_step(self, scaling: Scaling) -> Phases | None:
        if not (self._masks and self._owner.is_acting):
            return None
        return Phases(add_gradient=lambda _: self._clear(lambda weight: weight.grad), project=self.project)

    def limits(self) -> Limits:
        return Limits(projects=self.is_holding)

    def project(self, scaling: Scaling | None = None) -> None:
        self._clear(lambda weight: weight)


class KeepZeros(Hook):
    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        super().__init__(model, optimizer)
        self._masks = Masks(self)
        self._stepped: set[int] = set()
        self._weights: dict[str, Tensor] = {}
        self._mask_newcomers()
        if not self._weights:
            raise NoWeights(
                f"{type(self.optimizer).__name__} holds none of this model's parameters. Build it from them, "
                "after sharding or replacing them."
            )
        self.listen(assumption=None)

    def _mask_newcomers(self) -> None:
        stepped = {id(p) for p in parameters_of(self.optimizer)}
        if stepped == self._stepped:
            return
        reshard(self.model)
        self._weights = {name: p for name, p in parameters_by_name(self.model).items() if id(p) in stepped}
        masked = self.masks()
        new = [p for name, p in self._weights.items() if id(p) not in self._stepped and name not in masked]
        masks = ((p, gather(p.detach()) == 0) for p in new)
        self._masks.add((p, mask) for p, mask in masks if not mask.all())
        self._stepped = stepped

    def masks(self) -> dict[str, Tensor]:
        return self._masks.masks()

    def describe(self) -> str:
        return "keep_zeros"

    def metrics(self) -> dict[str, float]:
        return {"sparsity": share_of_zeros([p for p in self._weights.values() if p.requires_grad])}

    def state_dict(self) -> State:
        self._mask_newcomers()
        return super().state_dict() | {"zeros": self.masks()}

    def _load(self, state: StoredState) -> None:
        check_state("handle", state, FORMAT, ("zeros",))
        self._mask_newcomers()
        self._masks.load_masks(state["zeros"])

    def begin_step(self, scaling: Scaling) -> Phases | None:
        self._mask_newcomers()
        phases = self._masks.begin_step(scaling) or Phases()
        return phases._replace(end_step=self.count_step) if self.is_acting else None

    def limits(self) -> Limits:
        return Limits(projects=True)
