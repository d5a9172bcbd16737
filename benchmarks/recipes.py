"""One measured effect for each recipe, and cautious decay beside plain decay."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean, geometric_mean, stdev

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import torchreg

from .suite import data, networks, training
from .suite.tasks import QUICK, TASKS

_SEEDS = (10, 11, 12)
_FOLDS = 5
_DECAYS = (0.05, 0.16, 0.5, 1.6, 5.0)

Figures = dict[str, float]


def _fit(model: nn.Module, examples: data.Examples, term: torchreg.Activity, steps: int, size: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(examples[0]), (steps, size)):
        optimizer.zero_grad()
        (training.loss(model, (examples[0][rows], examples[1][rows])) + term()).backward()
        optimizer.step()


def sparse_autoencoder(seed: int, is_on: bool) -> Figures:
    (x, _), _, (test, _) = data.digits(seed, train=1000)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
    _fit(model, (x, x), torchreg.Activity(torchreg.L1(1e-4 * is_on), model, "1"), 1000, 64)
    active = (model[:2](test) > 0).float().mean()
    return {
        "active units, %": 100 * active.item(),
        "test error × 1,000": 1e3 * training.loss(model, (test, test)).item(),
    }


def z_loss(seed: int, is_on: bool) -> Figures:
    (train, _, test), model = data.text(seed), networks.CharacterModel()
    _fit(model, train, torchreg.Activity(torchreg.ZLoss(1e-2 * is_on), model, "head", per="token"), 150, 16)
    logits: Tensor = model(test[0])
    return {
        "size of logsumexp": logits.logsumexp(1).abs().mean().item(),
        "test loss": training.loss(model, test).item(),
    }


def confidence_penalty(seed: int, is_on: bool) -> Figures:
    (train, _, test), model = data.digits(seed), networks.dense(64, 10)
    _fit(model, train, torchreg.Activity(torchreg.NegativeEntropy(0.3 * is_on), model, "5"), 1000, 64)
    accuracy = (model(test[0]).argmax(1) == test[1]).float().mean()
    return {"test loss": training.loss(model, test).item(), "accuracy, %": 100 * accuracy.item()}


def _line(
    seed: int, smoothing: float = 0.0, call: str = "", fold: int | None = None
) -> tuple[nn.Module, str, data.Examples]:
    """The line on the digits, its report's call, and the test set. With a call, a refit on all the data."""
    train, val, test = data.digits(seed)
    x, y = (torch.cat(pair) for pair in zip(train, val, strict=True))
    if fold is not None:
        is_held = torch.arange(len(x)) % _FOLDS == fold
        train, val = (x[~is_held], y[~is_held]), (x[is_held], y[is_held])
    train, model = (x, y) if call else train, networks.dense(64, 10)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    handle = None if call else torchreg.regularize(model, optimizer, [val], training.loss, keep_best=True)
    exec(call, {"torchreg": torchreg, "model": model, "optimizer": optimizer})
    for rows in torch.randint(len(train[0]), (1000, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(train[0][rows]), train[1][rows], label_smoothing=smoothing
        ).backward()
        optimizer.step()
        rates.step()
    if handle is not None:
        handle.load_best()
        call = next(line.strip() for line in handle.report().splitlines() if "torchreg.attach" in line)
    return model, call, test


def _figures(models: list[nn.Module], test: data.Examples) -> Figures:
    chances = torch.stack([model(test[0]).softmax(1) for model in models]).mean(0)
    accuracy = (chances.argmax(1) == test[1]).float().mean().item()
    return {"test loss": nn.functional.nll_loss(chances.log(), test[1]).item(), "accuracy, %": 100 * accuracy}


def label_smoothing(seed: int, is_on: bool) -> Figures:
    model, _, test = _line(seed, 0.05 * is_on)
    return _figures([model], test)


def refit(seed: int, is_on: bool) -> Figures:
    model, call, test = _line(seed)
    return _figures([_line(seed, call=call)[0] if is_on else model], test)


def folds(seed: int, is_on: bool) -> Figures:
    runs = [_line(seed, fold=fold) for fold in range(_FOLDS)] if is_on else [_line(seed)]
    return _figures([model for model, *_ in runs], runs[0][2])


def _rows(recipe: Callable[[int, bool], Figures]) -> None:
    def run(seed: int, is_on: bool) -> Figures:
        torch.manual_seed(seed)
        return recipe(seed, is_on)

    runs = [[run(seed, is_on) for seed in _SEEDS] for is_on in (False, True)]
    for key in runs[0][0]:
        columns = [[figures[key] for figures in side] for side in runs]
        cells = " | ".join(f"{fmean(column):.3g} ± {stdev(column):.2g}" for column in columns)
        print(f"| {recipe.__name__.replace('_', ' ')} | {key} | {cells} |", flush=True)


def _tuned_decay(name: str, seed: int, cautious: bool) -> float:
    """The test loss with early stopping, at the strength that validation data chooses."""

    def decay(strength: float, model: nn.Module, optimizer: Optimizer, validation: object) -> None:
        torchreg.attach(torchreg.L2(strength), model, optimizer, mode="decoupled", cautious=cautious)

    task = replace(TASKS[name], checks=25)
    runs = [training.train(task, seed, partial(decay, strength)) for strength in _DECAYS]
    return min(runs, key=lambda run: run["val"])["loss"]


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.filterwarnings("ignore", ".*has flattened")  # too strong is part of the search
    print("| Recipe | Figure | Without | With |\n|---|---|---|---|")
    for recipe in (label_smoothing, refit, folds, sparse_autoencoder, z_loss, confidence_penalty):
        _rows(recipe)
    print("\n| Task | Test loss of cautious decay over plain decay | Range |\n|---|---|---|")
    for name in QUICK:
        ratios = [_tuned_decay(name, seed, True) / _tuned_decay(name, seed, False) for seed in _SEEDS]
        print(f"| {name} | {geometric_mean(ratios):.2f} | {min(ratios):.2f}–{max(ratios):.2f} |", flush=True)


if __name__ == "__main__":
    main()
