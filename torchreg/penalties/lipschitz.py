"""A penalty on the whole network's Lipschitz constant."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import check_count, check_number, check_shape
from .._core.kernels.device import is_capturing
from .._core.linalg.convolution import Convolution
from .._core.linalg.operators import Operator, operator_of
from .._core.linalg.power import spectral_norms
from .._core.model.running import runnable
from .._core.model.selection import Catalogue, Patterns
from .._core.model.wrappers import Model, Resolved
from .._core.tensors import eagerly, full_precision, under_transform, upcast
from .._core.terms.memory import Memory
from .._core.terms.term import Term
from ..lipschitz.capture import Captured
from ..lipschitz.estimates import Estimates, captured_once
from ..lipschitz.walk import checked_layers, log_lipschitz
from .base import Penalty, Use

_LOOK_EVERY = 50  # steps


class Lipschitz(Penalty):
    """λ·max(0, ln(L/target)), where L is the layers' norms composed along the eval-mode graph.

    Every layer counts towards L; the selection says which of them the penalty may change. Normalisation
    layers are selected by default, because a weight's scale has no effect in front of BatchNorm.

    Args:
        input_shape: One example's shape, without the batch axis.
        target: The L from which the penalty pulls. It warns if training settles above it.
        every: In a hook, the steps for which one gradient is reused. It costs a copy of the weights.

    Raises:
        ValueError: When called: as `lipschitz_bound`.

    >>> layer = nn.Linear(1, 1)
    >>> _ = nn.init.constant_(layer.weight, 2 * math.e)
    >>> round(Lipschitz(input_shape=(1,), target=2.0)(layer).item(), 4)
    1.0
    """

    _needs_model = True

    def __init__(
        self,
        strength: float = 1.0,
        *,
        input_shape: Sequence[int],
        target: float = 1.0,
        every: int = 1,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = True,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self.input_shape = check_shape(input_shape)
        self.target = check_number("target", target, positive=True)
        self.every = check_count("every", every)
        self._traces = Memory()

    @eagerly
    def omega(self, model: Model) -> Tensor:
        module = runnable(model, "Lipschitz")
        captured = self._captured(module)
        selected = [p for slot in self._selector.slots(Catalogue(module)) for p in slot.parameters.values()]
        like = next(module.parameters(), captured.example)
        with full_precision(like.device):
            norms = self._layer_norms(captured, module, selected)
            log = log_lipschitz(captured, module, _Layers(norms), selected)
        if self.training and torch.is_grad_enabled() and not (under_transform() or is_capturing(like)):
            self._warn_if_stuck(self._traces.of(module), log)
        return (log - math.log(self.target)).relu().to(upcast(like.new_empty(0)).dtype).to(like.device)

    def _warn_if_stuck(self, cache: dict[str, Any], log: Tensor) -> None:
        steps = cache["steps"] = cache.get("steps", 0) + self.every
        if steps % _LOOK_EVERY >= self.every or "has_warned" in cache:
            return
        seen = cache["seen"] = [*cache.get("seen", ())[-2:], log.exp().item()]
        if len(seen) == 3 and min(seen) > 1.05 * self.target and seen[-1] > 0.95 * seen[0]:
            cache["has_warned"] = True
            warnings.warn(
                f"Lipschitz is not reaching its target of {self.target:g}: the bound stays near "
                f"{seen[-1]:.3g}, because the loss pulls harder. Raise the strength, or scale the loss down.",
                stacklevel=2,
            )

    def _layer_norms(
        self, captured: Captured, module: nn.Module, selected: list[Tensor]
    ) -> dict[str, Tensor]:
        """This walk only collects the layers, so that their iterations can run together."""
        layers = _Layers()
        log_lipschitz(captured, module, layers, selected)
        # Errors multiply along the network, so a layer gets more iterations than in SpectralNorm.
        estimation = self._memory.estimation(module, self.training)
        found = spectral_norms(layers.operators, *estimation, iterations=2)
        return dict(zip(layers.operators, found, strict=True))

    def _term(self, use: Use) -> Term:
        return super()._term(use)._replace(every=self.every)

    def _captured(self, module: nn.Module) -> Captured:
        return captured_once(self._traces.of(module), module, self.input_shape)

    def _check(self, model: Resolved) -> None:
        module = runnable(model, "Lipschitz")
        checked_layers(self._captured(module), module)

    def _options(self) -> dict[str, object]:
        every = {"every": self.every} if self.every > 1 else {}
        return {"input_shape": self.input_shape, "target": self.target, **every}


class _Layers(Estimates):
    """Until it has the layers' norms, it collects their operators."""

    def __init__(self, norms: dict[str, Tensor] | None = None) -> None:
        self.operators: dict[str, Operator] = {}
        self._norms = norms

    def dense(self, key: str, matrices: Sequence[Tensor]) -> list[float | Tensor]:
        return [self.norm(f"{key}/{index}", matrix) for index, matrix in enumerate(matrices)]

    def norm(self, key: str, weight: Tensor, convolution: Convolution | None = None) -> float | Tensor:
        if self._norms is not None:
            return self._norms[key]
        self.operators[key] = operator_of(weight, convolution)
        return 1.0
