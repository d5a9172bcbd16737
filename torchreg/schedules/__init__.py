"""Schedules multiply a penalty's strength. Any `step -> float` callable is one; controllers also listen."""

from ._auto import Auto
from ._controller import Context, Controller
from ._feedback import Budget, TargetSparsity
from ._ramps import Cosine, Linear

__all__ = ["Auto", "Budget", "Context", "Controller", "Cosine", "Linear", "TargetSparsity"]
