"""The group lasso over channels, whose groups span several tensors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._structure.groups import ChannelGroups
from .._tensors import squared, widen
from .term import Groups, StepOf


class ChannelNorms:
    def __init__(self, groups: ChannelGroups, parameters: Mapping[str, Tensor]) -> None:
        self._groups = groups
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
            (squares.where(squares != 0, 1) * self._groups.sizes.to(squares)).sqrt() * (squares != 0)
        ).sum()

    def groups(self) -> Groups:
        def masks(flags: Tensor) -> list[tuple[Tensor, Tensor]]:
            found = []
            for members, column in zip(self._members, self._spread(flags, False), strict=True):
                for weight, part in zip(members, column.split([len(w) for w in members]), strict=True):
                    found.append((weight, part.view(-1, *[1] * (weight.ndim - 1)).expand_as(weight)))
            return found

        magnitudes = self._totals([rows.abs() for rows in self._rows()]) / self._groups.sizes
        return Groups(magnitudes, torch.ones_like(magnitudes), masks)

    def shrink(self, step_of: StepOf) -> None:
        """As in `shrink_groups_unevenly`: x = w·r/(r + s), where the norm r solves ‖w/(r + s)‖ = 1."""
        olds, limits = self._rows(), torch.finfo(widen(self._members[0][0]).dtype)
        steps = [[step_of(weight) for weight in members] for members in self._members]
        thresholds = []
        for members, own, cost in zip(
            self._members, steps, self._spread(self._groups.sizes.sqrt(), 0), strict=True
        ):
            sizes = _stacked(
                [torch.zeros_like(w).add_(step) for w, (step, _) in zip(members, own, strict=True)]
            )
            thresholds.append((sizes * cost.to(sizes)).clamp_min(limits.tiny**0.25))
        norms = self._solve(olds, thresholds, limits.eps)
        spared = self._last_of_their_layers(norms, self._totals([squared(rows) for rows in olds]))
        columns = zip(self._spread(norms, 0), self._spread(spared, True), strict=True)
        for members, own, old, threshold, (norm, stays) in zip(
            self._members, steps, olds, thresholds, columns, strict=True
        ):
            new = torch.where(
                stays | (threshold <= limits.tiny**0.25), old, old * (norm / (norm + threshold))
            )
            for weight, part, (_, limit) in zip(
                members, new.split([len(w) for w in members]), own, strict=True
            ):
                part = part.view(weight.shape)
                weight.copy_(part if limit is None else part.clamp(weight - limit, weight + limit))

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
