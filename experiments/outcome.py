"""What a comparison returns to Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as the command's tables.

    Attributes:
        runs: A dict for each arm and seed, as in `results.json`.
        best: The name of the arm that the verdict recommends, or None if every arm diverged. An arm with no
            penalty stands for early stopping.
        folder: Where the results, the pictures and the TensorBoard events are.
        text: The tables and the verdict.
    """

    runs: list[dict[str, Any]]
    best: str | None
    folder: Path
    text: str

    def __repr__(self) -> str:
        return self.text
