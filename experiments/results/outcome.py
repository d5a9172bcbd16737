"""What a comparison returns to Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as the command's tables.

    Attributes:
        runs: A dict for each arm and seed, as in `results.json`.
        best: The name of the arm that the verdict recommends, or None if none beats a constant. An arm
            with no penalty stands for early stopping.
        folder: Where the results, the pictures and the TensorBoard events are.
        text: The tables and the verdict.
        model: That arm's network from the first seed, at the epoch that was ranked, in eval mode on the CPU.
            None if the folder has no weights.
    """

    runs: list[dict[str, Any]]
    best: str | None
    folder: Path
    text: str
    model: "nn.Module | None" = None

    def __repr__(self) -> str:
        return self.text
