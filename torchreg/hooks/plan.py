"""Which term applies to which of an optimizer's weights. A plan is rebuilt when either side changes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core.checks import StoredState
from .._core.hook import NoWeights, StillFrozen
from .._core.kernels.batching import spans
from .._core.kernels.device import on_the_host
from .._core.linalg.effort import Effort
from .._core.model.selection import Catalogue
from .._core.model.sites import Site, tensors_of
from .._core.model.slots import Slot
from .._core.model.wrappers import Resolved, parameters_by_name, reshard
from .._core.tensors import full_precision, outside_autograd, parameters_of, share_of_zeros, upcast
from .._core.terms.memory import Estimation, Kept
from .._core.terms.term import Groups, Term
from ..penalties.base import Penalty, Use


class Part(NamedTuple):
    """One summand of a penalty."""

    kind: str  # its class's name
    name: str  # the same, numbered from the second of a kind on
    slots: list[Slot]
    term: Term
    measuring: Term  # the same term, in a form that leaves the estimates as they are


class TermSites(NamedTuple):
    kind: str  # the penalty's class, for messages
    term: Term
    sites: list[Site]


class Batch(NamedTuple):
    """For each term, the sites of parameters that share a group, a device, a dtype and their terms."""

    group: int
    runs: list[TermSites]
    tensors: list[Tensor]


class Plan:
    def __init__(
        self,
        penalty: Penalty,
        model: Resolved,
        optimizer: Optimizer,
        compile: bool = False,
        estimates: dict[Penalty, Kept] | None = None,
    ) -> None:
        """`estimates` has each penalty's power iterations, apart from those of its other calls."""
        reshard(model)
        self.penalty, self.model, self._optimizer, self._compile = penalty, model, optimizer, compile
        self._estimates = {} if estimates is None else estimates
        self.summands, self._contents = [part for _, part in penalty._summands()], _contents(optimizer)
        self._pinned = parameters_of(optimizer)  # keeps the ids valid
        self.group_of = {key: group for group, key, _ in self._contents}
        # An Ω of the whole network may read any parameter.
        self.named = {name: p for name, p in parameters_by_name(model).items() if id(p) in self.group_of}
        self.parameters = list(self.named.values())
        self.name_of = {id(p): name for name, p in self.named.items()}
        # A layer that the optimizer holds may yet join the model.
        has_strays = len(self.parameters) < len(self.group_of)
        self._modules = list(model.modules()) if has_strays and isinstance(model, nn.Module) else []
        self._members = _members(self._modules)
        selected = self._selected()
        stepped = [part._replace(slots=list(filter(self._steps, part.slots))) for part in selected]
        if not any(part.slots or (self.parameters and not part.term.is_by_site) for part in stepped):
            has_frozen = not all(slot.trainable for part in selected for slot in part.slots)
            terms = " + ".join(map(str, self.summands))
            raise (StillFrozen if has_frozen else NoWeights)(
                f"{type(optimizer).__name__} holds none of the weights that {terms} selects. Build the "
                "optimizer from this model's parameters, after sharding or replacing them, and check "
                "include, exclude, biases and norms."
            )
        self.parts = [part._replace(slots=list(filter(self._trains, part.slots))) for part in stepped]
        self._places = _places(slot for part in stepped for slot in part.slots)
        self._sites = [_direct_sites(part) if part.term.every == 1 else [] for part in self.parts]
        self.strengths = [1.0] * len(self.parts)
        self.batches = self._batches()
        self._placements = [(batch.tensors[0], *_placement(batch.tensors[0])) for batch in self.batches]
        self.names = [part.name for part in self.parts]
        self.reads_whole_model = not all(part.term.is_by_site for part in self.parts)
        chosen = {p for part in self.parts for slot in part.slots for p in slot.parameters.values()}
        # Every parameter that some term can move.
        self.penalised = [
            p for p in self.parameters if p.requires_grad and (self.reads_whole_model or p in chosen)
        ]

    def _selected(self) -> list[Part]:
        def estimation(effort: Effort, penalty: Penalty) -> Estimation:
            return Estimation(estimates.setdefault(penalty, {}), effort)

        estimates, catalogue, parts = self._estimates, Catalogue(self.model), []
        tracking = Use(self.model, partial(estimation, Effort.TRACK), self._compile)
        measuring = Use(self.model, partial(estimation, Effort.PEEK))
        seen: Counter[str] = Counter()
        for penalty in self.summands:
            kind = type(penalty).__name__
            seen[kind] += 1
            name = f"{kind}-{seen[kind]}" if seen[kind] > 1 else kind
            slots = penalty._slots(self.model, catalogue)
            parts.append(Part(kind, name, slots, penalty._term(tracking), penalty._term(measuring)))
        return parts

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
            fresh = Batch(group, [TermSites(part.kind, part.term, []) for part, _ in pairs], [])
            batch = batches.setdefault((group, terms, _placement(pairs[0][1].tensor)), fresh)
            batch.tensors.append(pairs[0][1].tensor)
            for run, (_, site) in zip(batch.runs, pairs, strict=True):
                run.sites.append(site)
        return list(batches.values())

    @property
    def kinds(self) -> str:
        return " + ".join(part.kind for part in self.parts)

    def channel_groups(self) -> list[Groups]:
        return [part.term.joint_prox.groups() for part in self.parts if part.term.joint_prox]

    def given_strengths(self) -> list[float] | None:
        """Each part's λ before any schedule, or None if the plan is out of date."""
        factors, summands = zip(*self.penalty._summands(), strict=True)
        if list(summands) != self.summands or _contents(self._optimizer) != self._contents:
            return None
        if self._modules and _members(self._modules) != self._members:
            return None
        for container, name, parameter in self._places:
            if container.get(name) is not parameter:
                return None
        for tensor, device, dtype in self._placements:
            if tensor.device != device or tensor.dtype != dtype:
                return None
        return [factor * penalty._strength for factor, penalty in zip(factors, summands, strict=True)]

    def renewed(self) -> "Plan":
        return Plan(self.penalty, self.model, self._optimizer, self._compile, self._estimates)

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

    def omegas(self) -> list[float]:
        with outside_autograd(), full_precision(self.parameters[0].device):
            return [omega(part).item() for part in self.parts]

    def sparsity(self) -> float:
        """With a prox over channels, it counts those, or their MACs."""
        with outside_autograd():
            if not (groups := self.channel_groups()):
                return share_of_zeros(self.weights())
            return sum(g.tally.of(g.magnitudes == 0) for g in groups) / sum(g.tally.total for g in groups)

    def metrics(self, strengths: list[float]) -> dict[str, float]:
        values = {"sparsity": self.sparsity()}
        for name, strength, value in zip(self.names, strengths, self.omegas(), strict=True):
            values |= {f"{name}/value": strength * value, f"{name}/strength": strength}
        with outside_autograd():
            for part in self.parts:
                if part.measuring.layer_norms and part.slots:
                    norms = on_the_host(part.measuring.layer_norms([slot.site() for slot in part.slots]))
                    for slot, norm in zip(part.slots, norms, strict=True):
                        values[f"{part.name}/norm/{slot.name}"] = norm.item()
        return values

    def estimates_state(self) -> dict[str, Kept]:
        return {name: _snapshot(self._estimates.get(part, {})) for name, part in _by_name(self.penalty)}

    def load_estimates(self, state: StoredState) -> None:
        for name, part in _by_name(self.penalty):
            self._estimates[part] = _snapshot(state.get(name, {}))


def _by_name(penalty: Penalty) -> list[tuple[str, Penalty]]:
    return [(name, part) for name, part in penalty.named_modules() if isinstance(part, Penalty)]


def _snapshot(kept: Kept) -> Kept:
    return {name: {key: tensor.clone() for key, tensor in state.items()} for name, state in kept.items()}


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
    return [id(member) for m in modules for member in (*m._modules.values(), *m._parameters.values())]


def _placement(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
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
