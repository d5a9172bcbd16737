"""The `torchreg` command. Only its flags, its output files, `compare` and `load` are public."""

from .api import compare, load
from .results.outcome import Comparison

__all__ = ["Comparison", "compare", "load"]
