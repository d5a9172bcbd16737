"""The warning that a penalty has zeroed a layer, or shrunk a model until it ignores its input."""

import warnings
from collections import defaultdict

import torch
from torch import nn

from .._core.kernels.device import Deferred, is_capturing
from .._core.model.sites import Site
from .._core.model.slots import is_normalisation
from .._core.model.wrappers import Resolved
from .._core.tensors import is_sharded, local
from .plan import Plan

_EVERY = 25  # steps between looks
_EARLY_STEPS = (1, 2, 4, 8, 16)  # a proximal step can zero a layer at once
_ONE_LAYER, _ALL_LAYERS = 0.02, 0.1  # shares of the largest norm that a layer has had
_SMALLEST_SHARD = 256  # a smaller shard can be all zero in a healthy sparse layer


class CollapseMonitor:
    """Follows the layers' norms, and warns once. It reads them a step late, so no accelerator waits."""

    def __init__(self, model: Resolved, advice: str) -> None:
        self._advice = advice
        self._model, self._steps, self._has_warned = model, 0, False
        self._norms: dict[str, float] = {}
        self._largest: dict[str, float] = defaultdict(float)  # not the first: a LoRA factor starts at 0
        self._pending: list[tuple[list[str], Deferred]] = []

    def adopt(self, plan: Plan, shrunk: set[int]) -> None:
        """`shrunk` has the ids of the weights that get a proximal step."""
        slots = [slot for part in plan.parts for slot in part.slots if not slot.computed]
        sites = [site for slot in slots if _is_watched(site := slot.site())]
        by_site = {id(tensor) for batch in plan.batches for tensor in batch.tensors}
        telling = self._whose_scale_matters()
        self._plan = plan
        self._can_vanish = {site.name for site in sites if id(site.tensor) in shrunk & by_site}
        self._can_flatten = {site.name for site in sites if id(site.tensor) in telling}
        self._alike: dict[object, dict[str, Site]] = defaultdict(dict)
        for site in sites:
            if site.name in self._can_vanish or site.name in self._can_flatten:
                self._alike[site.tensor.device, site.tensor.dtype][site.name] = site
        self._look()

    def _whose_scale_matters(self) -> set[int]:
        """Normalisation undoes a weight's scale, so in a model that has any, only the last weight tells."""
        if not isinstance(self._model, nn.Module):
            return set()
        matrices = [id(p) for p in self._model.parameters() if p.ndim > 1]
        return set(matrices[-1:] if any(map(is_normalisation, self._model.modules())) else matrices)

    def after_step(self) -> None:
        self._steps += 1
        if self._pending:
            self._report()
        if self._steps % _EVERY == 0 or (self._can_vanish and self._steps in _EARLY_STEPS):
            self._look()

    def finish(self) -> None:
        self._look()
        self._report()

    def _is_silent(self) -> bool:
        return self._has_warned or is_capturing(self._plan.parameters[0])

    @torch.no_grad()
    def _look(self) -> None:
        for sites in () if self._is_silent() else self._alike.values():
            norms = torch._foreach_norm([local(site.tensor) for site in sites.values()])
            self._pending.append((list(sites), Deferred(torch.stack(norms))))

    def _report(self) -> None:
        if not self._pending or self._is_silent():
            return
        while self._pending:
            names, norms = self._pending.pop(0)
            for name, norm in zip(names, norms.read(), strict=True):
                self._norms[name], self._largest[name] = norm, max(self._largest[name], norm)
        shares = {name: self._norms[name] / largest for name, largest in self._largest.items() if largest}
        if message := self._zeroed(shares) or self._flattened(shares):
            self._has_warned = True
            warnings.warn(message, stacklevel=2)

    def _zeroed(self, shares: dict[str, float]) -> str | None:
        name = next((name for name, share in shares.items() if share == 0 and name in self._can_vanish), None)
        return name and (
            f"The proximal step has zeroed all of {name!r}, and no signal passes a zero layer. Lower the "
            "strength, or warm it up with schedule=torchreg.schedules.Linear(0, 1, steps=100). Gradient "
            "clipping also makes a proximal penalty stronger."
        )

    def _flattened(self, shares: dict[str, float]) -> str | None:
        shares = {name: share for name, share in shares.items() if name in self._can_flatten}
        if not (shares and any(self._plan.strengths)) or (self._steps < _EVERY and self._can_vanish):
            return None
        name, least = min(shares.items(), key=lambda item: item[1])
        if least < _ONE_LAYER or (len(shares) > 1 and max(shares.values()) < _ALL_LAYERS):
            return (
                f"{self._plan.kinds} has flattened the model: {name!r} is down to {least:.1%} of its norm, "
                f"so the output hardly depends on the input. {self._advice}"
            )
        return None


def _is_watched(weight: Site) -> bool:
    smallest = _SMALLEST_SHARD if is_sharded(weight.tensor) else 1
    return "bias" not in weight.name.rpartition(".")[2] and local(weight.tensor).numel() >= smallest
