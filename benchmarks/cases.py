"""Each case three ways: with torchreg, as users write it today, and with Keras where it is installed."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchreg

from .timing import Action

STRENGTH = 1e-4
LEARNING_RATE = 1e-3


class _IdleSGD(torch.optim.SGD):
    """Its step does nothing, so timing it times the hook, with PyTorch's dispatch."""

    def step(self, closure: None = None) -> None: ...  # type: ignore[override]


class _IdleAdam(torch.optim.Adam):
    def step(self, closure: None = None) -> None: ...  # type: ignore[override]


class Bench:
    """A model with gradients and Adam's state, as in the middle of training."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.weights = [weight.tensor for weight in torchreg.L2().select(model)]
        self.device = self.weights[0].device
        self._start = [weight.detach().clone() for weight in self.weights]
        self.gradients = [1e-2 * torch.randn_like(weight) for weight in self.weights]
        self.squares = [gradient.square() + 1e-5 for gradient in self.gradients]
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        """Repeated shrinking would otherwise end on zeros."""
        for weight, start, gradient in zip(self.weights, self._start, self.gradients, strict=True):
            weight.copy_(start).grad = gradient

    @torch.no_grad()
    def one_pass(self) -> None:
        torch._foreach_add_(self.gradients, self.weights, alpha=STRENGTH)

    def hook(self, penalty: torchreg.Penalty, *, adam: bool = False, **options: Any) -> Action:
        optimizer = (_IdleAdam if adam else _IdleSGD)(self.model.parameters(), LEARNING_RATE)
        known = dict(zip(self.weights, self.squares, strict=True))
        for weight in self.model.parameters() if adam else ():
            squares = known[weight] if weight in known else torch.full_like(weight, 1e-4)
            optimizer.state[weight] = {"step": torch.tensor(1000.0), "exp_avg_sq": squares}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torchreg does not know the step|GroupLasso shrinks")
            torchreg.attach(penalty, self.model, optimizer, **options)
        return optimizer.step

    def term(self, formula: Callable[[Tensor], Tensor]) -> Action:
        return lambda: (STRENGTH * sum(map(formula, self.weights))).backward()  # type: ignore[union-attr]

    def keras(self, **strengths: float) -> Action | None:
        if importlib.util.find_spec("keras") is None:
            return None
        os.environ["KERAS_BACKEND"] = "torch"
        os.environ["KERAS_TORCH_DEVICE"] = self.device.type
        import keras

        name = "L1L2" if len(strengths) > 1 else next(iter(strengths)).upper()
        return self.term(getattr(keras.regularizers, name)(**strengths))

    @torch.no_grad()
    def threshold_by_hand(self, adam: bool) -> None:
        for weight, squares in zip(self.weights, self.squares, strict=True):
            step = LEARNING_RATE / ((squares / 0.63).sqrt() + 1e-8) if adam else LEARNING_RATE
            weight.copy_(weight.sign() * (weight.abs() - STRENGTH * step).clamp_min(0))

    def reference_by_hand(self) -> Action:
        starts = dict(zip(self.weights, self._start, strict=True))
        return self.term(lambda weight: (weight - starts[weight]).pow(2).sum())

    @torch.no_grad()
    def group_threshold_by_hand(self) -> None:
        for weight in self.weights:
            norms = weight.flatten(1).norm(dim=1).view(-1, *[1] * (weight.ndim - 1))
            weight.copy_(
                weight * (1 - STRENGTH * LEARNING_RATE * weight[0].numel() ** 0.5 / norms).clamp_min(0)
            )

    def spectral_by_hand(self) -> Action:
        """One vector and one power iteration per step, as in torch.nn.utils.spectral_norm."""
        lefts = {weight: torch.randn(len(weight), device=self.device) for weight in self.weights}

        def sigma_squared(weight: Tensor) -> Tensor:
            matrix = weight.flatten(1)
            with torch.no_grad():
                right = F.normalize(lefts[weight] @ matrix, dim=0)
                lefts[weight] = F.normalize(matrix @ right, dim=0)
            return (lefts[weight] @ (matrix @ right)).square()

        return self.term(sigma_squared)


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[[Bench], Action]
    by_hand: Callable[[Bench], Action]
    keras: Callable[[Bench], Action | None] = lambda bench: None


def _l1(weight: Tensor) -> Tensor:
    return weight.abs().sum()


def _l2(weight: Tensor) -> Tensor:
    return weight.pow(2).sum()


def _elastic(weight: Tensor) -> Tensor:
    return 0.5 * _l1(weight) + 0.5 * _l2(weight)


def _groups(weight: Tensor) -> Tensor:
    return weight[0].numel() ** 0.5 * weight.flatten(1).norm(dim=1).sum()


class _PseudoHuber(torchreg.WeightPenalty):
    """A user's own."""

    def value(self, weight: Tensor) -> Tensor:
        return (1 + weight.square()).sqrt().sum()


def _loss_term(bench: Bench, penalty: torchreg.Penalty) -> Action:
    return lambda: penalty(bench.model).backward()


L1, L2, ELASTIC = torchreg.L1(STRENGTH), torchreg.L2(STRENGTH), torchreg.ElasticNet(STRENGTH)
MCP, GROUPS = torchreg.MCP(STRENGTH, threshold=0.05), torchreg.GroupLasso(STRENGTH)
CASES = [
    Case(
        "L2SP hook",
        lambda b: b.hook(torchreg.L2SP(STRENGTH, reference=b.model.state_dict())),
        Bench.reference_by_hand,
    ),
    Case("group lasso hook", lambda b: b.hook(GROUPS), lambda b: b.term(_groups)),
    Case(
        "proximal group lasso, SGD",
        lambda b: b.hook(GROUPS, mode="proximal"),
        lambda b: b.group_threshold_by_hand,
    ),
    Case("MCP hook, compiled", lambda b: b.hook(MCP, compile=True), lambda b: b.term(MCP.value)),
    Case(
        "own penalty, compiled",
        lambda b: b.hook(_PseudoHuber(STRENGTH), compile=True),
        lambda b: b.term(_PseudoHuber().value),
    ),
    Case("L2 hook", lambda b: b.hook(L2), lambda b: b.term(_l2), lambda b: b.keras(l2=1.0)),
    Case("L1 hook", lambda b: b.hook(L1), lambda b: b.term(_l1), lambda b: b.keras(l1=1.0)),
    Case(
        "elastic net hook",
        lambda b: b.hook(ELASTIC),
        lambda b: b.term(_elastic),
        lambda b: b.keras(l1=0.5, l2=0.5),
    ),
    Case("L1 hook, compiled", lambda b: b.hook(L1, compile=True), lambda b: b.term(_l1)),
    Case("elastic net hook, compiled", lambda b: b.hook(ELASTIC, compile=True), lambda b: b.term(_elastic)),
    Case(
        "proximal L1, SGD",
        lambda b: b.hook(L1, mode="proximal"),
        lambda b: lambda: b.threshold_by_hand(False),
    ),
    Case(
        "proximal L1, Adam",
        lambda b: b.hook(L1, mode="proximal", adam=True),
        lambda b: lambda: b.threshold_by_hand(True),
    ),
    Case(
        "proximal L1, Adam, compiled",
        lambda b: b.hook(L1, mode="proximal", adam=True, compile=True),
        lambda b: lambda: b.threshold_by_hand(True),
    ),
    Case(
        "spectral hook, reshape",
        lambda b: b.hook(torchreg.SpectralNorm(STRENGTH, conv="reshape")),
        Bench.spectral_by_hand,
    ),
    Case(
        "L2 loss term",
        lambda b: _loss_term(b, L2),
        lambda b: b.term(_l2),
        lambda b: b.keras(l2=1.0),
    ),
    Case(
        "L1 loss term",
        lambda b: _loss_term(b, L1),
        lambda b: b.term(_l1),
        lambda b: b.keras(l1=1.0),
    ),
]
