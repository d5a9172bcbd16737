"""Schedules multiply a penalty's strength. Any `step -> float` callable is one; controllers also listen."""

from ._auto import Auto
from ._controller import Context, Controller
from ._feedback import Budget
from ._ramps import Cosine, Linear
from ._sparsity import TargetSparsity

__all__ = ["Auto", "Budget", "Context", "Controller", "Cosine", "Linear", "TargetSparsity"]
