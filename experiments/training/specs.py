"""A penalty or a schedule as YAML has it: spelled out or built."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import torchreg

from ..config import Parser, unknown_key
from ..errors import UserError

Spec = dict[str, Any]


@cache
def parser_for(kind: type) -> Parser:
    parser = Parser(exit_on_error=False)
    parser.add_class_arguments(kind, skip={"optimizer_index", "name", "verbose", "keep_best", "loss"})
    return parser


def expanded(spec: Any) -> Any:
    """`L2` stands for {class_path: torchreg.L2}."""
    if isinstance(spec, list):
        return list(map(expanded, spec))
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
    arguments = {key: expanded(value) if key == "penalties" else value for key, value in arguments.items()}
    return {"class_path": path, "init_args": arguments}


def classes_in(spec: Any) -> Iterator[Spec]:
    if isinstance(spec, dict) and "class_path" in spec:
        yield spec
    for part in spec.values() if isinstance(spec, dict) else spec if isinstance(spec, list) else ():
        yield from classes_in(part)


def loaded(path: str) -> type | None:
    """It imports nothing, so the path may come from a stored folder."""
    return resolved(path) if path.rpartition(".")[0] in sys.modules and ":" not in path else None


def resolved(path: str) -> type | None:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return None
    return found if isinstance(found, type) else None


def required(path: str) -> list[str]:
    """A class's arguments that have no default, or that it cannot do without."""
    kind = resolved(path)
    parameters = inspect.signature(kind).parameters.values() if kind else ()
    names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    return [*names, "input_shape"] if kind and issubclass(kind, torchreg.ChannelLasso) else names


def prefixed(patterns: Any, prefix: str) -> Any:
    if isinstance(patterns, list):
        return [prefixed(pattern, prefix) for pattern in patterns]
    return patterns if patterns is None or resolved(patterns) else prefix + patterns
