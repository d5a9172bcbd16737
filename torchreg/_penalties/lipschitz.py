"""A penalty on the whole network's Lipschitz constant."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from .._checks import check_number, check_shape
from .._linalg.bounds import is_written_out, padding_gain
from .._linalg.convolution import Convolution
from .._linalg.operators import Matrix, Operator, operator_of
from .._linalg.power import spectral_norms
from .._lipschitz.capture import Captured, capture, structure
from .._lipschitz.walk import log_lipschitz
from .._model.running import runnable
from .._model.selection import Catalogue, Patterns
from .._model.wrappers import Model, Resolved
from .._tensors import eagerly, full_precision, widen
from .._terms.memory import Estimation, Memory
from .base import Penalty


class Lipschitz(Penalty):
    """λ·max(0, ln(L/target)), where L is the layers' norms composed along the eval-mode graph.

    Every layer counts towards L; the selection says which of them the penalty may change. Normalisation
    layers are selected by default, because a weight's scale has no effect in front of BatchNorm.

    Args:
        input_shape: One example's shape, without the batch axis.
        target: The L from which the penalty pulls.

    Raises:
        ValueError: When called: as `lipschitz_bound`.

    >>> layer = nn.Linear(1, 1)
    >>> _ = nn.init.constant_(layer.weight, 2 * math.e)
    >>> round(Lipschitz(input_shape=(1,), target=2.0)(layer).item(), 4)
    1.0
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        input_shape: Sequence[int],
        target: float = 1.0,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = True,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self.input_shape = check_shape(input_shape)
        self.target = check_number("target", target, positive=True)
        self._traces = Memory()

    @eagerly
    def omega(self, model: Model) -> Tensor:
        module = runnable(model, "Lipschitz")
        captured = self._captured(module)
        selected = [p for slot in self._selector.slots(Catalogue(module)) for p in slot.parameters.values()]
        like = next(module.parameters(), captured.example)
        with full_precision(like.device):
            norms = _Estimates(self._memory.estimation(module, self.training))
            log = log_lipschitz(captured, module, norms, selected)
        return (log - math.log(self.target)).relu().to(like.device, widen(like.new_empty(0)).dtype)

    def _captured(self, module: nn.Module) -> Captured:
        cache = self._traces.of(module)
        signature = self.input_shape, structure(module)
        if cache.get("signature") != signature:
            cache.update(captured=capture(module, self.input_shape), signature=signature)
        return cache["captured"]

    def _check(self, model: Resolved) -> None:
        module = runnable(model, "Lipschitz")
        log_lipschitz(self._captured(module), module, None)

    def _options(self) -> dict[str, object]:
        return {"input_shape": self.input_shape, "target": self.target}


class _Estimates:
    """Differentiable norms that follow what `lipschitz_bound` will measure for each layer."""

    def __init__(self, estimation: Estimation) -> None:
        self._estimation = estimation

    def dense(self, key: str, matrices: Sequence[Tensor]) -> list[Tensor]:
        return self._norms({f"{key}/{i}": Matrix(matrix) for i, matrix in enumerate(matrices)})

    def convolution(self, key: str, convolution: Convolution, weight: Tensor) -> Tensor:
        if is_written_out(convolution, weight):
            return self._norms({key: operator_of(weight, convolution)})[0]
        unbounded = operator_of(weight, replace(convolution, size=None))
        return padding_gain(convolution) * self._norms({key: unbounded})[0]

    def _norms(self, operators: dict[str, Operator]) -> list[Tensor]:
        # Errors multiply along the network, so each layer gets more iterations than SpectralNorm gives it.
        return spectral_norms(operators, *self._estimation, iterations=2)
