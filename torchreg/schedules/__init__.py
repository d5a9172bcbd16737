"""Schedules multiply a penalty's strength. Any `step -> float` callable is one; controllers also listen."""

from ..auto.controller import Auto
from ..hooks.controller import Context, Controller
from .feedback import Budget
from .ramps import Cosine, Linear
from .sparsity import TargetSparsity

__all__ = ["Auto", "Budget", "Context", "Controller", "Cosine", "Linear", "TargetSparsity"]
