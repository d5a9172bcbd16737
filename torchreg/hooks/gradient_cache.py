"""`every=`: gradients that are taken every so many steps, and used again in between."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Self

from torch import Tensor

from .._core.stored import owner_of
from .._core.tensors import gather, is_sharded, local, shard_like
from .plan import Part, Plan


class GradientCache:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._gradients: dict[str, dict[str, Tensor]] = {}  # by the part's name, then by the parameter's
        self._taken_at: int | None = None

    def due(self, step: int) -> list[Part]:
        parts = [part for part in self._plan.parts if part.term.every > 1 and step != self._taken_at]
        return [part for part in parts if step % part.term.every == 0 or part.name not in self._gradients]

    def refresh(self, step: int) -> None:
        for part in self.due(step):
            gradients = self._gradients[part.name] = {}
            for parameters, found in self._plan.unit_gradients(part, part.term):
                gradients.update(zip((self._plan.name_of[id(p)] for p in parameters), found, strict=True))
        self._taken_at = step

    def of(self, part: Part) -> list[tuple[int, list[Tensor], list[Tensor]]]:
        """For each parameter group: its number, its parameters, and ∇Ω for their shards."""
        by_group: dict[int, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for name, gradient in self._gradients[part.name].items():
            parameters, gradients = by_group[self._plan.group_of[id(parameter := self._plan.named[name])]]
            parameters.append(parameter)
            gradients.append(local(gradient))
        return [(group, *lists) for group, lists in by_group.items()]

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        return {
            part: {name: gather(gradient).clone() for name, gradient in gradients.items()}
            for part, gradients in self._gradients.items()
        }

    @classmethod
    def loaded(cls, state: Mapping[str, Mapping[str, Tensor]], plan: Plan) -> Self:
        """Raises if the state does not fit the plan."""
        loaded = cls(plan)
        for part, gradients in state.items():
            loaded._gradients[part] = {
                name: _like(owner_of(name, gradient, plan.named), gradient)
                for name, gradient in gradients.items()
            }
        return loaded


def _like(parameter: Tensor, full: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return full.to(parameter.device, copy=True)
    sharded = parameter.detach().to(full.dtype, copy=True)
    local(sharded).copy_(shard_like(full.to(parameter.device), parameter))
    return sharded
