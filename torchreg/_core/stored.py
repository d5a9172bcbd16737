"""A handle's stored tensors belong to parameters by name. Format 1 had their positions."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from .checks import StoredState
from .model.wrappers import Resolved, parameters_by_name
from .tensors import gather

FORMAT = 2


def owner_of(name: str, stored: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
    """The parameter that a state's tensor belongs to. Raises if the model has none that fits."""
    parameter = parameters.get(name)
    if parameter is None or parameter.shape != stored.shape:
        found = "has no such parameter" if parameter is None else f"has {tuple(parameter.shape)}"
        raise ValueError(
            f"This state has {name!r} in the shape {tuple(stored.shape)}, but the model {found}, so it is "
            "of another model. Load it with the model that saved it, or start without it."
        )
    return parameter


def upgraded(state: StoredState, model: Resolved, optimizer: Optimizer) -> StoredState:
    if state["format"] == FORMAT:
        return state
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    parameters = {name: p for name, p in parameters_by_name(model).items() if id(p) in stepped}
    names = {str(position): name for position, name in enumerate(parameters)}

    def name_at(position: str) -> str:
        return names.get(position, f"parameter {position}")

    new = dict(state, format=FORMAT)
    if "residuals" in state:
        new["residuals"] = {
            f"#{name_at(key[1:])}" if key.startswith("#") else key: residual
            for key, residual in state["residuals"].items()
        }
    if "held" in state:
        new["held"] = {
            term: {name_at(position): gradient for position, gradient in gradients.items()}
            for term, gradients in state["held"].items()
        }
    if "zeros" in state:
        new["zeros"] = {_masked(name_at(at), mask, parameters): mask for at, mask in state["zeros"].items()}
    return new


def _masked(name: str, mask: Tensor, parameters: Mapping[str, Tensor]) -> str:
    """A mask's position went stale when a parameter group was added. The weights' own zeros tell better."""
    alike = {other: gather(p.detach()) for other, p in parameters.items() if p.shape == mask.shape}
    fitting = [other for other, p in alike.items() if not p[mask.to(p.device)].any()]
    return fitting[0] if len(fitting) == 1 else name
