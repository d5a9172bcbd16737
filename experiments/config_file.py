"""Reading a YAML file of settings, within limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from .errors import UserError
from .text import read_text

_COLUMNS = ("target", "group", "time", "drop", "keep_columns", "keep-columns")
_MOST_LEVELS = 32
_MOST_VALUES = 20_000  # with every alias written out


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._level = self._values = 0
        self._extents: dict[int, tuple[int, int]] = {}  # the values and levels in each finished node

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        self._level += 1
        self._check(event, 0)
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            if id(node) not in self._extents:
                raise _problem(f"the anchor {event.anchor!r} contains itself", event.start_mark)
            self._values += self._extents[id(node)][0]
        else:
            self._values += 1
            levels = [self._extents[id(child)][1] for child in _children(node)]
            self._extents[id(node)] = self._values - before, 1 + max(levels, default=0)
        self._level -= 1
        self._check(event, self._extents[id(node)][1])
        return node

    def _check(self, event: Any, levels_below: int) -> None:
        if self._level + levels_below > _MOST_LEVELS:
            raise _problem(f"it nests deeper than the limit of {_MOST_LEVELS} levels", event.start_mark)
        if self._values > _MOST_VALUES:
            raise _problem(f"it has more than the limit of {_MOST_VALUES:,} values", event.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Plain YAML keeps the last of two equal keys, which would drop an arm in silence."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _problem(f"the key {key.value!r} appears twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _as_text(settings: yaml.Node | None) -> None:
    """A column may be named No or 2020."""
    for key, value in settings.value if isinstance(settings, yaml.MappingNode) else ():
        for node in [value, *_children(value)] if key.value in _COLUMNS else ():
            if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
                node.tag = "tag:yaml.org,2002:str"


def _children(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _problem(text: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        loader = _Loader(read_text(path, most_megabytes=1))
        _as_text(node := loader.get_single_node())
        content = node and loader.construct_document(node)
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold settings as `key: value` lines.")
    return content or {}
