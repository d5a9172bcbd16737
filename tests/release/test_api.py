"""The public names, signatures, defaults and flags. A release may add lines to api.txt and change none."""

import inspect
from pathlib import Path

import torchreg
import torchreg.lightning
from torchreg_experiments import cli, settings


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(name, cls):
    own = [base for base in cls.mro() if base.__module__.startswith("torchreg")]
    hooks = ("setup", "on_", "extra_repr")  # Lightning's and PyTorch's, not ours to keep
    for key in sorted({key for base in own for key in vars(base) if not key.startswith(("_", *hooks))}):
        member = getattr(cls, key)
        yield f"{name}.{key}{signature(member) if callable(member) else ''}"


def api():
    for module in (torchreg, torchreg.schedules, torchreg.lightning):
        for key in sorted(module.__all__):
            name, item = f"{module.__name__}.{key}", getattr(module, key)
            # A Handle comes from attach or constrain.
            yield name + (signature(item) if callable(item) and item is not torchreg.Handle else "")
            if isinstance(item, type):
                yield from members(name, item)
    for key, default in vars(settings.parse([])).items():
        yield f"torchreg compare --{key.replace('_', '-')} {list(default) if key == 'arms' else default}"
    yield from (f"torchreg study {name}" for name in cli.STUDIES)


def test_the_public_api_is_the_snapshot():
    assert list(api()) == Path(__file__).with_name("api.txt").read_text().splitlines()
