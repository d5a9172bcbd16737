"""The group lasso's prox for groups that span tensors, with a step size for each weight."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._core.kernels.device import has_converged, newton_steps
from .._core.linalg.groups import sums_by_group
from .._core.terms.term import StepOf
from .chunks import Chunk


class ChunkProx:
    """As in `shrink_groups_unevenly`: x = w·r/(r + s), where the norm r solves ‖w/(r + s)‖ = 1.

    A weight's threshold s is λ·η times its group's cost.
    """

    def __init__(
        self,
        chunk: Chunk,
        weights: Mapping[str, Tensor],
        axes: Mapping[str, int],
        step_of: StepOf,
        costs: Tensor,
    ) -> None:
        self._blocks, self._number = chunk.blocks, len(costs)
        self._weights = {name: weight.transpose(0, axes[name]) for name, weight in weights.items()}
        self._olds, self._thresholds, self._limits = [], [], []
        for block in chunk.blocks:
            parts, steps, limits = [], [], []
            for name, which, _ in block.members:
                step, limit = step_of(weights[name], index := (*[slice(None)] * axes[name], which))
                parts.append(self._weights[name][which])
                steps.append(torch.zeros_like(weights[name][index]).add_(step).transpose(0, axes[name]))
                limits.append(limit)
            rates = _stacked(steps)
            self._floor = torch.finfo(rates.dtype).tiny ** 0.25  # stands for no step
            self._olds.append(_stacked(parts))
            self._thresholds.append(rates.mul_(costs[block.groups, None].to(rates)).clamp_min_(self._floor))
            self._limits.append(limits)
        self._groups = torch.cat([block.groups for block in chunk.blocks])

    def _totals(self, blocks: Sequence[Tensor]) -> Tensor:
        return sums_by_group(torch.cat([rows.sum(1) for rows in blocks]), self._groups, self._number)

    def _spread(self, values: Tensor) -> list[Tensor]:
        """A value by group, as a column for each block."""
        return [values[block.groups, None] for block in self._blocks]

    def solve(self) -> Tensor:
        """Each group's r, by Newton's method from below."""
        pairs = zip(self._olds, self._thresholds, strict=True)
        excess = torch.cat([(old.abs() - threshold).amax(1) for old, threshold in pairs])
        norms = excess.new_zeros(self._number).scatter_reduce_(0, self._groups, excess, "amax")
        for _ in newton_steps(norms, on_accelerator=8):
            shifted = [norm + s for norm, s in zip(self._spread(norms), self._thresholds, strict=True)]
            ratios = [(old / s).square_() for old, s in zip(self._olds, shifted, strict=True)]
            length = self._totals(ratios)
            slope = self._totals([ratio.div_(s) for ratio, s in zip(ratios, shifted, strict=True)])
            rise = torch.where(length <= 1, 0, length * (length.sqrt() - 1) / slope)
            norms = norms + rise
            if has_converged(norms, rise):
                break
        return norms

    def apply(self, norms: Tensor, factors: Tensor, spared: Tensor) -> None:
        """Writes the shrunk groups times their factors, and leaves the spared ones as they were."""
        blocks = zip(self._blocks, self._olds, self._thresholds, self._limits, strict=True)
        for block, old, s, limits in blocks:
            r, factor, stays = (values[block.groups, None] for values in (norms, factors, spared))
            new = torch.where(stays | (s <= self._floor), old, old * (factor * r / (r + s)))
            parts = new.split([rows.number for rows in block.members])
            for (name, which, _), part, limit in zip(block.members, parts, limits, strict=True):
                weight = self._weights[name]
                part = part.view(-1, *weight.shape[1:]).to(weight.dtype)
                if limit is not None:
                    part = part.clamp(weight[which] - limit, weight[which] + limit)
                weight[which] = part


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(len(part), -1) for part in parts])
