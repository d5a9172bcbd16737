"""A penalty on the whole network's Lipschitz constant."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from .._checks import check_count, check_number, check_shape
from .._linalg.bounds import is_written_out, padding_gain
from .._linalg.convolution import Convolution
from .._linalg.operators import Operator, operator_of
from .._linalg.power import spectral_norms
from .._lipschitz.capture import Captured, capture
from .._lipschitz.staleness import structure
from .._lipschitz.walk import checked_layers, log_lipschitz
from .._model.running import runnable
from .._model.selection import Catalogue, Patterns
from .._model.wrappers import Model, Resolved
from .._tensors import eagerly, full_precision, widen
from .._terms.memory import Memory
from .._terms.term import Term
from .base import Penalty, Use


class Lipschitz(Penalty):
    """λ·max(0, ln(L/target)), where L is the layers' norms composed along the eval-mode graph.

    Every layer counts towards L; the selection says which of them the penalty may change. Normalisation
    layers are selected by default, because a weight's scale has no effect in front of BatchNorm.

    Args:
        input_shape: One example's shape, without the batch axis.
        target: The L from which the penalty pulls.
        every: In a hook, the steps for which one gradient is reused. It costs a copy of the weights.

    Raises:
        ValueError: When called: as `lipschitz_bound`.

    >>> layer = nn.Linear(1, 1)
    >>> _ = nn.init.constant_(layer.weight, 2 * math.e)
    >>> round(Lipschitz(input_shape=(1,), target=2.0)(layer).item(), 4)
    1.0
    """

    every = 1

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
        return (log - math.log(self.target)).relu().to(like.device, widen(like.new_empty(0)).dtype)

    def _layer_norms(
        self, captured: Captured, module: nn.Module, selected: list[Tensor]
    ) -> dict[str, Tensor]:
        """This walk only collects the layers, so that their iterations can run together."""
        layers = _Layers()
        log_lipschitz(captured, module, layers, selected)
        # Errors multiply along the network, so a layer gets more iterations than in SpectralNorm.
        found = spectral_norms(
            layers.operators, *self._memory.estimation(module, self.training), iterations=2
        )
        return dict(zip(layers.operators, found, strict=True))

    def _lower(self, use: Use) -> Term:
        return super()._lower(use)._replace(every=self.every)

    def _captured(self, module: nn.Module) -> Captured:
        cache = self._traces.of(module)
        signature = self.input_shape, structure(module)
        if cache.get("signature") != signature:
            cache.update(captured=capture(module, self.input_shape), signature=signature)
        return cache["captured"]

    def _check(self, model: Resolved) -> None:
        module = runnable(model, "Lipschitz")
        checked_layers(self._captured(module), module)

    def _options(self) -> dict[str, object]:
        return {"input_shape": self.input_shape, "target": self.target} | (
            {"every": self.every} if self.every > 1 else {}
        )


class _Layers:
    """Follows what `lipschitz_bound` measures for each layer. Until it has their norms, it collects them."""

    is_certain = False

    def __init__(self, norms: dict[str, Tensor] | None = None) -> None:
        self.operators: dict[str, Operator] = {}
        self._norms = norms

    def dense(self, key: str, matrices: Sequence[Tensor]) -> list[float | Tensor]:
        return [self._norm(f"{key}/{i}", matrix, None) for i, matrix in enumerate(matrices)]

    def convolution(self, key: str, convolution: Convolution, weight: Tensor) -> float | Tensor:
        if is_written_out(convolution, weight):
            return self._norm(key, weight, convolution)
        gain, norm = padding_gain(convolution), self._norm(key, weight, replace(convolution, size=None))
        return norm if gain == 1 else gain * norm

    def _norm(self, key: str, weight: Tensor, convolution: Convolution | None) -> float | Tensor:
        if self._norms is not None:
            return self._norms[key]
        self.operators[key] = operator_of(weight, convolution)
        return 1.0
