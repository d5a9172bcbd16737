"""N:M sparsity."""

import math

import torch
from torch import Tensor, nn

from .._core.checks import check_count
from .._core.linalg.balls import soft_threshold
from .._core.model.selection import Patterns
from .._core.model.sites import Site
from .._core.tensors import Scalar, gather, upcast
from .._core.terms.term import Groups, Tally, Term
from .base import Use, WeightPenalty


class NMSparsity(WeightPenalty):
    """λ·Σ|w| over the m − n smallest of every m inputs in a row: the distance from an n:m pattern.

    A convolution's runs are of input channels, at each kernel position. An embedding's lie within a token's
    vector, as those of an output layer that is tied to it.

    To reach the pattern, attach it in proximal mode with `TargetSparsity(1 − n/m, hold=True)`.

    Args:
        n: How many weights of each m stay.
        m: The length of a run of inputs.

    Raises:
        ValueError: n is not below m. When called: a selected layer's inputs are no multiple of m.

    >>> NMSparsity()(torch.tensor([[1.0, -5.0, 2.0, 9.0]]))
    tensor(3.)
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        n: int = 2,
        m: int = 4,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude)
        self.n, self.m = check_count("n", n), check_count("m", m, minimum=2)
        if self.n >= self.m:
            raise ValueError(f"n={n} of m={m} would keep every weight. Pass an n below m, as in 2 and 4.")

    def _runs(self, rows: Tensor, name: str = "A weight") -> Tensor:
        if (inputs := rows.shape[1:].numel() if rows.ndim > 1 else rows.numel()) % self.m:
            raise ValueError(
                f"{name} has {inputs} inputs in a row, which is no multiple of m={self.m}. Exclude it."
            )
        return rows.reshape(-1, self.m)

    def _is_surplus(self, scores: Tensor) -> Tensor:
        lowest = scores.argsort(dim=1, stable=True)[:, : self.m - self.n]
        return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, lowest, True)

    def value(self, weight: Tensor) -> Tensor:
        magnitudes = self._runs(upcast(weight)).abs()
        return (magnitudes * self._is_surplus(magnitudes)).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        """It shrinks the entries for which that costs least."""
        runs = self._runs(weight)
        steps = self._runs(torch.zeros_like(weight.real).add_(step).clamp_min_(1e-30))
        shrunk = soft_threshold(runs, steps)
        costs = shrunk.abs() + (runs - shrunk).abs().square() / (2 * steps)
        return shrunk.where(self._is_surplus(costs), runs).reshape(weight.shape)

    def _as_argument(self, site: Site, tensor: Tensor) -> Tensor:
        """One for each output and kernel position."""
        rows = _as_dense(site).to_rows(tensor)
        if tensor.ndim > 2:
            rows = rows.unflatten(1, (-1, tensor.shape[2:].numel())).transpose(1, 2).flatten(0, 1)
        self._runs(rows, repr(site.name))
        return rows

    def _as_weight(self, site: Site, rows: Tensor) -> Tensor:
        if site.tensor.ndim > 2:
            rows = rows.unflatten(0, (-1, site.tensor.shape[2:].numel())).transpose(1, 2).flatten(1)
        return _as_dense(site).from_rows(rows)

    def _zeroed(self, site: Site) -> Groups:
        rows = self._as_argument(site, gather(site.tensor.detach()))
        magnitudes = self._runs(upcast(rows)).abs()
        may_go = self._is_surplus(magnitudes).flatten()
        return Groups(
            magnitudes.flatten().where(may_go, math.inf),
            Tally.even(rows.numel(), 1)._replace(most=int(may_go.sum())),
            lambda flags: [(site.tensor, self._as_weight(site, flags.view(rows.shape)))],
            arranged=lambda places: places.where(may_go, math.inf),
        )

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        return plain._replace(prox=plain.prox and plain.prox._replace(groups=self._zeroed))

    def _options(self) -> dict[str, object]:
        return {"n": self.n, "m": self.m}


def _as_dense(site: Site) -> Site:
    is_embedding = isinstance(site.layer, nn.Embedding | nn.EmbeddingBag)
    return Site(site.name, None, site.tensor) if is_embedding else site
