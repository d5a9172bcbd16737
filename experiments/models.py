"""The networks that --model can name."""

import math
from typing import Any

from lightning import seed_everything
from torch import Tensor, nn

from .data.splits import Problem
from .errors import UserError
from .importing import build

_CHOICES = "mlp, cnn, a torchvision classifier such as resnet18, or an import path such as my_file.MyNet"
_SMALLEST_TORCHVISION_IMAGE = 32


def mlp(input_shape: tuple[int, ...], num_outputs: int, width: int = 128, depth: int = 2) -> nn.Module:
    sizes = [math.prod(input_shape), *[width] * depth]
    hidden = [layer for size in sizes[:-1] for layer in (nn.Linear(size, width), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(sizes[-1], num_outputs))


def cnn(input_shape: tuple[int, ...], num_outputs: int, width: int = 16) -> nn.Module:
    channels, rows, columns = _image_shape(input_shape, "cnn")
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * math.ceil(rows / 4) * math.ceil(columns / 4), 128),
        nn.ReLU(),
        nn.Linear(128, num_outputs),
    )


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


def build_model(problem: Problem, seed: int) -> nn.Module:
    """The same initial weights for every arm of a seed."""
    name, arguments = problem.settings.model, problem.settings.model_args
    offered: dict[str, Any] = {"input_shape": problem.input_shape}
    offered |= dict.fromkeys(["num_outputs", "num_classes"], problem.outputs)
    seed_everything(seed, verbose=False)
    if name in ("mlp", "cnn"):
        return build(f"{__name__}.{name}", arguments, offered, _CHOICES)
    if name.isidentifier():
        import torchvision

        if name not in torchvision.models.list_models(torchvision.models):
            raise UserError(f"Unknown model {name!r}. Give {_CHOICES}.")
        _image_shape(problem.input_shape, name)
        one_output = (
            {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
        )
        try:
            model = torchvision.models.get_model(
                name, **{"num_classes": problem.outputs} | one_output | arguments
            )
        except (TypeError, ValueError, KeyError) as error:
            raise UserError(f"Cannot build {name} with model_args {arguments}: {error}") from None
        model.register_forward_pre_hook(_as_photograph)
        return model
    model = build(name, arguments, offered, _CHOICES)
    if not isinstance(model, nn.Module):
        raise UserError(f"{name} gave a {type(model).__name__}, not an nn.Module.")
    return model
