"""A selected tensor, as users see it and as terms do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from .layouts import Layout, layout_of


class Weight(NamedTuple):
    """A selected weight as its layer uses it: what `Penalty.select` returns.

    Attributes:
        name: As in `model.named_parameters()`, without the parts that wrappers add.
        module: The layer, or None for a bare tensor.
        tensor: The weight, computed afresh if it is pruned or parametrized.
    """

    name: str
    module: nn.Module | None
    tensor: Tensor


@dataclass(slots=True, eq=False)
class Site:
    """One selected tensor with its own λ."""

    name: str
    layer: nn.Module | None
    tensor: Tensor
    strength: float = 1.0
    stacked: bool = False  # a stack of matrices over its last two axes

    @property
    def layout(self) -> Layout:
        """A stack is as a convolution with a group for each matrix."""
        return Layout(groups=self.tensor.shape[:-2].numel()) if self.stacked else layout_of(self.layer)

    def holding(self, tensor: Tensor) -> "Site":
        """The same place with a stand-in for its tensor."""
        if tensor is self.tensor:
            return self
        return Site(self.name, self.layer, tensor, self.strength, self.stacked)

    def to_rows(self, tensor: Tensor, by: str = "output") -> Tensor:
        """Anything of its shape, with a row for each "output" or "input" unit."""
        return self.layout.to_rows(self._unstacked(tensor), by)

    def from_rows(self, rows: Tensor, by: str = "output") -> Tensor:
        return self.layout.from_rows(rows, self._unstacked(self.tensor).shape, by).reshape(self.tensor.shape)

    def _unstacked(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, -2) if self.stacked and tensor.ndim > 2 else tensor


Sites = Sequence[Site]


def tensors_of(sites: Sites) -> list[Tensor]:
    return [site.tensor for site in sites]


def holding(sites: Sites, tensors: Sequence[Tensor]) -> list[Site]:
    return [site.holding(tensor) for site, tensor in zip(sites, tensors, strict=True)]


def equally_strong(sites: Sites) -> Iterator[tuple[float, slice]]:
    """Runs of neighbours that share a λ, so that one kernel call can serve each run."""
    start = 0
    for index, site in enumerate(sites):
        if site.strength != sites[start].strength:
            yield sites[start].strength, slice(start, index)
            start = index
    if sites:
        yield sites[start].strength, slice(start, None)
