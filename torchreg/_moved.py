"""Where earlier releases kept the classes that a pickle names."""

import sys
from importlib import import_module

_MOVED = {
    "_selection": "_core.model.selection",
    "_model.selection": "_core.model.selection",
    "_memory": "_core.terms.memory",
    "_terms.memory": "_core.terms.memory",
    "_penalty": "penalties.base",
    "_hooks.handle": "hooks.handle",
    "_measure": "measure",
    "schedules._auto": "auto.controller",
    **{f"schedules._{name}": f"schedules.{name}" for name in ("feedback", "ramps", "sparsity")},
    **{
        f"_penalties.{name}": f"penalties.{name}"
        for name in [
            "base",
            "box",
            "certified",
            "channels",
            "features",
            "gradient",
            "group",
            "lipschitz",
            "lora",
            "matrix",
            "mcp",
            "nm",
            "prior",
            "reference",
            "shrinkage",
            "spectral",
        ]
    },
}
sys.modules.update({f"torchreg.{old}": import_module(f"torchreg.{new}") for old, new in _MOVED.items()})
