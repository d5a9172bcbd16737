"""The models whose weights the benchmark regularizes."""

from collections.abc import Callable

import torchvision
from torch import nn


def _digits_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


def _transformer() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(1024, 16, 4096) for _ in range(20)))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": torchvision.models.resnet50,
    "mobilenet_v3_small": torchvision.models.mobilenet_v3_small,
    "digits_mlp": _digits_mlp,
    "transformer": _transformer,
}
