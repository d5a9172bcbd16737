"""The suite's tasks. `Auto` was developed on the first half alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

import torchreg

from . import data, networks
from .networks import mlp


@dataclass(frozen=True)
class Task:
    data: Callable[[int], data.Parts]
    model: Callable[[], nn.Module]
    penalty: type[torchreg.Penalty]
    mode: str
    guess: float  # the middle of the grid; `Auto` does not see it
    steps: int = 1500
    batch_size: int = 64
    lr: float = 3e-3
    sgd: bool = False
    cosine: bool = True
    needs_penalty: bool = True
    checks: int = 50  # how often in a run early stopping looks at the validation loss


L1, L2 = torchreg.L1, torchreg.L2
_digits_mlp = partial(mlp, 64, 128, 128, 10)

DEVELOPMENT = {
    "digits": Task(data.digits, _digits_mlp, L2, "decoupled", 0.3, cosine=False),
    "noisy-digits": Task(
        partial(data.digits, flipped=0.2), _digits_mlp, torchreg.SpectralNorm, "gradient", 0.03, steps=600
    ),
    "sparse-linear": Task(
        data.sparse_linear, partial(mlp, 200, 1), L1, "proximal", 0.1, batch_size=32, lr=0.005, sgd=True
    ),
    "waves": Task(
        data.waves, partial(mlp, 4, 64, 64, 1, activation=nn.Tanh), L2, "gradient", 1e-3, 2500, 32, lr=0.01
    ),
    "friedman": Task(data.friedman, partial(mlp, 20, 128, 128, 1), L1, "proximal", 1e-3),
    "fashion-cnn": Task(
        partial(data.fashion, side=14), networks.batchnorm_cnn, L2, "decoupled", 3.0, steps=750, checks=15
    ),
    "ample-regression": Task(
        partial(data.friedman, train=100_000, features=10),
        partial(mlp, 10, 64, 64, 1),
        L2,
        "decoupled",
        1e-2,
        needs_penalty=False,
    ),
}
HELD_OUT = {
    "breast-cancer": Task(data.breast_cancer, partial(mlp, 30, 64, 64, 2), L2, "gradient", 3e-3, 1000, 32),
    "diabetes": Task(
        data.diabetes, partial(mlp, 10, 64, 64, 1), L2, "decoupled", 3.0, 1000, 32, cosine=False
    ),
    "logistic": Task(data.logistic, partial(mlp, 200, 4), L2, "gradient", 0.01, lr=0.05, sgd=True),
    "fashion-mlp": Task(
        partial(data.fashion, side=14), partial(mlp, 196, 256, 256, 10), torchreg.GroupLasso, "gradient", 3e-4
    ),
    "text": Task(data.text, networks.CharacterModel, L2, "decoupled", 1.0, 600, 24, 8e-3, checks=15),
    "fine-tuning": Task(
        partial(data.fashion, train=300, side=14),
        networks.pretrained,
        torchreg.L2SP,
        "decoupled",
        3.0,
        160,
        32,
        2e-3,
        checks=8,
    ),
    "ample-classes": Task(
        partial(data.logistic, train=100_000, features=20),
        partial(mlp, 20, 64, 4),
        L2,
        "gradient",
        1e-4,
        needs_penalty=False,
    ),
}
TASKS = DEVELOPMENT | HELD_OUT
