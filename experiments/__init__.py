"""The `torchreg` command. Only its flags, its output files and `compare` are public."""

from .api import Comparison, compare

__all__ = ["Comparison", "compare"]
