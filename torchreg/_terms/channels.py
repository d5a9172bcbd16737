"""The group lasso over channels, whose groups span several tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._structure.groups import ChannelGroups
from .._tensors import Scalar, squared, widen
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
        self._members = [[parameters[name] for name in block.names] for block in groups.blocks]

    def weights(self) -> list[Tensor]:
        return [weight for members in self._members for weight in members]

    def _rows(self) -> list[Tensor]:
        return [_stacked(members) for members in self._members]

    def _totals(self, blocks: Sequence[Tensor]) -> Tensor:
        """Of each group's entries. Unlike index_add, this adds in a fixed order, so replicas stay equal."""
        total = blocks[0].new_zeros(self._groups.number + 1)
        for rows, block in zip(blocks, self._groups.blocks, strict=True):
            total = total.index_put((block.groups,), rows.sum(1), accumulate=True)
        return total[:-1]

    def _spread(self, values: Tensor, otherwise: float) -> list[Tensor]:
        """A value by group, as a column for each block."""
        padded = torch.nn.functional.pad(values, (0, 1), value=otherwise)
        return [padded[block.groups, None] for block in self._groups.blocks]

    def value(self) -> Tensor:
        squares = self._totals([squared(rows) for rows in self._rows()])
        # At a zero group the root's slope is infinite, so such a group is kept out of the graph.
        return (
            (squares.where(squares != 0, 1) * self._pricing.sizes.to(squares)).sqrt() * (squares != 0)
        ).sum()

    def groups(self) -> Groups:
        def masks(flags: Tensor) -> list[tuple[Tensor, Tensor]]:
            found = []
            for members, column in zip(self._members, self._spread(flags, False), strict=True):
                for weight, part in zip(members, column.split([len(w) for w in members]), strict=True):
                    found.append((weight, part.view(-1, *[1] * (weight.ndim - 1)).expand_as(weight)))
            return found

        magnitudes = self._totals([rows.abs() for rows in self._rows()]) / self._groups.sizes
        return Groups(magnitudes, self._pricing.tally, masks)

    def shrink(self, step_of: StepOf, keeps_scale: bool) -> None:
        """As in `shrink_groups_unevenly`: x = w·r/(r + s), where the norm r solves ‖w/(r + s)‖ = 1."""
        olds, limits = self._rows(), torch.finfo(widen(self._members[0][0]).dtype)
        steps = [[step_of(weight) for weight in members] for members in self._members]
        thresholds = [each.clamp_min(limits.tiny**0.25) for each in self._thresholds(steps)]
        norms = self._solve(olds, thresholds, limits.eps)
        squares = self._totals([squared(rows) for rows in olds])
        regrowth = self._regrowth(norms, squares) if keeps_scale else torch.ones_like(norms)
        news = [
            torch.where(stays | (s <= limits.tiny**0.25), old, old * (factor * r / (r + s)))
            for old, s, r, factor, stays in zip(
                olds,
                thresholds,
                self._spread(norms, 0),
                self._spread(regrowth, 1),
                self._spread(self._last_of_their_layers(norms, squares), True),
                strict=True,
            )
        ]
        for members, own, new in zip(self._members, steps, news, strict=True):
            parts = new.split([len(weight) for weight in members])
            for weight, part, (_, limit) in zip(members, parts, own, strict=True):
                part = part.view(weight.shape)
                weight.copy_(part if limit is None else part.clamp(weight - limit, weight + limit))

    def _thresholds(self, steps: list[list[tuple[Scalar, Scalar | None]]]) -> Iterator[Tensor]:
        """λ·η·√size for each entry of each block."""
        costs = self._spread(self._pricing.sizes.sqrt(), 0)
        for members, own, cost in zip(self._members, steps, costs, strict=True):
            rows = _stacked(
                [torch.zeros_like(w).add_(step) for w, (step, _) in zip(members, own, strict=True)]
            )
            yield rows * cost.to(rows)

    def _regrowth(self, norms: Tensor, squares_before: Tensor) -> Tensor:
        """By group, a factor that takes back the shrinking of its layer's median channel, or its own if less.

        A later layer can undo a layer's scale, and a normalisation does so for free. A rising λ would
        therefore shrink all channels into the optimizer's noise, which would then choose among them.
        """
        undoing = (squares_before.sqrt() / norms).where(norms > 0, torch.nan)
        factors = torch.ones_like(norms)
        for groups in self._groups.layers:
            factors[groups] = undoing[groups].clamp(max=undoing[groups].nanmedian())
        return factors.nan_to_num(1.0, 1.0)

    def _solve(self, olds: list[Tensor], thresholds: list[Tensor], eps: float) -> Tensor:
        norms = olds[0].new_zeros(self._groups.number + 1)
        for old, threshold, block in zip(olds, thresholds, self._groups.blocks, strict=True):
            norms.scatter_reduce_(0, block.groups, (old.abs() - threshold).amax(1), "amax")
        norms = norms[:-1]
        for _ in range(50 if norms.is_cpu else 8):  # on an accelerator, testing for the end would stall it
            shifted = [norm + s for norm, s in zip(self._spread(norms, 1), thresholds, strict=True)]
            ratios = [(old / s).square() for old, s in zip(olds, shifted, strict=True)]
            length = self._totals(ratios)
            slope = self._totals([ratio / s for ratio, s in zip(ratios, shifted, strict=True)])
            rise = torch.where(length <= 1, 0, length * (length.sqrt() - 1) / slope)
            norms = norms + rise
            if norms.is_cpu and not (rise > eps**0.75 * norms).any():
                break
        return norms

    def _last_of_their_layers(self, norms: Tensor, squares_before: Tensor) -> Tensor:
        """In a layer that would be left with no channel, the one that was largest."""
        spared = torch.zeros_like(norms, dtype=torch.bool)
        for groups in self._groups.layers:
            largest = groups[squares_before[groups].argmax(keepdim=True)]
            spared[largest] |= ~(norms[groups] > 0).any()
        return spared


def _stacked(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([widen(weight).reshape(len(weight), -1) for weight in weights])
