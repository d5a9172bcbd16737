"""Which term applies to which of an optimizer's weights. A plan is rebuilt when either side changes."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core.kernels.batching import spans
from .._core.model.sites import Site, tensors_of
from .._core.model.slots import Slot
from .._core.model.wrappers import Resolved, parameters_by_name, reshard
from .._core.tensors import full_precision, upcast
from .._core.terms.term import Groups, Term
from ..penalties.lowering import Lowering, Part


class TermSites(NamedTuple):
    kind: str  # the penalty's class, for messages
    term: Term
    sites: list[Site]


class Batch(NamedTuple):
    """For each term, the sites of parameters that share a group, a device, a dtype and their terms."""

    group: int
    runs: list[TermSites]

    @property
    def sites(self) -> list[Site]:
        return self.runs[0].sites


class Plan:
    def __init__(self, lowering: Lowering, model: Resolved, optimizer: Optimizer) -> None:
        reshard(model)
        self._lowering, self._optimizer = lowering, optimizer
        self.summands, self._contents = lowering.summands(), _contents(optimizer)
        self._pinned = [p for group in optimizer.param_groups for p in group["params"]]  # keeps the ids valid
        self.group_of = {key: group for group, key, _ in self._contents}
        # An Ω of the whole network may read any parameter.
        self.named = {name: p for name, p in parameters_by_name(model).items() if id(p) in self.group_of}
        self.parameters = list(self.named.values())
        self.name_of = {id(p): name for name, p in self.named.items()}
        # A layer that the optimizer holds may yet join the model.
        has_strays = len(self.parameters) < len(self.group_of)
        self._modules = list(model.modules()) if has_strays and isinstance(model, nn.Module) else []
        self._members = _members(self._modules)
        selected = lowering.parts()
        self.has_frozen = not all(slot.trainable for part in selected for slot in part.slots)
        stepped = [part._replace(slots=list(filter(self._steps, part.slots))) for part in selected]
        self.is_empty = not any(
            part.slots or (self.parameters and not part.term.is_by_site) for part in stepped
        )
        self.parts = [part._replace(slots=list(filter(self._trains, part.slots))) for part in stepped]
        self._places = _places(slot for part in stepped for slot in part.slots)
        self._sites = [_direct_sites(part) if part.term.every == 1 else [] for part in self.parts]
        self.strengths = [1.0] * len(self.parts)
        self.batches = self._batches()
        self._placements = [
            (batch.sites[0].tensor, _placement(batch.sites[0].tensor)) for batch in self.batches
        ]

    def _steps(self, slot: Slot) -> bool:
        return any(id(p) in self.group_of for p in slot.parameters.values())

    def _trains(self, slot: Slot) -> bool:
        return any(id(p) in self.group_of and p.requires_grad for p in slot.parameters.values())

    def _batches(self) -> list[Batch]:
        uses: dict[int, list[tuple[Part, Site]]] = {}
        for part, sites in zip(self.parts, self._sites, strict=True):
            for site in sites:
                uses.setdefault(id(site.tensor), []).append((part, site))
        batches: dict[Hashable, Batch] = {}
        for key, pairs in uses.items():
            group, terms = self.group_of[key], tuple(part.term.key or part.name for part, _ in pairs)
            fresh = Batch(group, [TermSites(part.kind, part.term, []) for part, _ in pairs])
            batch = batches.setdefault((group, terms, _placement(pairs[0][1].tensor)), fresh)
            for run, (_, site) in zip(batch.runs, pairs, strict=True):
                run.sites.append(site)
        return list(batches.values())

    @property
    def kinds(self) -> str:
        return " + ".join(part.kind for part in self.parts)

    def channel_groups(self) -> list[Groups]:
        return [part.term.joint_prox.groups() for part in self.parts if part.term.joint_prox]

    def is_current(self) -> bool:
        return (
            self._lowering.summands() == self.summands
            and _contents(self._optimizer) == self._contents
            and _members(self._modules) == self._members
            and all(container.get(name) is parameter for container, name, parameter in self._places)
            and all(_placement(tensor) == kind for tensor, kind in self._placements)
        )

    def set_strengths(self, strengths: list[float]) -> None:
        """The λ in force for each part."""
        if strengths != self.strengths:
            self.strengths = strengths
            for strength, sites in zip(strengths, self._sites, strict=True):
                for site in sites:
                    site.strength = strength

    def unit_gradients(self, part: Part, term: Term) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Some parameters at a time, with ∇Ω for them, by one of the part's two terms."""
        alike: dict[Hashable, list[Site]] = {}
        for site in _direct_sites(part):
            alike.setdefault(_placement(site.tensor), []).append(site)
        for sites in alike.values():
            assert term.add_gradient is not None
            # A gradient that is reused is as large as the weights anyway.
            for span in spans(tensors_of(sites)) if term.every == 1 else [slice(None)]:
                exact = [site.holding(upcast(site.tensor)) for site in sites[span]]
                gradients = [torch.zeros_like(site.tensor) for site in exact]
                with full_precision(gradients[0].device):
                    term.add_gradient(exact, gradients, 1.0)
                yield tensors_of(sites[span]), gradients
        if is_indirect(part):
            for parameter, gradient in gradients_of([indirect_omega(part, term)], self.parameters):
                yield [parameter], [gradient]

    def weights(self) -> list[Tensor]:
        """Every selected weight once."""
        slots = {slot.name: slot for part in self.parts for slot in part.slots}
        return [slot.site().tensor for slot in slots.values()]


def omega(part: Part) -> Tensor:
    """A part's Ω over this optimizer's weights. Measuring leaves the run as it would have been."""
    return part.measuring.value([slot.site() for slot in part.slots] if part.term.is_by_site else [])


def is_indirect(part: Part) -> bool:
    """Whether it needs autograd, through the whole network or a parametrization."""
    return not part.term.is_by_site or any(slot.computed for slot in part.slots)


@torch.enable_grad()
def indirect_omega(part: Part, term: Term, strength: float = 1.0) -> Tensor:
    return strength * term.value([slot.site() for slot in part.slots if slot.computed and term.is_by_site])


def gradients_of(values: list[Tensor], parameters: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each parameter that the values depend on, with the gradient of their sum."""
    values = [value for value in values if value.requires_grad]
    parameters = [p for p in parameters if p.requires_grad] if values else []
    if not parameters:
        return []
    # Not backward(), which would start a second round of DDP's or FSDP's gradient reduction.
    gradients = torch.autograd.grad(values, parameters, allow_unused=True)
    return [(p, gradient) for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]


def refuse_computed(parts: Iterable[Part], action: str, way_out: str) -> None:
    for slot in (slot for part in parts for slot in part.slots if slot.computed):
        raise ValueError(
            f"{action} writes to the weights, but {slot.name!r} is computed from other tensors by "
            f"pruning or a parametrization. {way_out}, or pass exclude={slot.name!r}."
        )


def _direct_sites(part: Part) -> list[Site]:
    """Those whose tensors are the optimizer's own parameters."""
    return [slot.site() for slot in part.slots if part.term.is_by_site and not slot.computed]


def _members(modules: list[nn.Module]) -> list[int]:
    return [
        id(member) for m in modules for members in (m._modules, m._parameters) for member in members.values()
    ]


def _placement(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.dtype


def _contents(optimizer: Optimizer) -> list[tuple[int, int, bool]]:
    groups = enumerate(optimizer.param_groups)
    return [(index, id(p), p.requires_grad) for index, group in groups for p in group["params"]]


def _places(slots: Iterable[Slot]) -> list[tuple[dict[str, nn.Parameter | None], str, Tensor]]:
    """Where each parameter is registered, to notice when it is replaced."""
    places = {}
    for slot in slots:
        for path, parameter in slot.parameters.items() if slot.owners else ():
            owner, _, name = path.rpartition(".")
            places[id(parameter)] = slot.owners[-1].get_submodule(owner)._parameters, name, parameter
    return list(places.values())
