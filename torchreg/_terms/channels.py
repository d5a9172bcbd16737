"""The group lasso over channels, whose groups span several tensors."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._structure.groups import ChannelGroups
from .._tensors import widen
from .portion_prox import PortionProx, sums_by_group
from .term import Groups, StepOf, Tally


class Pricing(NamedTuple):
    """What a channel counts for: Ω = Σ √size·‖group‖, and the tally gives the share that is gone."""

    sizes: Tensor
    tally: Tally

    @classmethod
    def of(cls, groups: ChannelGroups, count: str) -> "Pricing":
        sizes, tally = groups.sizes, Tally.even(groups.number, 1)
        if count == "macs":
            costs = torch.from_numpy(groups.macs.by_group()).to(sizes)
            sizes = costs * (sizes.sum() / costs.sum())  # so that a strength means about the same either way
            tally = tally._replace(
                of=lambda flags: groups.macs.saved(flags.cpu().numpy()),
                total=groups.macs.total,
                least=costs.min().item(),
            )
        may_go = torch.ones_like(sizes, dtype=torch.bool)
        for layer in groups.layers:
            may_go[layer[0]] &= ~may_go[layer].all()
        return cls(sizes, tally._replace(most=tally.of(may_go)))


class ChannelNorms:
    def __init__(self, groups: ChannelGroups, pricing: Pricing, parameters: Mapping[str, Tensor]) -> None:
        self._groups, self._pricing = groups, pricing
        self._weights = {name: parameters[name] for name in groups.members}

    def weights(self) -> list[Tensor]:
        return list(self._weights.values())

    def _power_sums(self, power: int) -> Tensor:
        """Σ|w|^power for each group."""
        vectors = [name for name, weight in self._weights.items() if weight.ndim == 1]
        others = [name for name, weight in self._weights.items() if weight.ndim > 1]
        norms = [widen(self._weights[name]) for name in vectors]
        norms += [
            torch.linalg.vector_norm(widen(self._weights[name]).flatten(1), power, 1) for name in others
        ]
        groups = torch.cat([self._groups.members[name] for name in vectors + others])
        return sums_by_group(torch.cat(norms).abs() ** power, groups, self._groups.number + 1)[:-1]

    def value(self) -> Tensor:
        squares = self._power_sums(2)
        # At a zero group the root's slope is infinite, so such a group is kept out of the graph.
        roots = (squares.where(squares != 0, 1) * self._pricing.sizes.to(squares)).sqrt()
        return (roots * (squares != 0)).sum()

    def groups(self) -> Groups:
        return Groups(self._power_sums(1) / self._groups.sizes, self._pricing.tally, self._masks)

    def _masks(self, flags: Tensor) -> list[tuple[Tensor, Tensor]]:
        padded = torch.nn.functional.pad(flags, (0, 1), value=False)
        return [
            (weight, padded[self._groups.members[name]].view(-1, *[1] * (weight.ndim - 1)).expand_as(weight))
            for name, weight in self._weights.items()
        ]

    def shrink(self, step_of: StepOf, keeps_scale: bool) -> None:
        portions, costs = self._groups.portions, self._pricing.sizes.sqrt()

        @lru_cache(maxsize=1)  # most models make one portion, which is then gathered once
        def gathered(index: int) -> PortionProx:
            return PortionProx(portions[index], self._weights, step_of, costs[portions[index].span])

        before = self._power_sums(2).sqrt()
        norms = torch.cat([gathered(index).solve() for index in range(len(portions))])
        factors = self._regrowth(before, norms) if keeps_scale else torch.ones_like(norms)
        spared = self._last_of_their_layers(before, norms)
        for index, portion in reversed(list(enumerate(portions))):
            gathered(index).apply(norms[portion.span], factors[portion.span], spared[portion.span])

    def _regrowth(self, before: Tensor, norms: Tensor) -> Tensor:
        """By group, a factor that takes back the shrinking of its layer's median channel, or its own if less.

        A later layer can undo a layer's scale, and a normalisation does so for free. A rising λ would
        therefore shrink all channels into the optimizer's noise, which would then choose among them.
        """
        undoing = (before / norms).where(norms > 0, torch.nan)
        factors = torch.ones_like(norms)
        for groups in self._groups.layers:
            factors[groups] = undoing[groups].clamp(max=undoing[groups].nanmedian())
        return factors.nan_to_num(1.0, 1.0)

    def _last_of_their_layers(self, before: Tensor, norms: Tensor) -> Tensor:
        """In a layer that would be left with no channel, the one that was largest."""
        spared = torch.zeros_like(norms, dtype=torch.bool)
        for groups in self._groups.layers:
            largest = groups[before[groups].argmax(keepdim=True)]
            spared[largest] |= ~(norms[groups] > 0).any()
        return spared
