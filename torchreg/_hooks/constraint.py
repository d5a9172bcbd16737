"""`constrain`: a projection after every optimizer step."""

from typing import Any

import torch
from torch.optim import Optimizer

from .._checks import check_choice, check_number
from .._models import Model
from .._penalty import Penalty
from .._tensors import is_half, local, widen
from .handle import Handle, check_penalty
from .plan import Plan, is_weight_sum
from .residuals import write_towards_zero


def constrain(
    penalty: Penalty, model: Model, optimizer: Optimizer, *, bound: float, per: str = "model"
) -> Handle:
    """Keeps `penalty(model) ≤ bound`, from now on and after every `optimizer.step()`.

    Args:
        per: What the bound applies to: the whole "model", each "layer", or each "unit" (neuron or filter).

    >>> import torchreg
    >>> w = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> handle = constrain(torchreg.L2(), w, torch.optim.SGD([w]), bound=1.0)
    >>> w.data
    tensor([0.6000, 0.8000])
    """
    return Constraint(penalty, model, optimizer, bound, per)


def check_options(penalty: Penalty, bound: float, per: str) -> None:
    check_penalty(penalty)
    check_number("bound", bound, positive=True)
    check_choice("per", per, ("model", "layer", "unit"))
    scopes = _scopes(penalty)
    # A model of one weight is one layer, so that case waits for the model.
    if per not in scopes and not (per == "model" and scopes):
        raise _no_projection(penalty, per)


def _scopes(penalty: Any) -> tuple[str, ...]:
    return penalty._scopes() if is_weight_sum(penalty) else ()


def _no_projection(penalty: Penalty, per: str) -> ValueError:
    others = "".join(f'per="{scope}", or ' for scope in _scopes(penalty))
    return ValueError(
        f'{type(penalty).__name__} has no projection for per="{per}". Use {others}'
        "attach(..., schedule=torchreg.schedules.Budget(omega)), which finds the λ that meets a budget."
    )


class Constraint(Handle):
    def __init__(self, penalty: Penalty, model: Model, optimizer: Optimizer, bound: float, per: str) -> None:
        check_options(penalty, bound, per)
        self._bound, self._per = float(bound), per
        super().__init__(penalty, model, optimizer, "constraint")
        self._project()
        self._dispatcher.add(self)

    def _adopt(self, plan: Plan) -> None:
        plan.refuse_computed("constrain", "Use attach(..., schedule=torchreg.schedules.Budget(omega))")
        if self._per not in _scopes(self._penalty) and len(plan.slots[0]) > 1:
            raise _no_projection(self._penalty, self._per)

    @torch.no_grad()
    def _project(self) -> None:
        penalty: Any = self._penalty
        weights = self._plan.weights()
        if not (weights and penalty.strength):
            return
        per = self._per if self._per in _scopes(penalty) else "layer"
        for together in [weights] if per == "model" else [[weight] for weight in weights]:
            exact = [weight._replace(tensor=widen(weight.tensor)) for weight in together]
            penalty._project(self._model, exact, self._bound / penalty.strength, per)
            for weight, projected in zip(together, exact, strict=True):
                if is_half(weight.tensor):
                    write_towards_zero(local(weight.tensor), local(projected.tensor))
