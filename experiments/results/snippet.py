"""An arm as code to paste: lines for a plain loop, with the Lightning form in a comment."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from torchreg.lightning import Constrain

from ..training.arms import Arm, Penalised
from ..training.specs import Spec, classes_in, loaded


def code_of(arm: Arm) -> list[str]:
    lines = []
    if smoothing := arm.spec.get("label_smoothing"):
        lines += ["import torch", f"criterion = torch.nn.CrossEntropyLoss(label_smoothing={smoothing})"]
    if dropout := arm.spec.get("dropout"):
        lines.append(f"# Put torch.nn.Dropout({dropout}) after each ReLU.")
    if isinstance(arm, Penalised):
        lines += _penalised(arm)
    elif arm.chooses or arm.keeps_best:
        function, callback = ("regularize", "Regularize") if arm.chooses else ("keep_best", "KeepBest")
        option = "keep_best=True" if arm.chooses and arm.keeps_best else ""
        arguments = ", ".join(filter(None, ["model, optimizer, val_loader, loss", option]))
        lines += ["import torchreg", f"handle = torchreg.{function}({arguments})"]
        lines += ["# After training, call handle.load_best()"] if arm.keeps_best else []
        lines.append(f"# In Lightning, use the callback torchreg.lightning.{callback}({option})")
    return lines


def _penalised(arm: Penalised) -> list[str]:
    given = {key: value for key, value in arm.options.items() if key != "penalty"}
    options = "".join(f", {text}" for text in _arguments(arm.kind, given))
    in_a_loop = options.replace("Auto(", "Auto(val_loader, loss, ").replace(", )", ")")
    in_lightning = f"{options}, keep_best=True" if arm.keeps_best else options
    modules = {"torchreg", *(part["class_path"].rpartition(".")[0] for part in classes_in(arm.spec))}
    if '"torch.nn.' in json.dumps(arm.spec):
        modules.add("torch")
    function = "constrain" if arm.kind is Constrain else "attach"
    return [
        f"import {', '.join(sorted(modules - {'torchreg.schedules'}))}",
        f"penalty = {_as_code(arm.spec['penalty'])}",
        f"torchreg.{function}(penalty, model, optimizer{in_a_loop if arm.is_auto else options})",
        f"# In Lightning, use the callback torchreg.lightning.{arm.kind.__name__}(penalty{in_lightning})",
    ]


def _arguments(function: Callable[..., Any] | None, given: Spec) -> list[str]:
    parameters = inspect.signature(function).parameters if function else {}
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    changed = {k: v for k, v in given.items() if v != defaults.get(k, inspect.Parameter.empty)}
    return [
        f"{key}={'model.state_dict()' if key == 'reference' else _as_code(value)}"
        for key, value in changed.items()
    ]


def _as_code(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_code, value))}]"
    if isinstance(value, dict) and "class_path" in value:
        arguments = _arguments(loaded(value["class_path"]), value.get("init_args", {}))
        return f"{value['class_path']}({', '.join(arguments)})"
    return value if isinstance(value, str) and value.startswith("torch.nn.") else repr(value)
