"""What `Auto` measures on one validation batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._tensors import Scalar, full_precision, widen
from ._search import Reading
from ._steering import Run

_SAMPLE = 4096  # entries of each weight from which the size of an update is estimated


class Probe:
    """Begins before the optimizer's update and ends after it."""

    def __init__(
        self,
        training: Run,
        loss: Tensor,
        gradients: dict[int, Tensor | None],
        scales: tuple[Scalar, Scalar],
    ) -> None:
        """`gradients` are the validation loss's by parameter id. `scales` are on those and on training's."""
        self._training, self._loss, self._scales = training, loss, scales
        self._groups = {id(p): group for group in training.optimizer.param_groups for p in group["params"]}
        self._moved: list[list[Tensor]] = [[] for _ in training.given_strengths()]
        self._grams = [self._gram(term, gradients) for term in range(len(self._moved))]
        self._before = (
            {id(p): _sample(p).clone() for p in training.penalised()} if training.is_decoupled else {}
        )

    def _gram(self, term: int, validation: dict[int, Tensor | None]) -> Tensor:
        """The inner products of the validation gradient, the training gradient, ∇Ω and the weights."""
        total = torch.zeros(4, 4, dtype=torch.float32, device=self._loss.device)
        for parameters, omega_gradients in self._training.omega_gradients(term):
            self._moved[term] += parameters
            columns = (
                [validation[id(p)] for p in parameters],
                list(map(self._descent, parameters)),
                omega_gradients,
                parameters,
            )
            rows = torch.stack([_joined(column, parameters) for column in columns])
            with full_precision(rows.device):
                total = total + (rows @ rows.mH).real.to(total.device)
        return total

    def _descent(self, parameter: Tensor) -> Tensor | None:
        gradient = parameter.grad
        return -gradient if gradient is not None and self._groups[id(parameter)].get("maximize") else gradient

    def _update_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        """‖update‖/lr."""
        total = self._loss.new_zeros((), dtype=torch.float32)
        if not (self._training.is_decoupled and parameters):
            return total
        before = [self._before[id(p)] for p in parameters]
        rates = [float(self._groups[id(p)]["lr"]) for p in parameters]
        changes = torch._foreach_sub(list(map(_sample, parameters)), before)
        factors = [
            math.sqrt(_stride(p)) / rate if rate else 0.0 for p, rate in zip(parameters, rates, strict=True)
        ]
        norms = torch._foreach_mul(torch._foreach_norm(changes), factors)
        return torch.stack([norm.to(total.device) for norm in norms]).norm()

    def finish(self, starts_round: bool) -> tuple[float, bool, list[Reading]]:
        """The loss, whether its batch starts a round, and a reading per term, all equal on every rank."""
        updates = torch.stack([self._update_norm(parameters) for parameters in self._moved]).tolist()
        figures = [self._loss.item(), float(starts_round)]
        for gram, update in zip(torch.stack(self._grams).tolist(), updates, strict=True):
            figures += self._reading(gram, update)
        loss, starts, *rest = self._mean_over_ranks(figures)
        size = len(Reading._fields)
        return loss, starts > 0, [Reading(*rest[at : at + size]) for at in range(0, len(rest), size)]

    def _reading(self, gram: list[list[float]], update_norm: float) -> Reading:
        validation, training, omega, weights = range(4)
        scales = [*map(float, self._scales), 1.0, 1.0]
        norms = [math.sqrt(gram[row][row]) / scales[row] for row in range(4)]

        def slope(row: int, along: int) -> float:
            return gram[row][along] / (scales[row] * scales[along]) / (norms[along] or 1)

        return Reading(
            validation_slope=slope(validation, omega),
            training_slope=slope(training, omega),
            validation_norm=norms[validation],
            training_norm=norms[training],
            omega_norm=norms[omega],
            pace=update_norm if self._training.is_decoupled else norms[training],
            scale_slope=slope(validation, weights),
            alignment=slope(omega, weights) / (norms[omega] or 1),
            agreement=slope(validation, training) / (norms[validation] or 1),
        )

    def _mean_over_ranks(self, figures: list[float]) -> list[float]:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return figures
        group = self._training.replicas
        total = torch.tensor(figures, dtype=torch.float64, device=self._loss.device)
        torch.distributed.all_reduce(total, group=group)
        return (total / torch.distributed.get_world_size(group)).tolist()


def _joined(gradients: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> Tensor:
    pairs = zip(gradients, parameters, strict=True)
    dense = [torch.zeros_like(p) if g is None else g.to_dense() if g.is_sparse else g for g, p in pairs]
    return torch.cat([widen(gradient).flatten() for gradient in dense])


def _stride(weight: Tensor) -> int:
    return weight.numel() // _SAMPLE | 1  # odd, so that it does not stay in one column


def _sample(weight: Tensor) -> Tensor:
    return widen(weight.detach().flatten()[:: _stride(weight)])
