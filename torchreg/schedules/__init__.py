"""Schedules multiply a penalty's strength. Any `step -> float` callable is one; controllers also listen."""

from ._controller import Context, Controller
from ._feedback import Budget, TargetSparsity
from ._ramps import Cosine, Linear

__all__ = ["Budget", "Context", "Controller", "Cosine", "Linear", "TargetSparsity"]
