"""What `Auto` measures on one validation batch."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .._core.kernels.batching import CPU_PIECE, spans
from .._core.kernels.device import on_the_host
from .._core.optimizers.dispatch import Scaling
from .._core.optimizers.families import decay_rate
from .._core.replicas import summed
from .._core.tensors import Scalar, full_precision, gather, upcast
from ..hooks.modes import Mode
from .overfitting import Sample
from .search import Reading

_SAMPLE = 4096  # entries of each weight from which the size of an update is estimated
_ROUNDING = 1e-3  # of ‖∇Ω‖²; a smaller part across the weights is none
_TINY = 1e-300
_VALIDATION, _TRAINING, _OMEGA, _WEIGHTS = range(4)


class Probe:
    """Begins before the optimizer's update and ends after it."""

    def __init__(
        self, mode: Mode, loss: Tensor, gradients: dict[Tensor, Tensor | None], scales: tuple[Scalar, Scalar]
    ) -> None:
        """`gradients` are the validation loss's. `scales` are the factors on those and on training's."""
        self._mode, self._step, self._loss, self._scales = mode, mode.step, loss, scales
        self._groups = {p: group for group in mode.optimizer.param_groups for p in group["params"]}
        self._moved: list[list[Tensor]] = [[] for _ in mode.given]
        self._grams = [self._gram(term, gradients) for term in range(len(self._moved))]
        self._before: dict[Tensor, Tensor] = {}

    def _gram(self, term: int, validation: dict[Tensor, Tensor | None]) -> Tensor:
        """The inner products of the validation gradient, the training gradient, ∇Ω and the weights."""
        grams = [torch.zeros(4, 4, device=self._loss.device)]
        plan = self._mode.plan
        for weights, omega_gradients in plan.unit_gradients(plan.parts[term], plan.parts[term].measuring):
            self._moved[term] += weights
            columns = [validation[p] for p in weights], map(self._descent, weights), omega_gradients, weights
            grams += [gram.to(self._loss.device) for gram in _inner_products(columns, weights)]
        return torch.stack(grams)  # they are added up on the CPU, since some devices have no float64

    def _descent(self, weight: Tensor) -> Tensor | None:
        gradient = weight.grad
        return -gradient if gradient is not None and self._groups[weight].get("maximize") else gradient

    def before_update(self, scaling: Scaling) -> None:
        """A decoupled penalty has acted, so what moves the weights from here on is the optimizer."""
        if self._mode.name == "decoupled":
            self._before = {p: _sample(p).clone() for weights in self._moved for p in weights}

    def _update_norms(self) -> Tensor:
        changes = [_sample(weight) - before for weight, before in self._before.items()]
        norms = [norm.to(self._loss.device) for norm in torch._foreach_norm(changes)] if changes else []
        return torch.stack(norms) if norms else self._loss.new_zeros(0)

    def _update_squares(self, norms: list[float]) -> dict[Tensor, float]:
        """‖update‖²/lr² of each weight."""
        rates = [float(decay_rate(self._mode.optimizer, self._groups[p])) or math.inf for p in self._before]
        triples = zip(self._before, norms, rates, strict=True)
        return {p: _stride(p) * (norm / rate) ** 2 for p, norm, rate in triples}

    def finish(self, *counts: float) -> tuple[Sample, list[Reading], list[float]]:
        """The counts come back as their sums over the ranks, each of which gets the same figures."""
        scale = torch.as_tensor(self._scales[1], device=getattr(self._scales[1], "device", "cpu"))
        norms, value, scale, *parts = on_the_host([self._update_norms(), self._loss, scale, *self._grams])
        scales = torch.tensor([self._scales[0], scale.item(), 1.0, 1.0], dtype=torch.float64, device="cpu")
        grams = torch.stack([each.double().sum(0) for each in parts]) / scales / scales[:, None]
        squares = self._update_squares(norms.tolist())
        updates = [sum(squares.get(p, 0.0) for p in weights) for weights in self._moved]
        figures = [*grams.flatten().tolist(), *updates, value.item(), *counts]
        *figures, ranks = summed([*figures, 1], self._mode.replicas.group_or_world(), self._loss.device)
        figures = [figure / ranks for figure in figures]
        grams, rest = grams.new_tensor(figures[: grams.numel()]).view_as(grams), figures[grams.numel() :]
        updates, (loss, *means) = rest[: len(updates)], rest[len(updates) :]
        total = grams.sum(0).tolist()
        self.is_training_finite = math.isfinite(total[_TRAINING][_TRAINING])
        held_out, training = (math.log(total[row][row] + _TINY) for row in (_VALIDATION, _TRAINING))
        overconfidence = total[_VALIDATION][_WEIGHTS] - total[_TRAINING][_WEIGHTS]
        sample = Sample(self._step, loss, held_out - training, overconfidence)
        readings = [self._reading(*own, total) for own in zip(grams.tolist(), updates, strict=True)]
        return sample, readings, [ranks * mean for mean in means]

    def _reading(self, gram: Sequence[list[float]], update: float, total: Sequence[list[float]]) -> Reading:
        along = gram[_OMEGA][_WEIGHTS] / (gram[_WEIGHTS][_WEIGHTS] + _TINY)
        across = gram[_OMEGA][_OMEGA] - along * gram[_OMEGA][_WEIGHTS]
        shape = gram[_VALIDATION][_OMEGA] - along * gram[_VALIDATION][_WEIGHTS]
        size = total[_VALIDATION][_VALIDATION]
        return Reading(
            total[_VALIDATION][_WEIGHTS] / math.sqrt(size * total[_WEIGHTS][_WEIGHTS] + _TINY),
            shape / math.sqrt(size * across + _TINY) if across > _ROUNDING * gram[_OMEGA][_OMEGA] else 0.0,
            math.sqrt(gram[_OMEGA][_OMEGA]),
            math.sqrt(update if self._mode.name == "decoupled" else gram[_TRAINING][_TRAINING]),
        )


def _inner_products(columns: Iterable[Iterable[Tensor | None]], weights: list[Tensor]) -> Iterator[Tensor]:
    """A piece at a time, since joining the columns copies them, and one weight may be most of the model."""
    pieces = [
        [piece for part, p in zip(column, weights, strict=True) for piece in _flat(part, p).split(CPU_PIECE)]
        for column in columns
    ]
    for span in spans(pieces[0]):
        rows = torch.cat([upcast(piece) for column in pieces for piece in column[span]]).view(len(pieces), -1)
        with full_precision(rows.device):
            gram = (rows @ rows.mH).real
        del rows  # before the next piece is joined
        yield gram


def _flat(part: Tensor | None, weight: Tensor) -> Tensor:
    part = gather(torch.zeros_like(weight) if part is None else part)
    return (part.to_dense() if part.is_sparse else part).flatten()


def _stride(weight: Tensor) -> int:
    return weight.numel() // _SAMPLE | 1  # odd, so that it does not stay in one column


def _sample(weight: Tensor) -> Tensor:
    return upcast(gather(weight.detach()).flatten()[:: _stride(weight)])
