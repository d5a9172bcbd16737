"""Gradients that are taken every so many steps, and applied in between too."""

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
        places = {id(parameter): str(place) for place, parameter in enumerate(plan.parameters)}
        for part in plan.parts:
            if self._is_due(part.name, part.term.every, step):
                gradients = self._gradients[part.name] = {}
                for parameters, found in plan.unit_gradients(part, part.term):
                    gradients.update(zip((places[id(p)] for p in parameters), found, strict=True))

    def of(self, plan: Plan, name: str) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with ∇Ω for its shard."""
        return [(plan.parameters[int(place)], local(held)) for place, held in self._gradients[name].items()]

    def state_dict(self) -> State:
        return {
            name: {k: whole(v).clone() for k, v in held.items()} for name, held in self._gradients.items()
        }

    @classmethod
    def loaded(cls, state: Mapping[str, Mapping[str, Tensor]], plan: Plan) -> "Held":
        """Raises if the state does not fit the plan."""
        loaded = cls()
        for name, gradients in state.items():
            for place, gradient in gradients.items():
                if int(place) >= len(plan.parameters) or plan.parameters[int(place)].shape != gradient.shape:
                    raise ValueError(
                        f"This state holds a gradient of {name} for another model. Start without it."
                    )
            loaded._gradients[name] = {k: _like(plan.parameters[int(k)], v) for k, v in gradients.items()}
        return loaded


def _like(parameter: Tensor, full: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return full.to(parameter.device, copy=True)
    sharded = parameter.detach().to(full.dtype, copy=True)
    local(sharded).copy_(shard_like(full.to(parameter.device), parameter))
    return sharded
