"""All that opens what an earlier release stored: states of handles and of `Auto`, and pickles."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .checks import StoredState, check_state
from .model.wrappers import Resolved, parameters_by_name
from .tensors import gather, parameters_of

FORMAT = 2  # of a handle's state
AUTO_FORMAT = 4
CALLBACK_FORMAT = 1
CURVES_FORMAT = 1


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
    """A handle's tensors belong to parameters by name. Format 1 had their positions."""
    if "needs" in state:  # up to release 0.3, these lay beside the controller's state
        rounds = {"needs": state["needs"], "has_landed": not state["factor"]}
        state = {**state, "controller": {**state["controller"], **rounds}}
    if state["format"] == FORMAT:
        return state
    stepped = {id(p) for p in parameters_of(optimizer)}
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


def upgraded_auto(state: StoredState) -> StoredState:
    """Format 1 had another rule, format 2 no checks, and format 3 no trail. Such a run goes on from its λ."""
    if state.get("format") == 1:
        check_state("Auto", state, 1, ("searches", "loss_scale", "rounds", "position"))
        terms = {
            name: dict.fromkeys(("strength", "first"), old["strength"])
            for name, old in state["searches"].items()
        }
        began = 0 if any(term["strength"] for term in terms.values()) else None
        fresh = {"history": [], "next_probe": 0, "failures": 0}
        state = {**fresh, **state, "terms": terms, "overfit_at": began, "format": 2}
    if state.get("format") == 2:
        state = {**state, "checks": [], "batch_size": None, "format": 3}
        state |= {"is_training_at_fault": False, "is_shifted": False}
    if state.get("format") == 3:
        check_state("Auto", state, 3, ("terms", "overfit_at"))
        trail = {
            name: [[state["overfit_at"] or 0, term["strength"]]] for name, term in state["terms"].items()
        }
        state = {**state, "trail": trail, "is_training_averaged": False, "format": 4}
    return state


# By class, the attributes that older pickles lack.
_LATER_ATTRIBUTES: dict[str, dict[str, object]] = {
    "SpectralNorm": {"every": 1},
    "Lipschitz": {"every": 1},
    "GroupLasso": {"groups": None},
    "ChannelLasso": {"example_inputs": None, "multiple": 1},
    "L2SP": {"_importance": None},
    "GradientPenalty": {"outputs": "each", "_keeps_the_mode": False},
    "TargetSparsity": {"hold": False, "steps": None},
    "Regularizing": {"cautious": False, "loss": None},
    "Regularize": {"outputs": None, "per": "example"},
    "Drawing": {"train": None},
    "Detached": {"_report": []},
}


class Unpickled:
    """Fills in what an older pickle lacks."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for cls in type(self).__mro__:
            state = _LATER_ATTRIBUTES.get(cls.__name__, {}) | state
        getattr(super(), "__setstate__", vars(self).update)(state)


_PENALTIES = (
    "base box certified channels features gradient group lipschitz lora matrix mcp nm prior reference "
    "shrinkage spectral"
)
# The modules that older pickles name, and where their classes are now.
_MOVED = {
    "_selection": "_core.model.selection",
    "_model.selection": "_core.model.selection",
    "_memory": "_core.terms.memory",
    "_terms.memory": "_core.terms.memory",
    "_penalty": "penalties.base",
    "_hooks.handle": "_core.handle",
    "hooks.handle": "_core.handle",
    "_measure": "measure",
    "schedules._auto": "auto.controller",
    **{f"schedules._{name}": f"schedules.{name}" for name in ("feedback", "ramps", "sparsity")},
    **{f"_penalties.{name}": f"penalties.{name}" for name in _PENALTIES.split()},
}


def _moved_class(module: str, name: str) -> object:
    if name.startswith("__"):  # tools that scan sys.modules must not set off an import
        raise AttributeError(name)
    return getattr(import_module(f"torchreg.{module}"), name)


for _old, _new in _MOVED.items():
    _alias = sys.modules[f"torchreg.{_old}"] = ModuleType(f"torchreg.{_old}")
    vars(_alias)["__getattr__"] = partial(_moved_class, _new)
