"""The user's own classes, by import path."""

import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from .errors import UserError


def search_current_folder() -> None:
    """An installed command does not have it on the import path."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def build(path: str, arguments: dict[str, Any], offered: dict[str, Any], choices: str) -> Any:
    """Calls `module.Name` or `module:Name`, also with those `offered` arguments that it asks for."""
    search_current_folder()
    try:
        factory = pkgutil.resolve_name(path.replace(".py:", ":"))
        signature = inspect.signature(factory)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"Cannot use {path!r}: {error}. Give {choices}.") from None
    arguments = {key: value for key, value in offered.items() if key in signature.parameters} | arguments
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"Cannot call {path}: {error}. Set its arguments with --model-args or --data-args."
        ) from None
    try:
        return factory(**arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} failed with the arguments {arguments}: {error}") from None
