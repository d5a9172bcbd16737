"""How hard an iterative estimate works, and whether it remembers."""

from enum import Enum


class Effort(Enum):
    """How an iterative estimate is brought up to date."""

    FRESH = "converge from scratch and keep nothing"
    PEEK = "refine the kept state and keep nothing"
    TRACK = "refine the kept state and keep the result"
    SETTLE = "converge from the kept state and keep the result"
