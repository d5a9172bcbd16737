"""The group lasso over channels, whose groups span several tensors."""

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.linalg.groups import sums_by_group
from .._core.tensors import in_float64, upcast
from .._core.terms.term import Groups, StepOf, Tally
from .chunk_prox import ChunkProx
from .groups import ChannelGroups


class Pricing(NamedTuple):
    """What a channel counts for: Ω = Σ √size·‖group‖, and the tally gives the share that is gone."""

    sizes: Tensor
    tally: Tally
    costs: Tensor
    multiple: int

    @classmethod
    def of(cls, groups: ChannelGroups, count: str, multiple: int) -> "Pricing":
        sizes, costs, tally = groups.sizes, torch.ones_like(groups.sizes), Tally.even(groups.number, 1)
        if count == "macs":
            costs = torch.from_numpy(groups.macs.by_group()).to(sizes.dtype).to(sizes.device)
            sizes = costs * (sizes.sum() / costs.sum())  # so that a strength means about the same either way
            tally = tally._replace(
                of=lambda flags: groups.macs.saved(flags.cpu().numpy()),
                total=groups.macs.total,
                least=costs.min().item(),
            )
        places = in_float64(torch.arange(groups.number, device=sizes.device))
        may_go = _arranged(groups, multiple, places).isfinite()
        return cls(sizes, tally._replace(most=tally.of(may_go)), costs, multiple)


def _arranged(groups: ChannelGroups, multiple: int, places: Tensor) -> Tensor:
    """Each layer's groups go in bundles that leave a multiple of channels, and its last bundle stays."""
    places = places.clone()
    for number, (own, each, width, is_whole) in enumerate(groups.layers):
        size = multiple // math.gcd(multiple, each)
        own = own.to(places.device)
        own = own[places[own].argsort(stable=True)]
        first = next((count for count in range(1, size + 1) if (width - count * each) % multiple == 0), size)
        bundles = (torch.arange(len(own), device=own.device) + size - first) // size
        counts = bundles.bincount()
        if size > 1:  # the offset keeps two layers' bundles apart
            places[own] = (sums_by_group(places[own], bundles, len(counts)) / counts + 1e-6 * number)[bundles]
        if is_whole or counts[-1] < (size if len(counts) > 1 else first):
            places[own[bundles == bundles[-1]]] = math.inf
    return places


class ChannelNorms:
    def __init__(self, groups: ChannelGroups, pricing: Pricing, parameters: Mapping[str, Tensor]) -> None:
        self._groups, self._pricing = groups, pricing
        self._weights = {name: parameters[name] for name in groups.members}

    def weights(self) -> list[Tensor]:
        return list(self._weights.values())

    def _rows(self, name: str, tensor: Tensor) -> Tensor:
        count = len(self._groups.members[name])
        return upcast(tensor).transpose(0, self._groups.axes[name]).reshape(count, -1)

    def _totals(self, by_row: Mapping[str, Tensor]) -> Tensor:
        groups = torch.cat([self._groups.members[name] for name in by_row])
        values = torch.cat(list(by_row.values()))  # the model may have moved since it was traced
        return sums_by_group(values, groups.to(values.device), self._groups.number + 1)[:-1]

    def _power_sums(self, power: int) -> Tensor:
        """Σ|w|^power for each group."""
        vectors = {name: upcast(weight) for name, weight in self._weights.items() if weight.ndim == 1}
        norms = {
            name: torch.linalg.vector_norm(self._rows(name, weight), power, 1)
            for name, weight in self._weights.items()
            if weight.ndim > 1
        }
        return self._totals({name: norm.abs() ** power for name, norm in (vectors | norms).items()})

    def _slopes(self) -> Tensor:
        weights = self._weights.items()
        by_row = {name: self._rows(name, w * (0 if w.grad is None else w.grad)).sum(1) for name, w in weights}
        return self._totals(by_row) / self._pricing.costs.sqrt()

    def value(self) -> Tensor:
        squares = self._power_sums(2)
        # At a zero group the root's slope is infinite, so such a group is kept out of the graph.
        roots = (squares.where(squares != 0, 1) * self._pricing.sizes.to(squares)).sqrt()
        return (roots * (squares != 0)).sum()

    def groups(self) -> Groups:
        arranged = partial(_arranged, self._groups, self._pricing.multiple)
        sums = self._power_sums(1)
        magnitudes = sums / self._groups.sizes.to(sums.device)
        return Groups(magnitudes, self._pricing.tally, self._masks, self._slopes, arranged)

    def _masks(self, flags: Tensor) -> list[tuple[Tensor, Tensor]]:
        padded, masks = torch.nn.functional.pad(flags, (0, 1), value=False), []
        for name, weight in self._weights.items():
            shape = [-1 if axis == self._groups.axes[name] else 1 for axis in range(weight.ndim)]
            masks.append((weight, padded[self._groups.members[name]].view(shape).expand_as(weight)))
        return masks

    def _whole_layers(self) -> list[Tensor]:
        return [layer.groups for layer in self._groups.layers if layer.is_whole]

    def shrink(self, step_of: StepOf, keeps_scale: bool) -> None:
        chunks, costs = self._groups.chunks, self._pricing.sizes.sqrt()

        @lru_cache(maxsize=1)  # most models make one chunk, which is then gathered once
        def gathered(index: int) -> ChunkProx:
            chunk = chunks[index]
            return ChunkProx(chunk, self._weights, self._groups.axes, step_of, costs[chunk.span])

        before = self._power_sums(2).sqrt()
        norms = torch.cat([gathered(index).solve() for index in range(len(chunks))])
        factors = self._regrowth(before, norms) if keeps_scale else torch.ones_like(norms)
        spared = self._last_of_their_layers(before, norms)
        for index, chunk in reversed(list(enumerate(chunks))):
            gathered(index).apply(norms[chunk.span], factors[chunk.span], spared[chunk.span])

    def _regrowth(self, before: Tensor, norms: Tensor) -> Tensor:
        """By group, a factor that undoes the shrinking, as far as it shrank the layer's median channel.

        A later layer can undo a layer's scale, and a normalisation does so for free. A rising λ would
        therefore shrink all channels into the optimizer's noise, which would then choose among them.
        """
        undoing = (before / norms).where(norms > 0, torch.nan)
        factors = torch.ones_like(norms)
        for groups in self._whole_layers():
            factors[groups] = undoing[groups].clamp(max=undoing[groups].nanmedian())
        return factors.nan_to_num(1.0, 1.0)

    def _last_of_their_layers(self, before: Tensor, norms: Tensor) -> Tensor:
        """In a layer that would be left with no channel, the one that was largest."""
        spared = torch.zeros_like(norms, dtype=torch.bool)
        for groups in self._whole_layers():
            largest = groups[before[groups].argmax(keepdim=True)]
            spared[largest] |= ~(norms[groups] > 0).any()
        return spared
