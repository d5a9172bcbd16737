"""The `torchreg` command. Only its flags, its output files and `compare` are public."""

from .api import compare
from .results.outcome import Comparison

__all__ = ["Comparison", "compare"]
