"""The networks that --model can name."""

import ast
import copy
import hashlib
import math
import sys
import uuid
from collections.abc import Callable
from functools import partial
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, seed_everything
from torch import Tensor, nn

from ..data.own import feed
from ..data.problem import BaseProblem
from ..data.splits import Problem
from ..errors import UserError
from ..importing import build, resolve

_CHOICES = "mlp, cnn, a torchvision classifier such as resnet18, or an import path such as my_file.MyNet"
_SMALLEST_TORCHVISION_IMAGE = 32
_MOST_PARAMETERS = 500_000_000
_MOST_LAYERS = 1000


def _check_whole(name: str, value: object, least: int, most: int) -> None:
    if not (type(value) is int and least <= value <= most):
        raise UserError(f"{name} is {value!r}. Give a whole number from {least} to the limit of {most:,}.")


def mlp(input_shape: tuple[int, ...], num_outputs: int, width: int = 128, depth: int = 2) -> nn.Sequential:
    _check_whole("width", width, 1, _MOST_PARAMETERS)
    _check_whole("depth", depth, 0, _MOST_LAYERS)
    sizes = [math.prod(input_shape), *[width] * depth]
    hidden = [layer for size in sizes[:-1] for layer in (nn.Linear(size, width), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(sizes[-1], num_outputs))


def cnn(input_shape: tuple[int, ...], num_outputs: int, width: int = 16) -> nn.Module:
    _check_whole("width", width, 1, _MOST_PARAMETERS)
    channels, rows, columns = _image_shape(input_shape, "cnn")
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, width), (width, 2 * width)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    features = 2 * width * math.ceil(rows / 4) * math.ceil(columns / 4)
    return nn.Sequential(*layers, *mlp((features,), num_outputs, width=128, depth=1))


def _image_shape(shape: tuple[int, ...], model: str) -> tuple[int, ...]:
    if len(shape) != 3:
        raise UserError(
            f"{model} needs images as (channels, height, width), but the inputs are {shape}. Use --model mlp."
        )
    return shape


def _as_photograph(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    """torchvision's models expect three channels, and halve the size five times."""
    images = args[0].expand(-1, 3, -1, -1)
    factor = math.ceil(_SMALLEST_TORCHVISION_IMAGE / min(images.shape[2:]))
    return nn.functional.interpolate(images, scale_factor=float(factor)) if factor > 1 else images


def add_dropout(model: nn.Module, share: float) -> None:
    """After each ReLU. As hooks, so that the weights keep their names."""
    for layer in (layer for layer in model.modules() if isinstance(layer, nn.ReLU)):
        layer.register_forward_hook(lambda relu, _, x: nn.functional.dropout(x, share, relu.training))


def code_digest(problem: BaseProblem, model: nn.Module, is_named: bool) -> str:
    """Of the user's own files and first weights. An object from Python cannot be known to be the same."""
    if not is_named:
        return uuid.uuid4().hex
    if problem.factory is None:
        return ""
    total = hashlib.sha256()
    sources: dict[str, bytes] = {}
    for name in (getattr(problem.factory, "__module__", ""), problem.settings.data.rpartition(".")[0]):
        _add_sources(name, sources, is_first=True)
    for name in sorted(sources):
        total.update(sources[name])
    feed(total.update, {name: p for name, p in model.state_dict().items() if not nn.parameter.is_lazy(p)})
    return total.hexdigest()


def _add_sources(name: str, sources: dict[str, bytes], is_first: bool = False) -> None:
    """A module's, and those of the user's own that it imports. Whoever called `compare` has no part."""
    module = sys.modules.get(name)
    file = Path(getattr(module, "__dict__", {}).get("__file__") or "").resolve()
    is_own = is_first or not any(
        file.is_relative_to(Path(each).resolve()) for each in (sys.prefix, sys.base_prefix)
    )
    if name in sources or file.suffix != ".py" or not is_own or name.startswith("torchreg"):
        return
    sources[name] = file.read_bytes()
    for node in ast.walk(ast.parse(sources[name])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            origin = origin and resolve_name(origin, getattr(module, "__package__", None))
            for imported in (origin, *(f"{origin}.{alias.name}".lstrip(".") for alias in node.names)):
                _add_sources(imported, sources)


def is_built_in(name: str) -> bool:
    return name.isidentifier()


def own_factory(name: str, given: Any = None) -> Callable[..., Any] | None:
    """What builds the user's own model, or None for one that has a short name."""
    if isinstance(given, nn.Module):
        return lambda: copy.deepcopy(given)
    if not (given is None or callable(given)):
        raise UserError(
            f"model is a {type(given).__name__}. Give a name, an nn.Module or a function that builds one."
        )
    return given or (None if is_built_in(name) else resolve(name, _CHOICES))


def has_own_steps(model: object) -> bool:
    kind = model if isinstance(model, type) else type(model)
    return issubclass(kind, LightningModule) and kind.training_step is not LightningModule.training_step


def build_model(problem: BaseProblem, seed: int) -> nn.Module:
    """The same initial weights for every arm of a seed."""
    name, arguments = problem.settings.model, problem.settings.model_args
    seed_everything(seed, verbose=False)
    return make_model(name, problem.factory, arguments, problem.offered)


def make_model(
    name: str, factory: Callable[..., Any] | None, arguments: dict[str, Any], offered: dict[str, Any]
) -> nn.Module:
    model = _named(name, arguments, offered) if factory is None else build(name, factory, arguments, offered)
    if not isinstance(model, nn.Module):
        raise UserError(f"{name} gave a {type(model).__name__}, not an nn.Module.")
    return model


def check_size(problem: Problem) -> None:
    """Before any memory is taken."""
    name, arguments = problem.settings.model, problem.settings.model_args
    if problem.factory is None and (name in ("mlp", "cnn") or arguments) and not name.startswith("regnet"):
        with torch.device("meta"):  # which RegNet's constructor cannot run on
            size = sum(p.numel() for p in _named(name, arguments, problem.offered).parameters())
        if size > _MOST_PARAMETERS:
            raise UserError(f"{name} would have {size:,} parameters, over the limit of {_MOST_PARAMETERS:,}.")


def _named(name: str, arguments: dict[str, Any], offered: dict[str, Any]) -> nn.Module:
    if name in ("mlp", "cnn"):
        return build(name, mlp if name == "mlp" else cnn, arguments, offered)
    import torchvision

    if name not in torchvision.models.list_models(torchvision.models):
        raise UserError(f"Unknown model {name!r}. Give {_CHOICES}.")
    _image_shape(offered["input_shape"], name)
    one_output = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    options = {"num_classes": offered["num_classes"]} | one_output | arguments
    model = build(name, partial(torchvision.models.get_model, name), options, {})
    model.register_forward_pre_hook(_as_photograph)
    return model
