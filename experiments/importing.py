"""The user's own classes, by import path."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import UserError


def search_current_folder() -> None:
    """An installed command does not have it on the import path."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def resolve(path: str, choices: str) -> Callable[..., Any]:
    """`module.Name` or `module:Name`."""
    search_current_folder()
    try:
        factory = pkgutil.resolve_name(path.replace(".py:", ":"))
        inspect.signature(factory)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise UserError(f"Cannot use {path!r}: {error}. Give {choices}.") from None
    return factory


def build(path: str, factory: Callable[..., Any], arguments: dict[str, Any], offered: dict[str, Any]) -> Any:
    """Calls the factory, also with those `offered` arguments that it asks for."""
    signature = inspect.signature(factory)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters} | arguments
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"Cannot call {path}: {error}. Set its arguments with --model-args or --data-args."
        ) from None
    try:
        return factory(**arguments)
    except Exception as error:
        raise UserError(f"{path} failed with the arguments {arguments}: {error}") from None
