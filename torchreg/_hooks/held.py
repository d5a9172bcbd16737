"""Gradients that are taken every so many steps, and applied in between too."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from .._tensors import is_sharded, local, shard_like, whole
from .plan import Plan

State = dict[str, dict[str, Tensor]]


class Held:
    def __init__(self) -> None:
        self._gradients: State = {}  # by the part's name, then by the parameter's place in the plan
        self._taken_at: int | None = None

    def is_due(self, plan: Plan, step: int) -> bool:
        return step != self._taken_at and any(
            self._is_due(part.name, part.term.every, step) for part in plan.parts
        )

    def _is_due(self, name: str, every: int, step: int) -> bool:
        return every > 1 and (step % every == 0 or name not in self._gradients)

    def refresh(self, plan: Plan, step: int) -> None:
        self._taken_at = step
        for part in plan.parts:
            if self._is_due(part.name, part.term.every, step):
                gradients = self._gradients[part.name] = {}
                for parameters, found in plan.unit_gradients(part, part.term):
                    gradients.update(zip((str(plan.place_of[id(p)]) for p in parameters), found, strict=True))

    def of(self, plan: Plan, name: str) -> list[tuple[int, list[Tensor], list[Tensor]]]:
        """For each parameter group: its number, its parameters, and ∇Ω for their shards."""
        by_group: dict[int, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for place, held in self._gradients[name].items():
            parameters, gradients = by_group[plan.group_of[id(parameter := plan.parameters[int(place)])]]
            parameters.append(parameter)
            gradients.append(local(held))
        return [(group, *lists) for group, lists in by_group.items()]

    def state_dict(self) -> State:
        return {
            name: {k: whole(v).clone() for k, v in held.items()} for name, held in self._gradients.items()
        }

    @classmethod
    def loaded(cls, state: Mapping[str, Mapping[str, Tensor]], plan: Plan) -> "Held":
        """Raises if the state does not fit the plan."""
        loaded = cls()
        for name, gradients in state.items():
            loaded._gradients[name] = {
                place: _like(plan.parameter_at(place, gradient, f"a gradient of {name} for"), gradient)
                for place, gradient in gradients.items()
            }
        return loaded


def _like(parameter: Tensor, full: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return full.to(parameter.device, copy=True)
    sharded = parameter.detach().to(full.dtype, copy=True)
    local(sharded).copy_(shard_like(full.to(parameter.device), parameter))
    return sharded
