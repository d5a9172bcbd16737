"""What a comparison returns to Python."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` and `load` return. It prints as the command's tables.

    Attributes:
        runs: A dict for each arm and seed, as in `results.json`.
        best: The name of the arm that the verdict recommends, or None on a tie or if none beats a constant.
            An arm with no penalty stands for early stopping.
        folder: Where the results, the pictures and the TensorBoard events are.
        text: The tables and the verdict.
        model: The first-ranked arm's network from the first seed, at the epoch that was ranked, in eval mode
            on the CPU. None if the folder has no weights, or `load` was not given a model of your own.
    """

    runs: list[dict[str, Any]]
    best: str | None
    folder: Path
    text: str
    model: "nn.Module | None" = None

    def predict(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        """The columns that `torchreg predict` adds, with the frame's index. Its notes come as warnings.

        Raises:
            ValueError: The model was not trained on a table, or the frame lacks one of its columns.
        """
        from . import prediction, winner

        stored = winner.read_description(self.folder)
        if self.model is None:
            raise ValueError(f"{stored['model']} is your own code. Name it in load(folder, model=...).")
        answers, notes = prediction.for_frame(self.model, stored, frame)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return answers

    def __repr__(self) -> str:
        return self.text
