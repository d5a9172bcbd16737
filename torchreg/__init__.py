"""Regularization for PyTorch. Every penalty is strength × Ω(W): add it to a loss, or `attach` it."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import schedules
from ._core.handle import Handle
from ._core.model.sites import Weight
from ._core.optimizers.step_sizes import register_step_size
from .auto.regularize import regularize
from .hooks.constraint import constrain
from .hooks.regularizer import attach
from .hooks.zeros import keep_zeros
from .lipschitz.bound import lipschitz_bound
from .lipschitz.lower import lipschitz_lower_bound
from .lipschitz.radius import certified_radius
from .lipschitz.user_rules import register_lipschitz_rule
from .measure import Summary, active, sparsity, summary
from .penalties.activity import Activity
from .penalties.base import Penalty, Sum, WeightPenalty
from .penalties.box import Box
from .penalties.certified import CertifiedLoss
from .penalties.features import FeatureLasso
from .penalties.fisher import fisher
from .penalties.gradient import GradientPenalty
from .penalties.group import GroupLasso
from .penalties.lipschitz import Lipschitz
from .penalties.logits import NegativeEntropy, ZLoss
from .penalties.lora import LoRANorm
from .penalties.matrix import Nuclear, Orthogonal
from .penalties.mcp import MCP
from .penalties.nm import NMSparsity
from .penalties.prior import Prior
from .penalties.reference import L2SP
from .penalties.shrinkage import L1, L2, ElasticNet
from .penalties.spectral import SpectralNorm
from .validation.best import keep_best
from .validation.curves import Curves

if TYPE_CHECKING:
    from .penalties.channels import ChannelLasso
    from .pruning.compact import compact
    from .pruning.loading import load_compact

__version__ = "0.4.0"
__all__ = [
    "L1",
    "L2",
    "L2SP",
    "MCP",
    "Activity",
    "Box",
    "CertifiedLoss",
    "ChannelLasso",
    "Curves",
    "ElasticNet",
    "FeatureLasso",
    "GradientPenalty",
    "GroupLasso",
    "Handle",
    "Lipschitz",
    "LoRANorm",
    "NMSparsity",
    "NegativeEntropy",
    "Nuclear",
    "Orthogonal",
    "Penalty",
    "Prior",
    "SpectralNorm",
    "Sum",
    "Summary",
    "Weight",
    "WeightPenalty",
    "ZLoss",
    "active",
    "attach",
    "certified_radius",
    "compact",
    "constrain",
    "fisher",
    "keep_best",
    "keep_zeros",
    "lipschitz_bound",
    "lipschitz_lower_bound",
    "load_compact",
    "register_lipschitz_rule",
    "register_step_size",
    "regularize",
    "schedules",
    "sparsity",
    "summary",
]

# These need NumPy, so they are imported when they are first used.
_LAZY = {
    "ChannelLasso": ".penalties.channels",
    "compact": ".pruning.compact",
    "load_compact": ".pruning.loading",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'torchreg' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]
