"""Regularization for PyTorch. Every penalty is strength × Ω(W): add it to a loss, or `attach` it."""

from . import _moved, schedules  # noqa: F401
from ._fisher import fisher
from ._hooks.chosen import regularize
from ._hooks.constraint import constrain
from ._hooks.handle import Handle
from ._hooks.regularizer import attach
from ._hooks.zeros import keep_zeros
from ._lipschitz.bound import lipschitz_bound
from ._lipschitz.lower import lipschitz_lower_bound
from ._lipschitz.radius import certified_radius
from ._lipschitz.user_rules import register_lipschitz_rule
from ._measure import Summary, active, sparsity, summary
from ._model.sites import Weight
from ._optimizers.step_sizes import register_step_size
from ._penalties.base import Penalty, Sum, WeightPenalty
from ._penalties.box import Box
from ._penalties.certified import CertifiedLoss
from ._penalties.channels import ChannelLasso
from ._penalties.gradient import GradientPenalty
from ._penalties.group import GroupLasso
from ._penalties.lipschitz import Lipschitz
from ._penalties.lora import LoRANorm
from ._penalties.matrix import Nuclear, Orthogonal
from ._penalties.mcp import MCP
from ._penalties.nm import NMSparsity
from ._penalties.prior import Prior
from ._penalties.reference import L2SP
from ._penalties.shrinkage import L1, L2, ElasticNet
from ._penalties.spectral import SpectralNorm
from ._structure.compact import compact
from ._structure.loading import load_compact

__all__ = [
    "L1",
    "L2",
    "L2SP",
    "MCP",
    "Box",
    "CertifiedLoss",
    "ChannelLasso",
    "ElasticNet",
    "GradientPenalty",
    "GroupLasso",
    "Handle",
    "Lipschitz",
    "LoRANorm",
    "NMSparsity",
    "Nuclear",
    "Orthogonal",
    "Penalty",
    "Prior",
    "SpectralNorm",
    "Sum",
    "Summary",
    "Weight",
    "WeightPenalty",
    "active",
    "attach",
    "certified_radius",
    "compact",
    "constrain",
    "fisher",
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
