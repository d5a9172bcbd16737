"""An arm's YAML, turned into a callback and a tuning knob."""

import copy
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

import torchreg
from torchreg.lightning import Constrain, KeepBest, Regularize
from torchreg.schedules import Auto, Budget, Controller, TargetSparsity

from ..config import unknown_key
from ..errors import UserError
from ..results.store import OUTPUTS
from .specs import Spec, classes_in, expanded, loaded, parser_for, prefixed, required, resolved

_KEYS = {
    Regularize: ("penalty", "mode", "schedule", "precondition", "compile", "cautious"),
    Constrain: ("penalty", "bound", "per", "equal"),
}
# Left out where they have their default, so that older folders still match.
_ADDED_AFTER_FORMAT_1: Spec = dict.fromkeys(["stacked", "importance", "steps", "groups", "example_inputs"])
_ADDED_AFTER_FORMAT_1 |= {"equal": False, "hold": False, "cautious": False, "every": 1, "multiple": 1}
_NAME = re.compile(r"\w[\w.+=-]{0,63}")
_RESERVED = ("tuning", "results.json", *OUTPUTS)
_RIVALS = {"label_smoothing": 0.1, "dropout": 0.2, "keep_best": None}  # with where --tune begins
# The middle of the first five strengths that --tune tries, two decades in all.
_TYPICAL: dict[type, float] = {
    **dict.fromkeys([torchreg.L1, torchreg.ElasticNet, torchreg.GroupLasso, torchreg.MCP], 1e-3),
    **dict.fromkeys([torchreg.L2, torchreg.L2SP], 3.2e-3),
    **dict.fromkeys([torchreg.Nuclear, torchreg.Orthogonal], 1e-2),
    torchreg.SpectralNorm: 3.2e-2,
}


def _rival(arm: str, key: str, value: Any) -> bool | float:
    if key == "keep_best" and isinstance(value, bool):
        return value
    with suppress(TypeError, ValueError):
        if key != "keep_best" and 0 <= float(value) < 1:
            return float(value)
    wanted = "true or false" if key == "keep_best" else "a share from 0 to below 1"
    raise UserError(f"In the arm {arm!r}, {key} is {value!r}. Give {wanted}.")


@dataclass(frozen=True)
class Arm:
    """This one has no penalty. Any arm may have rivals of a penalty, such as dropout."""

    name: str
    spec: Spec  # plain data with every default spelled out; empty for plain training
    reads_the_graph = chooses = is_auto = is_weight_decay = has_a_goal = False
    strength = 0.0

    @staticmethod
    def of(name: str, spec: Spec) -> "Arm":
        kind = Arm if "penalty" not in spec else TheLine if spec["penalty"] == "auto" else Penalised
        return kind(name, spec)

    @staticmethod
    def parse(name: str, written: Any, input_shape: tuple[int, ...]) -> "Arm":
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or name.lower() in _RESERVED:
            raise UserError(
                f"The arm name {name!r} cannot be its folder's name. Use up to 64 letters, digits and . _ + "
                f"= -, in quotes if it looks like a number, and none of {', '.join(_RESERVED)}."
            )
        if not isinstance(written, dict | None):
            raise UserError(f"The arm {name!r} must be a mapping, such as {{penalty: {{class_path: L2}}}}.")
        rivals = {key: _rival(name, key, value) for key, value in (written or {}).items() if key in _RIVALS}
        rest = {key: value for key, value in (written or {}).items() if key not in _RIVALS}
        if rest not in ({}, {"penalty": "auto"}):
            rest = Penalised.spelled_out(name, rest, input_shape)
        return Arm.of(name, rest | rivals)

    @property
    def keeps_best(self) -> bool:
        return self.spec.get("keep_best", self.chooses)

    def callback(self, model: nn.Module, prefix: str = "") -> Regularize | Constrain | KeepBest | None:
        """`prefix` is the model's name within the LightningModule."""
        return KeepBest(verbose=False) if self.keeps_best else None

    def with_auto(self, input_shape: tuple[int, ...], is_default: bool) -> "Arm":
        return self

    @property
    def knob(self) -> str | None:
        """What --tune searches."""
        return next((key for key in self.spec if _RIVALS.get(key)), None)

    @property
    def first_guess(self) -> float:
        return _RIVALS[str(self.knob)] or 1.0

    def tuned(self, value: float) -> "Arm":
        return Arm.of(self.name, self.spec | {str(self.knob): value})


class TheLine(Arm):
    """`regularize`, which chooses."""

    chooses = is_auto = True

    def callback(self, model: nn.Module, prefix: str = "") -> Regularize:
        return Regularize(keep_best=self.keeps_best, verbose=False)


class Penalised(Arm):
    @staticmethod
    def spelled_out(name: str, written: Spec, input_shape: tuple[int, ...]) -> Spec:
        kind = Constrain if "bound" in written or "per" in written else Regularize
        for key in written.keys() - set(_KEYS[kind]):
            others = () if kind is Constrain else ("bound", "per", *_RIVALS)
            raise unknown_key(key, f"the arm {name!r}", [*_KEYS[kind], *others])
        if written.get("penalty") in (None, "auto"):
            raise UserError(f"The arm {name!r} needs a penalty such as L2, or `penalty: auto` alone.")
        spec = written | {key: expanded(written[key]) for key in ("penalty", "schedule") if key in written}
        offered = {"input_shape": list(input_shape), "reference": {}}
        for part in classes_in(spec):
            needed = {key: offered[key] for key in required(part["class_path"]) if key in offered}
            part["init_args"] = needed | (part.get("init_args") or {})
        try:
            parser = parser_for(kind)
            spelled_out = json.loads(parser.dump(parser.parse_object(spec), format="json"))
        except UserError as error:
            raise UserError(f"In the arm {name!r}: {error}") from None
        ours = [part for part in classes_in(spelled_out) if part["class_path"].startswith("torchreg.")]
        inner = [part.get("init_args", {}) for part in ours if resolved(part["class_path"]) is not Auto]
        for arguments in [spelled_out, *inner]:
            for key in arguments.keys() & _ADDED_AFTER_FORMAT_1.keys():
                if arguments[key] == _ADDED_AFTER_FORMAT_1[key]:
                    del arguments[key]
        return spelled_out

    @property
    def kind(self) -> type:
        return Constrain if "bound" in self.spec else Regularize

    @property
    def options(self) -> Spec:
        return {key: value for key, value in self.spec.items() if key not in _RIVALS}

    def callback(self, model: nn.Module, prefix: str = "") -> Regularize | Constrain:
        spec, kind = copy.deepcopy(self.options), self.kind
        if kind is Constrain and self.keeps_best:
            raise UserError("keep_best needs a penalty, and this is a constraint. Leave it out.")
        for part in classes_in(spec):
            for key in {"include", "exclude", "stacked"} & part.get("init_args", {}).keys():
                part["init_args"][key] = prefixed(part["init_args"][key], prefix)
        parts = [(parsed := parser_for(kind).parse_object(spec)).penalty]
        for part in parts:  # a sum adds its own
            parts += part.get("init_args.penalties") or ()
            if "reference" in required(part.class_path):
                part.init_args.reference = model.state_dict(prefix=prefix)
        built = parser_for(kind).instantiate(parsed)
        options: Spec = {key: built[key] for key in _KEYS[kind]}
        return kind(**options, **{"keep_best": True} if self.keeps_best else {}, verbose=False)  # type: ignore[arg-type]

    def _class_of(self, key: str) -> type:
        part = self.spec.get(key)
        return (loaded(part["class_path"]) if isinstance(part, dict) else None) or object

    @property
    def reads_the_graph(self) -> bool:  # type: ignore[override]
        """Such a penalty needs the input's shape, and may refuse a model that others accept."""
        return any("input_shape" in required(part["class_path"]) for part in classes_in(self.spec))

    @property
    def is_auto(self) -> bool:  # type: ignore[override]
        return issubclass(self._class_of("schedule"), Auto)

    @property
    def has_a_goal(self) -> bool:  # type: ignore[override]
        """Then an early epoch, which has not reached it, does not count."""
        return issubclass(self._class_of("schedule"), Controller) and not self.is_auto

    @property
    def is_weight_decay(self) -> bool:  # type: ignore[override]
        return self._class_of("penalty") is torchreg.L2 and self.spec.get("mode") == "decoupled"

    def with_auto(self, input_shape: tuple[int, ...], is_default: bool) -> Arm:
        """A constraint has no strength to find, and another controller has a goal of its own."""
        if "bound" in self.spec or issubclass(self._class_of("schedule"), Controller):
            return self
        spec: Spec = copy.deepcopy(self.spec) | {"schedule": "Auto"}
        for key in ("strength", "target") if is_default else ():  # they were found for the digits
            spec["penalty"]["init_args"].pop(key, None)
        return Arm.parse(self.name, spec, input_shape)

    @property
    def strength(self) -> float:  # type: ignore[override]
        return self.spec["penalty"].get("init_args", {}).get("strength", 1.0)

    @property
    def knob(self) -> str | None:
        """A controller finds its own strength."""
        if issubclass(self._class_of("schedule"), Auto | Budget | TargetSparsity):
            return super().knob
        if "bound" in self.spec:
            return "bound"
        arguments = self.spec["penalty"].get("init_args", {})
        if issubclass(self._class_of("penalty"), torchreg.Lipschitz) and "target" in arguments:
            return "target"
        return "strength" if "strength" in arguments else "scale" if "penalties" in arguments else None

    @property
    def first_guess(self) -> float:
        if self.knob in _RIVALS:
            return super().first_guess
        if self.is_weight_decay and self.spec["penalty"]["init_args"]["biases"]:
            return 1.0  # it is not divided by Adam's small gradients
        if self.knob == "strength":
            return _TYPICAL.get(self._class_of("penalty"), self.strength or 1e-3)
        return (self.spec | self.spec["penalty"]["init_args"]).get(str(self.knob), 1.0)

    def tuned(self, value: float) -> "Arm":
        if self.knob in _RIVALS:
            return super().tuned(value)
        spec = copy.deepcopy(self.spec)
        if self.knob == "scale":
            for part in classes_in(spec["penalty"]):
                if "strength" in part["init_args"]:
                    part["init_args"]["strength"] = float(f"{value * part['init_args']['strength']:.3g}")
        else:
            (spec if self.knob == "bound" else spec["penalty"]["init_args"])[str(self.knob)] = value
        return Penalised(self.name, spec)
