"""What a comparison needs of its data, whoever makes the batches."""

from collections.abc import Callable
from typing import Any

from lightning import LightningDataModule

from ..config import Settings


class BaseProblem:
    """`Problem` splits and batches the examples itself, and `Loaders` leaves that to the user's code."""

    settings: Settings
    factory: Callable[..., Any] | None  # of the user's own model
    offered: dict[str, Any]  # to its constructor
    input_shape: tuple[int, ...] | None
    task: str | None = None
    batch_size: int | None = None
    note = fingerprint = ""
    content = ""  # a hash of what `fingerprint`, which older folders have, leaves out

    def sizes(self) -> dict[str, int]:
        raise NotImplementedError

    def splits(self, seed: int) -> LightningDataModule:
        raise NotImplementedError

    def for_prediction(self, seed: int) -> dict[str, Any]:
        """What `predict` needs to read new data."""
        return {}
