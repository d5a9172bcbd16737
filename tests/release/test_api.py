"""The public names, signatures, defaults and flags. A release may add lines to api.txt and change none."""

import ast
import inspect
import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import torchreg
import torchreg.lightning
import torchreg.transformers
import torchreg_experiments
from torchreg_experiments import cli, settings

ARMS = "torchreg compare --arms "


def signature(function):
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty)
        for p in found.parameters.values()
        if p.name != "self" and p.name[0] != "_"
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(name, cls):
    own = [base for base in cls.mro() if base.__module__.startswith("torchreg")]
    hooks = ("setup", "on_", "extra_repr")  # Lightning's and PyTorch's, not ours to keep
    for key in sorted({key for base in own for key in vars(base) if not key.startswith(("_", *hooks))}):
        member = getattr(cls, key)
        yield f"{name}.{key}{signature(member) if callable(member) else ''}"


def api():
    for module in (
        torchreg,
        torchreg.schedules,
        torchreg.lightning,
        torchreg.transformers,
        torchreg_experiments,
    ):
        for key in sorted(module.__all__):
            name, item = f"{module.__name__}.{key}", getattr(module, key)
            is_only_returned = key in ("Handle", "Comparison")
            yield name + (signature(item) if callable(item) and not is_only_returned else "")
            if isinstance(item, type):
                yield from members(name, item)
    for key, default in vars(settings.parse([])).items():
        yield f"torchreg compare --{key.replace('_', '-')} {list(default) if key == 'arms' else default}"
    yield from (f"torchreg study {name}" for name in cli.STUDIES)
    with redirect_stdout(io.StringIO()) as usage, pytest.raises(SystemExit):
        cli.main(["study", "--help"])
    yield from (f"torchreg study {flag}" for flag in sorted(set(re.findall(r"--[\w-]+", usage.getvalue()))))


def parsed(line):
    """A line's name, and its arguments as (positional, keyword-only), each with its default or None."""
    name, bracket, rest = line.partition("(")
    if not bracket:
        return line, None
    arguments = ast.parse(f"def f({rest}: ...").body[0].args
    padded = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    positional, keywords = (
        [(argument.arg, default and ast.unparse(default)) for argument, default in zip(*pair, strict=True)]
        for pair in [(arguments.args, padded), (arguments.kwonlyargs, arguments.kw_defaults)]
    )
    return name, (positional, keywords)


def still_holds(released, current):
    (name, old), (new_name, new) = parsed(released), parsed(current)
    if name.startswith(ARMS) and new_name.startswith(ARMS):
        before, now = (ast.literal_eval(line.removeprefix(ARMS)) for line in (name, new_name))
        return [arm for arm in now if arm in before] == before
    if name != new_name or old is None or new is None:
        return released == current
    added = new[0][len(old[0]) :] + [keyword for keyword in new[1] if keyword not in old[1]]
    pairs = zip(old[0], new[0], strict=False)  # an argument may gain a default
    is_prefix = len(new[0]) >= len(old[0]) and all(a in (b, (b[0], None)) for a, b in pairs)
    kept = is_prefix and set(old[1]) <= {*new[1], *((key, None) for key, _ in new[1])}
    return kept and all(default is not None for _, default in added)


def test_every_released_line_still_holds():
    current = list(api())
    for line in Path(__file__).with_name("api.txt").read_text().splitlines():
        start = ARMS if line.startswith(ARMS) else line.partition("(")[0]
        assert any(still_holds(line, now) for now in current if now.startswith(start)), line


@pytest.mark.parametrize(
    ("current", "holds"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, d=0, *, e=None, c=2)", True),
        ("f(a, b=1, *, c=2, e)", False),
        ("f(a, b=2, *, c=2)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f", False),
    ],
)
def test_only_additions_with_a_default_are_accepted(current, holds):
    assert still_holds("f(a, b=1, *, c=2)", current) == holds
