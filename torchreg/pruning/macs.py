"""A model's multiply-adds (MACs), as groups of channels are removed."""

import numpy as np
from numpy.typing import NDArray

from .graph import Flags, Work


class Macs:
    """In `work`, a port lists its channels' groups. Group `number` collects the channels that have none."""

    def __init__(self, work: list[Work], number: int) -> None:
        self._work, self._number = work, number
        self.total = sum(call.macs for call in work)

    def saved(self, removed: Flags) -> float:
        stays = np.append(~removed, True)
        left = sum(call.macs * np.prod([stays[port].mean() for port in call.ports]) for call in self._work)
        return float(self.total - left)

    def by_group(self) -> NDArray[np.float64]:
        """What making and reading each channel costs, while all the others are there."""
        costs = np.zeros(self._number + 1)
        for call in self._work:
            for port in call.ports:
                np.add.at(costs, port, call.macs / len(port))
        return costs[:-1]
