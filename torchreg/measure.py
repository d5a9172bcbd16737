"""Sparsity and per-layer norms."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._core.checks import check_choice
from ._core.model.selection import Catalogue, Patterns, Selector
from ._core.model.sites import Site, tensors_of
from ._core.model.wrappers import Model, as_model
from ._core.tensors import gather, share_of_zeros
from ._core.terms.spectral import Spectra
from .penalties.base import Use
from .penalties.shrinkage import L1, L2
from .penalties.spectral import SpectralNorm

_USUAL = Selector()
_HEADINGS = ("layer", "shape", "size", "L1", "L2", "sigma", "sparsity")


def _sites(model: Model, selector: Selector = _USUAL) -> list[Site]:
    return [slot.site() for slot in selector.slots(Catalogue(as_model(model)))]


@torch.no_grad()
def sparsity(model: Model, *, include: Patterns = None, exclude: Patterns = None) -> float:
    """The share of weights that are exactly zero. Frozen weights count; biases and norms do not.

    Args:
        model: A module, a tensor or an iterable of tensors.
        include: As in a penalty.
        exclude: As in a penalty.

    >>> sparsity(torch.tensor([0.0, 1e-9, 0.0, 3.0]))
    0.5
    """
    return share_of_zeros(tensors_of(_sites(model, Selector.of(include, exclude))))


@torch.no_grad()
def active(layer: nn.Module, by: str = "input") -> Tensor:
    """The indices of a layer's features or units that have a weight other than zero.

    Args:
        layer: One with a `weight`, such as nn.Linear or nn.Conv2d.
        by: "input" for features or input channels, "output" for neurons or filters.

    Raises:
        TypeError: The layer has no weight.

    >>> layer = nn.Linear(3, 1)
    >>> layer.weight.data = torch.tensor([[2.0, 0.0, -1.0]])
    >>> active(layer)
    tensor([0, 2])
    """
    check_choice("by", by, ("input", "output"))
    sites = _sites(layer, Selector(norms=True)) if isinstance(layer, nn.Module) else []
    for site in sites:
        if site.name == "weight":
            return (site.layout.to_rows(gather(site.tensor), by) != 0).any(1).nonzero()[:, 0]
    raise TypeError(f"active needs one layer with a weight, such as model[0], not a {type(layer).__name__}.")


@dataclass(frozen=True)
class Summary:
    """What `summary` returns. It prints as a table, and iterating over it yields the records.

    Attributes:
        records: A dict for each weight, with "name", "shape", "size", "l1", "l2", "sigma" and "sparsity".
    """

    records: list[dict[str, Any]]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        rows = [_HEADINGS, *map(_cells, self.records)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for name, *figures in rows:
            aligned = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True)]
            lines.append("  ".join([name.ljust(widths[0]), *aligned]))
        return "\n".join(lines)


def _cells(record: dict[str, Any]) -> tuple[str, ...]:
    shape = "x".join(map(str, record["shape"]))
    norms = [f"{record[key]:.4g}" for key in ("l1", "l2", "sigma")]
    return record["name"], shape, f"{record['size']:,}", *norms, f"{record['sparsity']:.1%}"


def _sigma(spectra: Spectra, site: Site) -> float:
    """NaN for a weight that `SpectralNorm` refuses."""
    try:
        return spectra.value([site]).item()
    except ValueError:
        return math.nan


@torch.no_grad()
def summary(model: nn.Module, input_shape: Sequence[int] | None = None, *, conv: str = "operator") -> Summary:
    """Each weight's size, norms and sparsity. L2 is √Σw²; σ is as in `SpectralNorm`, converged.

    Args:
        model: It is left as it is.
        input_shape: One example's shape, to measure each convolution at its real size.
        conv: As in `SpectralNorm`.

    >>> layer = nn.Linear(2, 2)
    >>> layer.weight.data = torch.tensor([[3.0, 0.0], [0.0, -4.0]])
    >>> summary(layer)
    layer   shape  size  L1  L2  sigma  sparsity
    weight    2x2     4   7   5      4     50.0%
    """
    resolved = as_model(model)
    l1, l2 = L1()._term(Use(resolved)), L2()._term(Use(resolved))
    spectra = SpectralNorm(squared=False, conv=conv, input_shape=input_shape)._measuring(resolved)
    return Summary(
        [
            {
                "name": site.name,
                "shape": tuple(site.tensor.shape),
                "size": site.tensor.numel(),
                "l1": l1.value([site]).item(),
                "l2": l2.value([site]).sqrt().item(),
                "sigma": _sigma(spectra, site),
                "sparsity": share_of_zeros([site.tensor]),
            }
            for site in _sites(resolved)
        ]
    )
