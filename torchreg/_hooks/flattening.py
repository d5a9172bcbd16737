"""The warning that a penalty has shrunk a model until it ignores its input."""

import warnings
from collections import defaultdict

import torch
from torch import nn

from .._model.sites import Site
from .._model.slots import is_normalisation
from .._model.wrappers import Resolved
from .._tensors import local
from .collapse import is_watched
from .deferred import Deferred
from .plan import Plan

_EVERY = 25  # steps between looks
_ONE_LAYER, _ALL_LAYERS = 0.02, 0.1  # shares of the largest norm that a layer has had


class FlatWatch:
    def __init__(self, model: Resolved) -> None:
        self._model, self._steps = model, 0
        self._is_done = not isinstance(model, nn.Module)
        self._largest: dict[str, float] = defaultdict(float)
        self._pending: list[tuple[list[str], Deferred]] = []
        self._shares: dict[str, float] = {}
        self._plan: Plan | None = None
        self._watched: list[list[Site]] = []

    def after_step(self, plan: Plan, silent: bool) -> None:
        self._steps += 1
        if self._steps % _EVERY == 0:
            self.look(plan)
        elif self._pending:  # a step later, the norms have arrived from an accelerator
            self._report(plan, silent)

    def finish(self, plan: Plan, silent: bool) -> None:
        self.look(plan)
        self._report(plan, silent)

    @torch.no_grad()
    def look(self, plan: Plan) -> None:
        if self._is_done:
            return
        if plan is not self._plan:
            self._plan, self._watched = plan, self._whose_scale_matters(plan)
        for sites in self._watched:
            norms = torch._foreach_norm([local(site.tensor) for site in sites])
            self._pending.append(([site.name for site in sites], Deferred(torch.stack(norms))))

    def _whose_scale_matters(self, plan: Plan) -> list[list[Site]]:
        """Normalisation undoes a weight's scale, so in a model that has any, only the last weight tells."""
        assert isinstance(self._model, nn.Module)
        matrices = [p for p in self._model.parameters() if p.ndim > 1]
        if any(map(is_normalisation, self._model.modules())):
            matrices = matrices[-1:]
        wanted = set(map(id, matrices))
        sites = {slot.name: slot.site() for part in plan.parts for slot in part.slots if not slot.computed}
        alike = defaultdict(list)
        for site in sites.values():
            if id(site.tensor) in wanted and is_watched(site):
                alike[site.tensor.device, site.tensor.dtype].append(site)
        return list(alike.values())

    def _report(self, plan: Plan, silent: bool) -> None:
        while self._pending:
            names, norms = self._pending.pop(0)
            for name, norm in zip(names, norms.read(), strict=True):
                self._largest[name] = max(self._largest[name], norm)
                if self._largest[name]:
                    self._shares[name] = norm / self._largest[name]
        if self._is_done or silent or not (self._shares and any(plan.strengths)):
            return
        name, share = min(self._shares.items(), key=lambda item: item[1])
        if share < _ONE_LAYER or (len(self._shares) > 1 and max(self._shares.values()) < _ALL_LAYERS):
            self._is_done = True
            warnings.warn(
                f"{' + '.join(part.kind for part in plan.parts)} has flattened the model: {name!r} is down "
                f"to {share:.1%} of its norm, so the output hardly depends on the input. Lower the "
                "strength, or let schedule=torchreg.schedules.Auto(...) find it.",
                stacklevel=2,
            )
