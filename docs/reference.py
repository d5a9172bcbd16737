"""Writes api.md from the docstrings. Run it with `make docs`."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path

MODULES = (
    "torchreg",
    "torchreg.schedules",
    "torchreg.lightning",
    "torchreg.transformers",
    "torchreg_experiments",
)
PAGE = Path(__file__).with_name("api.md")

_INTRODUCTION = """# Reference

Every public name. `make docs` writes this page from the docstrings.

All penalties take the arguments of [`Penalty`](#penalty) and have its methods, so only their own are
listed. A number that is out of range raises `ValueError` where it is given.
"""
_SECTIONS = {"Args:": "Arguments:", "Attributes:": "Attributes:", "Raises:": "Raises:"}
_FRAMEWORK_HOOKS = ("setup", "on_", "extra_repr", "state_key")


def exported() -> Iterator[tuple[str, str, Callable[..., object]]]:
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted(module.__all__, key=str.lower):
            if callable(item := getattr(module, name)):
                yield path, name, item


def signature(function: Callable[..., object]) -> str:
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty)
        for p in found.parameters.values()
        if p.name != "self" and p.name[0] != "_"
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def _markdown(docstring: str) -> str:
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        heading, _, entries = paragraph.partition("\n")
        if heading in _SECTIONS:
            items = re.findall(r"^    (\S+): (.*(?:\n        .*)*)", entries, re.MULTILINE)
            bullets = [f"- `{name}`: {' '.join(text.split())}" for name, text in items]
            paragraph = "\n".join([_SECTIONS[heading], "", *bullets])
        elif paragraph.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _members(cls: type, public: set[object]) -> Iterator[str]:
    """Those with a docstring of their own, apart from what an exported base class already lists."""
    for base in cls.__mro__:
        if (base is not cls and base in public) or not base.__module__.startswith("torchreg"):
            return
        for name, member in vars(base).items():
            is_method = inspect.isroutine(member)
            is_listed = is_method or isinstance(member, property)
            if is_listed and member.__doc__ and not name.startswith(("_", *_FRAMEWORK_HOOKS)):
                call = signature(getattr(cls, name)) if is_method else ""
                yield f"**`.{name}{call}`** {_markdown(inspect.cleandoc(member.__doc__))}"


def page() -> str:
    public: set[object] = {item for *_, item in exported()}
    parts, section = [_INTRODUCTION.rstrip()], None
    for path, name, item in exported():
        if path != section:
            parts.append(f"## {(section := path)}")
        is_returned = name in ("Handle", "Summary", "Weight", "Context", "Comparison")
        parts += [f"### {name}", f"`{path}.{name}{'' if is_returned else signature(item)}`"]
        parts.append(_markdown(inspect.cleandoc(item.__doc__ or "")))
        if isinstance(item, type):
            parts.extend(_members(item, public))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
