"""Which term applies to which of an optimizer's weights. A plan is rebuilt when either side changes."""

from dataclasses import dataclass, field
from typing import TypeGuard

from torch import Tensor, nn
from torch.optim import Optimizer

from .._models import reshard
from .._penalty import Penalty, Resolved, WeightPenalty
from .._selection import Selector, Slot, Weight


@dataclass
class Batch:
    """Parameters that share a parameter group, a device, a dtype and their terms."""

    group: int
    terms: tuple[int, ...]
    weights: list[Weight] = field(default_factory=list)


def is_weight_sum(term: Penalty) -> TypeGuard[WeightPenalty]:
    """Whether Ω can be taken tensor by tensor."""
    return isinstance(term, WeightPenalty) and term._keeps(WeightPenalty, "forward", "omega")


class Plan:
    def __init__(self, terms: list[Penalty], model: Resolved, optimizer: Optimizer) -> None:
        reshard(model)
        self.terms = terms
        self._held = _held(optimizer)
        self._pinned = [p for group in optimizer.param_groups for p in group["params"]]  # keeps the ids valid
        self.group_of = {key: group for group, key, _ in self._held}
        held_slots = [[slot for slot in _slots(term, model) if self._holds(slot)] for term in terms]
        everything = list(model.parameters()) if isinstance(model, nn.Module) else model
        # An Ω of the whole network may read any parameter.
        self.parameters = [p for p in everything if id(p) in self.group_of]
        self.is_empty = not any(held_slots) and not (self.parameters and not all(map(is_weight_sum, terms)))
        self.slots = [[slot for slot in slots if self._trains(slot)] for slots in held_slots]
        self._places = {
            id(p): (_container(slot.owners[-1], name), name.rpartition(".")[2], p)
            for slots in held_slots
            for slot in slots
            for name, p in slot.parameters.items()
            if slot.owners
        }.values()
        self.batches = self._batches()

    def _holds(self, slot: Slot) -> bool:
        return any(id(p) in self.group_of for p in slot.parameters.values())

    def _trains(self, slot: Slot) -> bool:
        return any(id(p) in self.group_of and p.requires_grad for p in slot.parameters.values())

    def _batches(self) -> list[Batch]:
        terms_of: dict[int, tuple[Weight, list[int]]] = {}
        for index, slots in enumerate(self.slots):
            for slot in slots if is_weight_sum(self.terms[index]) else ():
                if not slot.computed:
                    weight = slot.weight()
                    terms_of.setdefault(id(weight.tensor), (weight, []))[1].append(index)
        batches: dict[object, Batch] = {}
        for key, (weight, terms) in terms_of.items():
            batch = Batch(self.group_of[key], tuple(terms))
            kind = batch.group, batch.terms, weight.tensor.device, weight.tensor.dtype
            batches.setdefault(kind, batch).weights.append(weight)
        self._kinds = [(batch.weights[0].tensor, kind[2:]) for kind, batch in batches.items()]  # type: ignore[index]
        return list(batches.values())

    def is_current(self, terms: list[Penalty], optimizer: Optimizer) -> bool:
        return (
            terms == self.terms
            and _held(optimizer) == self._held
            and all(container.get(name) is parameter for container, name, parameter in self._places)
            and all((tensor.device, tensor.dtype) == kind for tensor, kind in self._kinds)
        )

    def weights(self, term: int | None = None) -> list[Weight]:
        """One term's weights, or all of them once."""
        slots = [slot for slots in self.slots for slot in slots] if term is None else self.slots[term]
        return [slot.weight() for slot in {slot.name: slot for slot in slots}.values()]

    def refuse_computed(self, action: str, way_out: str, terms: list[int] | None = None) -> None:
        chosen = self.slots if terms is None else [self.slots[index] for index in terms]
        for slot in (slot for slots in chosen for slot in slots if slot.computed):
            raise ValueError(
                f"{action} writes to the weights, but {slot.name!r} is computed from other tensors by "
                f"pruning or a parametrization. {way_out}, or pass exclude={slot.name!r}."
            )


def _held(optimizer: Optimizer) -> list[tuple[int, int, bool]]:
    groups = enumerate(optimizer.param_groups)
    return [(index, id(p), p.requires_grad) for index, group in groups for p in group["params"]]


def _slots(term: Penalty, model: Resolved) -> list[Slot]:
    if term._keeps(Penalty, "select"):
        return term._selector.slots(model)
    names = {weight.name for weight in term.select(model)}
    return [slot for slot in Selector(biases=True, norms=True).slots(model) if slot.name in names]


def _container(layer: nn.Module, name: str) -> dict[str, Tensor]:
    return layer.get_submodule(name.rpartition(".")[0])._parameters  # type: ignore[return-value]
