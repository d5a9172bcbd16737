"""The ℓ2 Lipschitz constant of each operation. A new operation is one function in this package."""

from . import activations, layers, pooling  # noqa: F401  # importing them registers their rules
from .arithmetic import joined
from .call import RULES, Call, NoBound

__all__ = ["RULES", "Call", "NoBound", "joined"]
