"""The search for one positive number, on a logarithmic grid."""

import math
from collections.abc import Callable

FIRST_TRIALS = 7
_MOST_WIDENINGS = 8


def search(loss_at: Callable[[float], float], guess: float) -> tuple[float, bool]:
    """The best value, and whether it still lies at the edge of what was tried.

    It tries half decades around the guess, goes further while the best is at an edge, and ends with
    the quarter decades beside the best. A diverged trial has an infinite loss.
    """
    losses: dict[int, float] = {}

    def value(quarter: int) -> float:
        return float(f"{guess * 10 ** (quarter / 4):.2g}")

    def best_after(*quarters: int) -> int:
        losses.update({quarter: loss_at(value(quarter)) for quarter in quarters})
        # Of equal losses the one nearest the guess wins; if all diverged, the lowest value does.
        return min(losses, key=lambda q: (losses[q], abs(q) if math.isfinite(losses[q]) else q))

    best = best_after(-4, -2, 0, 2, 4)
    for _ in range(_MOST_WIDENINGS):
        if min(losses) < best < max(losses):
            break
        best = best_after(best + (2 if best == max(losses) else -2))
    if best in (min(losses), max(losses)):
        return value(best), True
    return value(best_after(best - 1, best + 1)), False
