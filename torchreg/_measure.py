"""Sparsity and per-layer norms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._models import Model, as_model
from ._penalties.shrinkage import L1, L2
from ._penalties.spectral import SpectralNorm
from ._selection import Selector, Weight
from ._tensors import share_of_zeros


def _weights(model: Model) -> list[Weight]:
    return [slot.weight() for slot in Selector().slots(as_model(model))]


@torch.no_grad()
def sparsity(model: Model) -> float:
    """The share of weights that are exactly zero. Frozen weights count; biases and norms do not.

    >>> sparsity(torch.tensor([0.0, 1e-9, 0.0, 3.0]))
    0.5
    """
    return share_of_zeros([weight.tensor for weight in _weights(model)])


@dataclass(frozen=True)
class Summary:
    """Prints as a table. `records` has a plain dict per layer, and iterating yields those."""

    records: list[dict[str, Any]]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("layer", "shape", "size", "L1", "L2", "σ", "sparsity")]
        for record in self:
            norms: Any = (f"{record[key]:.4g}" for key in ("l1", "l2", "sigma"))
            shape = "×".join(map(str, record["shape"]))
            rows.append((record["name"], shape, f"{record['size']:,}", *norms, f"{record['sparsity']:.1%}"))
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows
        )


@torch.no_grad()
def summary(model: nn.Module, input_shape: Sequence[int] | None = None) -> Summary:
    """Each weight's size, norms and sparsity. L2 is √Σw²; σ is as in `SpectralNorm`, converged.

    >>> layer = nn.Linear(2, 2)
    >>> layer.weight.data = torch.tensor([[3.0, 0.0], [0.0, -4.0]])
    >>> summary(layer)
    layer   shape  size  L1  L2  σ  sparsity
    weight    2×2     4   7   5  4     50.0%
    """
    resolved = as_model(model)
    spectral = SpectralNorm(squared=False, input_shape=input_shape)
    spectral._check(resolved)
    return Summary(
        [
            {
                "name": weight.name,
                "shape": tuple(weight.tensor.shape),
                "size": weight.tensor.numel(),
                "l1": L1()(weight.tensor).item(),
                "l2": L2()(weight.tensor).sqrt().item(),
                "sigma": spectral._total(resolved, [weight]).item(),
                "sparsity": sparsity(weight.tensor),
            }
            for weight in _weights(resolved)
        ]
    )
