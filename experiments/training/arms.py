"""An arm's YAML, turned into a callback, a tuning knob and code to paste."""

import copy
import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from torch import nn

import torchreg
from torchreg.lightning import Constrain, Regularize
from torchreg.schedules import Auto, Controller

from ..config import Parser, unknown_key
from ..errors import UserError
from ..results.store import OUTPUTS

_KEYS = {
    Regularize: ("penalty", "mode", "schedule", "precondition", "compile"),
    Constrain: ("penalty", "bound", "per", "equal"),
}
# Left out where they have their default, so that older folders still match.
_ADDED_AFTER_FORMAT_1 = {"equal": False, "stacked": None, "every": 1, "importance": None, "hold": False}
_ADDED_AFTER_FORMAT_1 |= {"steps": None, "groups": None, "example_inputs": None, "multiple": 1}
_RESERVED = ("tuning", "results.json", *OUTPUTS)
_CHOOSES = {"penalty": "auto"}  # Regularize()
# The middle of the first five strengths that --tune tries, two decades in all.
_TYPICAL: dict[type, float] = {
    torchreg.L1: 1e-3,
    torchreg.L2: 3.2e-3,
    torchreg.ElasticNet: 1e-3,
    torchreg.SpectralNorm: 3.2e-2,
    torchreg.GroupLasso: 1e-3,
    torchreg.MCP: 1e-3,
    torchreg.Nuclear: 1e-2,
    torchreg.Orthogonal: 1e-2,
    torchreg.L2SP: 3.2e-3,
}
_FIND_THEIR_OWN_STRENGTH = (
    torchreg.schedules.Auto,
    torchreg.schedules.Budget,
    torchreg.schedules.TargetSparsity,
)

Spec = dict[str, Any]


@dataclass(frozen=True)
class Arm:
    name: str
    spec: Spec  # plain data with every default spelled out; empty for no regularizer

    @classmethod
    def parse(cls, name: str, written: Any, input_shape: tuple[int, ...]) -> Self:
        if (
            not isinstance(name, str)
            or not re.fullmatch(r"\w[\w.+=-]{0,63}", name)
            or name.lower() in _RESERVED
        ):
            raise UserError(
                f"The arm name {name!r} cannot be its folder's name. Use up to 64 letters, digits and . _ + "
                f"= -, in quotes if it looks like a number, and none of {', '.join(_RESERVED)}."
            )
        if written in (None, {}, _CHOOSES):
            return cls(name, written or {})
        if not isinstance(written, dict):
            raise UserError(f"The arm {name!r} must be a mapping, such as {{penalty: {{class_path: L2}}}}.")
        kind = Constrain if "bound" in written or "per" in written else Regularize
        for key in written.keys() - set(_KEYS[kind]):
            raise unknown_key(
                key, f"the arm {name!r}", _KEYS[kind] if kind is Constrain else [*_KEYS[kind], "bound", "per"]
            )
        if written.get("penalty") in (None, "auto"):
            raise UserError(
                f"The arm {name!r} needs a penalty such as L2, or `penalty: auto` and no other key."
            )
        spec = {
            key: _expanded(value) if key in ("penalty", "schedule") else value
            for key, value in written.items()
        }
        offered = {"input_shape": list(input_shape), "reference": {}}
        for part in _classes(spec):
            needed = {key: offered[key] for key in _required(part["class_path"]) if key in offered}
            part["init_args"] = needed | (part.get("init_args") or {})
        try:
            spelled_out = json.loads(_parser(kind).dump(_parser(kind).parse_object(spec), format="json"))
        except UserError as error:
            raise UserError(f"In the arm {name!r}: {error}") from None
        ours = [part for part in _classes(spelled_out) if part["class_path"].startswith("torchreg.")]
        for arguments in [
            spelled_out,
            *(p.get("init_args", {}) for p in ours if _resolved(p["class_path"]) is not Auto),
        ]:
            for key, default in _ADDED_AFTER_FORMAT_1.items():
                if key in arguments and arguments[key] == default:
                    del arguments[key]
        return cls(name, spelled_out)

    def callback(self, model: nn.Module, prefix: str = "") -> Regularize | Constrain | None:
        """`prefix` is the model's name within the LightningModule."""
        if not self.spec:
            return None
        if self.chooses:
            return Regularize(verbose=False)
        spec, kind = copy.deepcopy(self.spec), Constrain if "bound" in self.spec else Regularize
        for part in _classes(spec):
            for key in {"include", "exclude", "stacked"} & part.get("init_args", {}).keys():
                part["init_args"][key] = _prefixed(part["init_args"][key], prefix)
        parsed = _parser(kind).parse_object(spec)
        for part in _namespaces(parsed.penalty):
            if "reference" in _required(part.class_path):
                part.init_args.reference = model.state_dict(prefix=prefix)
        built = _parser(kind).instantiate(parsed)
        return kind(**{key: built[key] for key in _KEYS[kind]}, verbose=False)

    def _class_of(self, key: str) -> type:
        part = self.spec.get(key)
        return (_resolved(part["class_path"]) if isinstance(part, dict) else None) or object

    @property
    def reads_the_graph(self) -> bool:
        """Such a penalty needs the input's shape, and may refuse a model that others accept."""
        return any("input_shape" in _required(part["class_path"]) for part in _classes(self.spec))

    @property
    def chooses(self) -> bool:
        return self.spec == _CHOOSES

    @property
    def is_auto(self) -> bool:
        return self.chooses or issubclass(self._class_of("schedule"), torchreg.schedules.Auto)

    @property
    def is_weight_decay(self) -> bool:
        return self._class_of("penalty") is torchreg.L2 and self.spec.get("mode") == "decoupled"

    def with_auto(self, input_shape: tuple[int, ...]) -> "Arm":
        """A constraint has no strength to find, and another controller has a goal of its own."""
        is_steered = self.chooses or issubclass(self._class_of("schedule"), Controller)
        if not self.spec or "bound" in self.spec or is_steered:
            return self
        return Arm.parse(self.name, self.spec | {"schedule": "Auto"}, input_shape)

    @property
    def strength(self) -> float:
        is_given = self.spec and not self.chooses
        return self.spec["penalty"].get("init_args", {}).get("strength", 1.0) if is_given else 0.0

    @property
    def knob(self) -> str | None:
        """What --tune searches. A controller finds its own strength."""
        if not self.spec or self.chooses or issubclass(self._class_of("schedule"), _FIND_THEIR_OWN_STRENGTH):
            return None
        if "bound" in self.spec:
            return "bound"
        arguments = self.spec["penalty"].get("init_args", {})
        if issubclass(self._class_of("penalty"), torchreg.Lipschitz) and "target" in arguments:
            return "target"
        return "strength" if "strength" in arguments else "scale" if "penalties" in arguments else None

    @property
    def first_guess(self) -> float:
        if self.is_weight_decay and self.spec["penalty"]["init_args"]["biases"]:
            return 1.0  # it is not divided by Adam's small gradients
        if self.knob == "strength":
            return _TYPICAL.get(self._class_of("penalty"), self.strength or 1e-3)
        return (self.spec | self.spec["penalty"]["init_args"]).get(str(self.knob), 1.0)

    def tuned(self, value: float) -> "Arm":
        spec = copy.deepcopy(self.spec)
        if self.knob == "scale":
            for part in _classes(spec["penalty"]):
                if "strength" in part["init_args"]:
                    part["init_args"]["strength"] = float(f"{value * part['init_args']['strength']:.3g}")
        else:
            (spec if self.knob == "bound" else spec["penalty"]["init_args"])[str(self.knob)] = value
        return Arm(self.name, spec)

    def code(self) -> list[str]:
        """Lines for a plain loop, with the Lightning form in a comment."""
        if self.chooses:
            return [
                "import torchreg",
                "torchreg.regularize(model, optimizer, val_loader, loss)",
                "# In Lightning, use the callback torchreg.lightning.Regularize()",
            ]
        kind = Constrain if "bound" in self.spec else Regularize
        options = "".join(
            f", {text}" for text in _arguments(kind, self.spec | {"penalty": None}, skip="penalty")
        )
        modules = {part["class_path"].rpartition(".")[0] for part in _classes(self.spec)} - {
            "torchreg.schedules"
        }
        modules |= {"torchreg"} | ({"torch"} if '"torch.nn.' in json.dumps(self.spec) else set())
        needs = (
            options.replace("Auto(", "Auto(val_loader, loss, ").replace(", )", ")")
            if self.is_auto
            else options
        )
        return [
            f"import {', '.join(sorted(modules))}",
            f"penalty = {_code(self.spec['penalty'])}",
            f"torchreg.{'constrain' if kind is Constrain else 'attach'}(penalty, model, optimizer{needs})",
            f"# In Lightning, use the callback torchreg.lightning.{kind.__name__}(penalty{options})",
        ]


@cache
def _parser(kind: type) -> Parser:
    parser = Parser(exit_on_error=False)
    parser.add_class_arguments(kind, skip={"optimizer_index", "name", "verbose"})
    return parser


def _expanded(spec: Any) -> Any:
    """`L2` stands for {class_path: torchreg.L2}."""
    if isinstance(spec, list):
        return list(map(_expanded, spec))
    spec = {"class_path": spec} if isinstance(spec, str) else spec
    if not isinstance(spec, dict):
        return spec
    for key in spec.keys() - {"class_path", "init_args"}:
        raise unknown_key(key, spec.get("class_path", "a penalty or schedule"), ["class_path", "init_args"])
    path, arguments = str(spec.get("class_path")), spec.get("init_args") or {}
    if not isinstance(arguments, dict):
        raise UserError(f"The init_args of {path} must be a mapping, such as {{strength: 0.001}}.")
    if "." not in path:
        path = f"torchreg.schedules.{path}" if path in torchreg.schedules.__all__ else f"torchreg.{path}"
    return {
        "class_path": path,
        "init_args": {k: _expanded(v) if k == "penalties" else v for k, v in arguments.items()},
    }


def _classes(spec: Any) -> Iterator[Spec]:
    if isinstance(spec, dict) and "class_path" in spec:
        yield spec
    for part in spec.values() if isinstance(spec, dict) else spec if isinstance(spec, list) else ():
        yield from _classes(part)


def _namespaces(penalty: Any) -> Iterator[Any]:
    yield penalty
    for part in penalty.get("init_args.penalties") or ():
        yield from _namespaces(part)


def _resolved(path: str) -> type | None:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return None
    return found if isinstance(found, type) else None


def _required(path: str) -> list[str]:
    """A class's arguments that have no default, or that it cannot do without."""
    kind = _resolved(path)
    parameters = inspect.signature(kind).parameters.values() if kind else ()
    names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    return [*names, "input_shape"] if kind and issubclass(kind, torchreg.ChannelLasso) else names


def _prefixed(patterns: Any, prefix: str) -> Any:
    if isinstance(patterns, list):
        return [_prefixed(pattern, prefix) for pattern in patterns]
    return patterns if patterns is None or _resolved(patterns) else prefix + patterns


def _arguments(function: Callable[..., Any], given: Spec, skip: str = "") -> list[str]:
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    changed = {k: v for k, v in given.items() if k != skip and v != defaults.get(k, inspect.Parameter.empty)}
    return [
        f"{key}={'model.state_dict()' if key == 'reference' else _code(value)}"
        for key, value in changed.items()
    ]


def _code(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_code, value))}]"
    if isinstance(value, dict) and "class_path" in value:
        arguments = _arguments(pkgutil.resolve_name(value["class_path"]), value.get("init_args", {}))
        return f"{value['class_path']}({', '.join(arguments)})"
    return value if isinstance(value, str) and value.startswith("torch.nn.") else repr(value)
