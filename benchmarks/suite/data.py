"""The suite's data. Each function takes a seed and gives the training, validation and test examples."""

import os
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor

from torchreg_experiments.data.builtin import from_torchvision

Examples = tuple[Tensor, Tensor]
Parts = list[Examples]

CONTEXT = 32  # characters
ALPHABET = 96  # printable ASCII, and one code for everything else


def _random(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _split(x: Tensor, y: Tensor, train: int, val: int, seed: int) -> Parts:
    order = torch.randperm(len(x), generator=_random(seed))
    return [(x[rows], y[rows]) for rows in order.tensor_split([train, train + val])]


def _standardised(parts: Parts) -> Parts:
    """By the training rows alone. Class labels stay as they are."""
    inputs, targets = parts[0]
    parts = [((x - inputs.mean(0)) / inputs.std(0), y) for x, y in parts]
    if targets.is_floating_point():
        return [(x, (y - targets.mean()) / targets.std()) for x, y in parts]
    return parts


def digits(seed: int, flipped: float = 0.0) -> Parts:
    x, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
    parts = _split((x - x.mean(0)).float() / 16, y, 300, 300, seed)
    wrong = parts[0][1][: round(300 * flipped)]
    wrong.add_(torch.randint(1, 10, wrong.shape, generator=_random(seed))).remainder_(10)
    return parts


def breast_cancer(seed: int) -> Parts:
    x, y = map(torch.tensor, datasets.load_breast_cancer(return_X_y=True))
    return _standardised(_split(x.float(), y, 150, 150, seed))


def diabetes(seed: int) -> Parts:
    x, y = map(torch.tensor, datasets.load_diabetes(return_X_y=True))
    return _standardised(_split(x.float(), y.float()[:, None], 200, 100, seed))


def friedman(seed: int, train: int = 300, features: int = 20) -> Parts:
    """Friedman's first problem: five features matter, and the others are noise."""
    x, y = map(torch.tensor, datasets.make_friedman1(train + 4000, features, noise=1.0, random_state=seed))
    return _standardised(_split(x.float(), y.float()[:, None], train, 300 if train < 1000 else 2000, seed))


def sparse_linear(seed: int) -> Parts:
    generator = _random(seed)
    x = torch.randn(2250, 200, generator=generator)
    y = x[:, :10].sum(1, keepdim=True) / 10**0.5 + 0.4 * torch.randn(len(x), 1, generator=generator)
    return _split(x, y, 150, 100, seed)


def waves(seed: int) -> Parts:
    """A smooth function of few inputs, which a network first fits with a plane."""
    generator = _random(seed)
    x = torch.randn(2300, 4, generator=generator)
    clean = torch.sin(2 * x[:, :1]) + 0.5 * x[:, 1:2] * x[:, 2:3]
    return _split(x, clean + 0.3 * torch.randn(len(x), 1, generator=generator), 150, 150, seed)


def logistic(seed: int, train: int = 400, features: int = 200) -> Parts:
    generator = _random(seed)
    x = torch.randn(train + 6000, features, generator=generator)
    logits = 3 * x @ torch.randn(features, 4, generator=generator) / features**0.5
    y = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    return _split(x, y, train, 400 if train < 1000 else 2000, seed)


@cache
def _fashion() -> tuple[Examples, Examples]:
    source = from_torchvision("fashion-mnist", Path(os.environ.get("FASHION_MNIST", "data")))
    assert source.test is not None
    return source.train[torch.arange(12_000)], source.test[torch.arange(4000)]


def fashion(seed: int, train: int = 2000, side: int = 28) -> Parts:
    pool, test = _fashion()
    parts = [*_split(*pool, train, 1000, seed)[:2], test]
    return [(F.adaptive_avg_pool2d(x, side), y) for x, y in parts]


def text(seed: int) -> Parts:
    """Python's language reference, which every installation has, as windows of characters."""
    paragraphs = sorted({" ".join(part.split()) for page in topics.values() for part in page.split("\n\n")})
    order = torch.randperm(len(paragraphs), generator=_random(seed))
    characters = " ".join(paragraphs[index] for index in order)[:29_000]
    codes = (torch.tensor(list(map(ord, characters))) - ord(" ")).clamp(0, ALPHABET - 1)
    train, val, test = codes.tensor_split([5000, 13_000])
    strides = ((train, 1), (val, CONTEXT), (test, CONTEXT))
    windows = [part.unfold(0, CONTEXT + 1, stride) for part, stride in strides]
    return [(window[:, :-1], window[:, 1:]) for window in windows]
