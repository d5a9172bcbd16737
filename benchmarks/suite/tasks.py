"""The suite's tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Generator, Tensor, nn

from . import data, networks
from .networks import dense, mlp


@dataclass(frozen=True)
class Task:
    data: Callable[[int], data.Parts]
    model: Callable[[int, int], nn.Module] = dense  # from the numbers of features and outputs
    steps: int = 1000
    batch_size: int = 64
    lr: float = 3e-3
    sgd: bool = False
    cosine: bool = False
    decay: float = 1.0  # where the search for the best weight decay begins
    overfits: bool = True
    checks: int = 50  # how often in a run early stopping looks at the validation loss
    patience: int | None = None  # so many looks with no gain end the run, and half as many halve the rate
    augment: Callable[[Tensor, Generator], Tensor] | None = None


def _table(source: str, target: str, **options: object) -> Callable[[int], data.Parts]:
    return partial(data.table, source, target, **options)  # type: ignore[arg-type]


def _fixed(build: Callable[[], nn.Module]) -> Callable[[int, int], nn.Module]:
    return lambda features, outputs: build()


_narrow = partial(dense, width=64)
_smooth = partial(dense, width=64, activation=nn.GELU)
_small_fashion = partial(data.fashion, side=14)

TASKS = {
    "digits": Task(data.digits),
    "noisy-digits": Task(partial(data.digits, flipped=0.2), cosine=True),
    "diabetes": Task(data.diabetes, _narrow, batch_size=32),
    "breast-cancer": Task(data.breast_cancer, _narrow, batch_size=32, cosine=True),
    "college": Task(_table("ISLR/College", "Grad.Rate", val=150), lr=1e-3),
    "cells": Task(_table("modeldata/cells", "class", train=400, dropped=("case",))),
    "attrition": Task(_table("modeldata/attrition", "Attrition", train=500, val=300), _narrow, cosine=True),
    "houses": Task(_table("mosaicData/SaratogaHouses", "price"), _smooth),
    "friedman": Task(data.friedman, cosine=True),
    "waves": Task(data.waves, partial(dense, width=64, activation=nn.Tanh), 1500, 32, 0.01, cosine=True),
    "small-shifted": Task(partial(data.sines, train=500, val=300, width=4 / 3), _smooth),
    "sparse-linear": Task(data.sparse_linear, mlp, 1000, 32, 0.005, sgd=True, cosine=True),
    "fashion-cnn": Task(_small_fashion, _fixed(networks.batchnorm_cnn), 600, cosine=True, decay=3, checks=12),
    "characters": Task(data.text, _fixed(networks.CharacterModel), 500, 16, 8e-3, cosine=True, checks=10),
    "resnet": Task(
        partial(_small_fashion, train=300), _fixed(networks.pretrained), 160, 32, 2e-3, cosine=True, checks=8
    ),
    "batchnorm-sgd": Task(
        partial(data.digits, train=900), networks.batchnorm_mlp, 2400, 32, 0.1, sgd=True, decay=1e-3
    ),
    "few-images": Task(partial(_small_fashion, train=256), steps=800, lr=5e-3, checks=25),
    "plain-cnn": Task(partial(data.fashion, train=1000), _fixed(networks.plain_cnn), 800, 32, checks=16),
    "exact-linear": Task(data.exact_linear, mlp, 1000, 500, 0.02, overfits=False),
    "flipped-validation": Task(
        partial(data.logistic, train=100_000, features=20, flipped=0.3), _narrow, overfits=False
    ),
    "shifted": Task(partial(data.sines, width=4 / 3), _smooth, overfits=False),
    "slow-shifted": Task(partial(data.sines, val=512, width=4 / 3), _smooth, lr=1e-3, overfits=False),
    "noisy-validation": Task(partial(data.sines, val_noise=0.5), _smooth, overfits=False),
    "tiny-validation": Task(partial(data.sines, val=16), _narrow, overfits=False),
    "short-run": Task(partial(_small_fashion, train=10_000), steps=100, overfits=False, checks=10),
    "ames": Task(_table("modeldata/ames", "Sale_Price", train=400)),
    "churn": Task(_table("modeldata/mlc_churn", "churn", train=500, val=300), cosine=True),
    "credit": Task(_table("modeldata/credit_data", "Status", train=400, val=300), _narrow, batch_size=32),
    "concrete": Task(_table("modeldata/concrete", "compressive_strength", train=200), cosine=True),
    "body-weight": Task(_table("openintro/bdims", "wgt", train=150, val=100), _narrow, batch_size=32),
    "olive-oil": Task(_table("dslabs/olive", "area", train=150, val=150, dropped=("region",)), _smooth),
    "fashion-mlp": Task(_small_fashion, cosine=True, checks=25),
    "sentences": Task(
        data.sentences, _fixed(networks.SentenceClassifier), 160, 16, 3e-4, cosine=True, decay=10, checks=8
    ),
    "augmented-cnn": Task(
        _small_fashion, _fixed(networks.batchnorm_cnn), 960, checks=30, augment=data.shifted_and_flipped
    ),
    "few-shot": Task(
        partial(data.sentences, train=240, val=100),
        _fixed(networks.SentenceClassifier),
        180,
        16,
        3e-4,
        decay=10,
        checks=12,
    ),
    "early-stopped": Task(partial(_small_fashion, train=1280), steps=2000, checks=100, patience=6),
    "all-fashion": Task(data.all_fashion, steps=6000, batch_size=128, lr=1e-3, decay=0.3, checks=15),
    "diamonds": Task(_table("ggplot2/diamonds", "price", train=45_000, val=2000), _narrow, overfits=False),
    "ample-classes": Task(partial(data.logistic, train=100_000, features=20), _narrow, overfits=False),
}
MADE_UP = ("friedman", "waves", "small-shifted", "sparse-linear")  # of those that overfit
QUICK = ("digits", "diabetes", "cells", "friedman", "shifted")
