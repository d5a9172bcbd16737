"""The loss that trains for `certified_radius`."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, distributed, nn

from .._core.checks import check_inputs, check_number
from .._core.linalg.chains import smooth_chain, top_eigenvalue
from .._core.linalg.convolution import Convolution
from .._core.linalg.operators import operator_of
from .._core.linalg.power import spectral_norms
from .._core.model.running import runnable
from .._core.tensors import add_up, eagerly, full_precision, upcast
from .._core.terms.memory import Estimation, Memory
from ..lipschitz.estimates import Estimates, captured_once
from ..lipschitz.logits import decision_level
from ..lipschitz.walk import class_slopes

_DEEP = 5  # weight matrices
_REACH, _SPREADING = 1.5, 2.0
_HOPELESS = 1e-5  # of the radius


class CertifiedLoss(nn.Module):
    """The cross-entropy of the worst logits within an ℓ2 radius. Call it as `loss(model, inputs, labels)`.

    Each wrong class j is raised by radius·K_yj, where K_yj bounds the slope of logit y minus logit j. It is
    the bound of `certified_radius`, with estimates for the layers' norms. A single logit gets the binary
    loss. While the logits vary too little for the radius, the gradient is that of a smaller one, so it needs
    no warm-up.

    Args:
        radius: In the units of the inputs. It can be set while training.

    Raises:
        ValueError: When called: as `certified_radius`, the labels are not class indices, or the radius is
            far out of reach.

    >>> import torch
    >>> layer = nn.Linear(2, 2, bias=False)
    >>> layer.weight.data = torch.eye(2)
    >>> loss = CertifiedLoss(2**0.5)(layer, torch.tensor([[3.0, 1.0]]), torch.tensor([0]))
    >>> round(loss.item(), 4)  # ln 2, since the worst logits are equal
    0.6931
    """

    def __init__(self, radius: float) -> None:
        super().__init__()
        self.radius = radius
        self._memory, self._traces = Memory(), Memory()

    @property
    def radius(self) -> float:
        return self._radius

    @radius.setter
    def radius(self, value: float) -> None:
        self._radius = check_number("radius", value)

    def forward(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        check_inputs("CertifiedLoss", inputs)
        slopes = self._slopes(model, tuple(inputs.shape[1:]))
        logits = upcast(model(inputs))
        slopes = slopes.to(logits)
        if labels.numel() != len(logits) or (labels.is_floating_point() and len(slopes) > 1):
            raise ValueError(
                "CertifiedLoss needs one class index for each example, not probabilities or one-hot rows."
            )
        if ((labels < 0) | (labels >= max(len(slopes), 2)) | (labels != labels.long())).any():
            raise ValueError(
                f"CertifiedLoss needs whole labels from 0 to {max(len(slopes), 2) - 1}. Convert the others."
            )
        loss = _worst_case(logits, self.radius * slopes, labels)
        weights = [p for p in model.parameters() if p.ndim > 1 and p.requires_grad]
        if len(weights) < 2 or not (self.training and loss.requires_grad):
            return loss
        reach = _REACH * _spread(logits.detach(), model) / slopes.mean().item() if slopes.any() else math.inf
        if not reach < self.radius:
            return loss
        # The same value with an easier gradient, or else a network would learn only to shrink K.
        easier = _worst_case(logits, reach * slopes, labels) + self._spreading(weights, reach)
        return loss.detach() + (easier - easier.detach())

    def _spreading(self, weights: Sequence[Tensor], reach: float) -> Tensor | float:
        """Without it, a deep network learns only a single direction."""
        if 0 < reach < _HOPELESS * self.radius and len(weights) < _DEEP:
            raise ValueError(
                f"The logits vary so little that a radius of {reach:.1g} is within reach, not "
                f"{self.radius:g}, so training would end on one class. Lower the radius, or look for a "
                "layer that magnifies an input which barely varies, such as a division by a tiny standard "
                "deviation."
            )
        if len(weights) < _DEEP:
            return 0.0
        with full_precision(weights[0].device):
            return _SPREADING * (1 - reach / self.radius) * add_up(list(map(_concentration, weights)))

    @eagerly
    def _slopes(self, model: nn.Module, input_shape: tuple[int, ...]) -> Tensor:
        module = runnable(model, "CertifiedLoss")
        captured = captured_once(self._traces.of(module), module, input_shape)
        with full_precision(captured.example.device):
            norms = _Chains(self._memory.estimation(module, self.training))
            slopes = class_slopes(captured, module, norms, module.parameters())
        if len(slopes) == 1 and decision_level(captured.graph):
            raise ValueError("CertifiedLoss needs a logit. Pass the model without its last sigmoid.")
        return slopes

    def extra_repr(self) -> str:
        return f"{self.radius:g}"


def _concentration(weight: Tensor) -> Tensor:
    """It is least where all singular values are equal, and does not depend on the scale."""
    matrix = upcast(weight).flatten(1)
    gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    return ((gram.norm() + 1e-12) / (gram.trace() + 1e-12)).log()


def _spread(logits: Tensor, model: nn.Module) -> float:
    """Their standard deviation over the batch, which under DDP is that of all ranks."""
    own = logits.reshape(len(logits), -1)
    shares = [(len(own), own.mean(0).cpu(), own.var(0, correction=0).cpu())]
    if isinstance(model, nn.parallel.DistributedDataParallel):
        mine, shares = shares[0], shares * model.process_group.size()
        distributed.all_gather_object(shares, mine, group=model.process_group)
    if (total := sum(count for count, _, _ in shares)) < 2:
        return math.inf
    middle = sum(count * mean for count, mean, _ in shares) / total
    squares = [count * (variance + (mean - middle).square()).mean() for count, mean, variance in shares]
    return (add_up(squares) / total).sqrt().item()


def _worst_case(logits: Tensor, shifts: Tensor, labels: Tensor) -> Tensor:
    if len(shifts) > 1:
        return F.cross_entropy(logits + shifts[labels.flatten()], labels.flatten())
    targets = labels.to(logits).view_as(logits)
    return F.binary_cross_entropy_with_logits(logits + shifts * (1 - 2 * targets), targets)


class _Chains(Estimates):
    def __init__(self, estimation: Estimation) -> None:
        self._estimation = estimation

    def dense(self, key: str, matrices: Sequence[Tensor]) -> list[Tensor]:
        if len(matrices) == 1:
            return [self.norm(key, matrices[0])]
        factors, gram = smooth_chain(matrices)
        return [*factors, top_eigenvalue(gram).sqrt()]

    def pairs(self, matrices: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        factors, gram = smooth_chain(matrices)
        squares = gram.diagonal()
        squares = squares[:, None] + squares - gram - gram.T if len(gram) > 1 else gram
        return factors, squares.clamp_min(1e-30).sqrt()

    def norm(self, key: str, weight: Tensor, convolution: Convolution | None = None) -> Tensor:
        return spectral_norms({key: operator_of(weight, convolution)}, *self._estimation, iterations=1)[0]
