"""How far low-rank adapters have moved their layers."""

from functools import partial
from itertools import chain
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._core.model.adapters import Adapter, adapters_by_layer
from .._core.model.selection import Catalogue
from .._core.model.sites import Sites
from .._core.model.wrappers import Model, Resolved, as_model
from .._core.tensors import add_up, full_precision, gather, local, shard_like, upcast
from .._core.terms.memory import Kept
from .._core.terms.term import Term
from .base import Penalty, Use

Factors = dict[str, Tensor]

_UNKNOWN = "unknown"  # marks a start that only stands in until a state is loaded
# By layer and adapter, so that every instance measures from the same start.
_starts: WeakKeyDictionary[nn.Module, dict[str, Factors]] = WeakKeyDictionary()


class LoRANorm(Penalty):
    """λ·Σ‖W − W₀‖²_F over PEFT's LoRA layers: how far their effective weights have moved in training.

    W₀ is the pretrained weight. With PiSSA, OLoRA and other starts that rewrite it, W₀ is the effective
    weight when a LoRANorm first sees the layer, and a handle's state keeps it. But for DoRA, no full matrix
    is formed. A layer counts if one of its factors is selected, and a disabled adapter counts 0.

    Raises:
        ValueError: When called: the model has no selected LoRA adapter, or a variant that is not known, or
            such a start that has trained before a LoRANorm saw it.
    """

    _needs_model = True

    def omega(self, model: Model) -> Tensor:
        model = as_model(model)
        return add_up([_distance(adapters, self._memory.lent) for adapters in self._layers(model)])

    def _layers(self, model: Resolved) -> list[list[Adapter]]:
        selected = {p for slot in self._slots(model, Catalogue(model)) for p in slot.parameters.values()}
        layers = [
            [adapter for adapter in adapters if not selected.isdisjoint(adapter.factors().values())]
            for adapters in (adapters_by_layer(model) if isinstance(model, nn.Module) else ())
        ]
        if not any(layers):
            raise ValueError(
                "LoRANorm found no LoRA adapter. Pass the model that peft.get_peft_model returned, and check "
                "include and exclude."
            )
        return list(filter(None, layers))

    def _check(self, model: Resolved) -> None:
        self._layers(model)

    def _term(self, use: Use) -> Term:
        if use.estimation is not None and isinstance(use.model, nn.Module):
            for adapter in chain(*self._layers(use.model)):
                _start(adapter, use.estimation(self).kept, is_used=False)

        def project(together: bool, sites: Sites, bound: float) -> None:
            layers, kept = self._layers(use.model), use.estimation(self).kept if use.estimation else None
            for scope in [layers] if together else [[adapters] for adapters in layers]:
                _project(scope, kept, bound)

        projections = {"model": partial(project, True), "layer": partial(project, False)}
        return super()._term(use)._replace(projections=projections)


def _start(adapter: Adapter, kept: Kept | None, is_used: bool = True) -> Factors | None:
    """`kept` is a hook's state, which has the last word once it is loaded, and has until the first step."""
    if not adapter.has_a_start:
        return None
    starts, factors = _starts.setdefault(adapter.layer, {}), adapter.factors()
    start = (kept or {}).get(adapter.key)
    if start is None or _UNKNOWN in start:
        start = starts.get(adapter.name) or start
    if start is None:
        with torch.inference_mode(False):
            start = {name: gather(factor.detach()).clone() for name, factor in factors.items()}
            start |= {_UNKNOWN: torch.ones(())} if _has_trained(start) else {}
    start = {name: tensor.to(factors["A"].device) for name, tensor in start.items()}
    if kept is not None:
        kept[adapter.key] = start
    if _UNKNOWN not in start:
        starts[adapter.name] = start
    elif kept is None or (
        is_used and (torch.is_grad_enabled() or not gather(factors["B"]).equal(start["B"]))
    ):
        raise ValueError(
            f"The {adapter.initialisation} adapter has trained already, so LoRANorm cannot tell where it "
            "began. Call the penalty once before loading the checkpoint, or attach it and load the "
            "handle's state."
        )
    return start


def _has_trained(start: Factors) -> bool:
    """These starts come from a decomposition, so B's columns are orthogonal at first."""
    columns = nn.functional.normalize(upcast(start["B"]).flatten(1), dim=0)
    return bool((columns.T @ columns).triu(1).abs().max() > max(1e-3, 4 * torch.finfo(start["B"].dtype).eps))


def _distance(adapters: list[Adapter], kept: Kept | None) -> Tensor:
    """The squared distance of one layer."""
    like = adapters[0].factors()["A"]
    if getattr(adapters[0].layer, "disable_adapters", False):
        return upcast(like.new_zeros(()))
    with full_precision(like.device):
        if (magnitude := adapters[0].magnitude()) is not None:
            direction = _merged(adapters[0], adapters[0].factors())
            lengths = upcast(gather(magnitude)).reshape(-1, 1)
            weight = direction * lengths / direction.norm(dim=1, keepdim=True)
            return (weight - _merged(adapters[0], _start(adapters[0], kept))).square().sum()
        ups, downs = zip(*(pair for adapter in adapters for pair in _move(adapter, kept)), strict=True)
        up, down = torch.cat(ups, 2), torch.cat(downs, 1)
        return ((up.mT @ up) * (down @ down.mT)).sum()


def _merged(adapter: Adapter, factors: Factors | None) -> Tensor:
    return adapter.frozen() + (torch.bmm(*adapter.matrices(factors))[0] if factors else 0)


def _move(adapter: Adapter, kept: Kept | None) -> list[tuple[Tensor, Tensor]]:
    """B·A − B₀·A₀ as (B − B₀)·A + B₀·(A − A₀), in which nothing large cancels."""
    up, down = adapter.matrices(adapter.factors())
    if (start := _start(adapter, kept)) is None:
        return [(up, down)]
    first_up, first_down = adapter.matrices(start)
    return [(up - first_up, down), (first_up, down - first_down)]


def _project(layers: list[list[Adapter]], kept: Kept | None, bound: float) -> None:
    """Keeps the same share of every move. One round finds it, but for rounding, DoRA or a start."""
    share = 1.0
    moves: list[tuple[Tensor, Tensor, Tensor]] = []
    for attempt in range(20):
        omega = add_up([_distance(adapters, kept) for adapters in layers]).item()
        if not omega > bound * (1 + 1e-6) and (not 0 < attempt < 8 or not 0 < omega < 0.99 * bound):
            return
        if not moves:
            pairs = [pair for each in chain(*layers) for pair in _origins(each, _start(each, kept))]
            moves = [(local(p), shard_like(origin.to(p.dtype), p), local(p).clone()) for p, origin in pairs]
        share = min(share * (bound / omega) ** 0.5 * (1 - 1e-6 * (2**attempt - 1)), 1.0)
        for parameter, origin, moved in moves:
            parameter.copy_(origin.lerp(moved, share))


def _origins(adapter: Adapter, start: Factors | None) -> list[tuple[Tensor, Tensor]]:
    """Parameters, each with the value at which the layer has not moved."""
    trained = {name: factor for name, factor in adapter.factors().items() if factor.requires_grad}
    if start is None:
        origins = [(factor, torch.zeros_like(gather(factor))) for factor in list(trained.values())[:1]]
    else:
        origins = [(factor, start[name]) for name, factor in trained.items()]
    if (magnitude := adapter.magnitude()) is not None:
        origins.append((magnitude, _merged(adapter, start).norm(dim=1).view(magnitude.shape)))
    return origins
