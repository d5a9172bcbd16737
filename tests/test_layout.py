"""The package's imports form no cycle, and CONTRIBUTING.md maps the tree."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(package):
    """For each module, the package's modules that it imports anywhere, also for type checking alone."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {name: set() for name in files}
    for name, path in files.items():
        parent = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), parent)
                graph[name] |= {
                    f"{source}.{a.name}" if f"{source}.{a.name}" in files else source for a in node.names
                }
    return graph


@pytest.mark.parametrize("package", ["torchreg", "experiments"])
def test_no_modules_import_each_other(package):
    graph = imports(package)
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_no_subpackages_import_each_other():
    graph = {}
    for name, sources in imports("torchreg").items():
        own, *others = (".".join(module.split(".")[:2]) for module in (name, *sources))
        graph.setdefault(own, set()).update(set(others) - {own})
    order = list(TopologicalSorter(graph).static_order())
    rooms = [order.index(f"torchreg.{room}") for room in ("_core", "penalties", "hooks", "auto", "schedules")]
    assert rooms == sorted(rooms)


def test_the_experiments_use_only_the_public_api():
    for path in (ROOT / "experiments").rglob("*.py"):
        assert not re.search(r"torchreg\.(\w+\.)?_[a-z]", path.read_text(encoding="utf-8")), path


def test_the_map_matches_the_tree():
    mapped = set(re.findall(r"`torchreg/([\w.]+)/?`", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")))
    present = {path.name for path in (ROOT / "torchreg").iterdir() if not path.name.startswith("__")}
    assert mapped == present - {"py.typed"}
