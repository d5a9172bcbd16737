"""L2 towards a starting point, for fine-tuning."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .._core.kernels.batching import pieces
from .._core.model.selection import Patterns
from .._core.model.sites import Site, Sites, equally_strong
from .._core.model.wrappers import Resolved, plain_name
from .._core.tensors import (
    Scalar,
    add_all_scaled_,
    gather,
    is_half,
    local,
    shard_like,
    squared,
    under_transform,
    upcast,
)
from .._core.terms.term import Term
from .base import Use, WeightPenalty


class L2SP(WeightPenalty):
    """λ·Σ(w − w₀)², which keeps a fine-tuned model near its pretrained weights.

    Args:
        reference: The state dict that holds w₀. It is copied.
        importance: F by name, as from `fisher`, for λ·Σ F·(w − w₀)²: elastic weight consolidation.

    Raises:
        ValueError: When called: a selected weight is missing from either mapping, or has another shape.

    >>> layer = torch.nn.Linear(2, 1)
    >>> penalty = L2SP(0.5, reference=layer.state_dict())
    >>> layer.weight.data += 2
    >>> round(penalty(layer).item(), 4)
    4.0
    """

    _needs_model = True

    smooth = True
    _elementwise = True
    _makes_zeros = False

    def __init__(
        self,
        strength: float = 1.0,
        *,
        reference: Mapping[str, Tensor],
        importance: Mapping[str, Tensor] | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self._reference = _copied("reference", reference, "model.state_dict()")
        self._importance = None
        if importance is not None:
            self._importance = _copied("importance", importance, "the result of torchreg.fisher")
            for name, tensor in self._importance.items():
                if not (tensor.isfinite() & (tensor >= 0)).all():
                    raise ValueError(f"The importance of {name!r} must be finite and not negative.")

    def value(self, weight: Tensor) -> Tensor:
        """Ω of the offset w − w₀."""
        return squared(upcast(weight)).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        """The prox of the offset w − w₀."""
        return weight / (1 + 2 * step)

    def _value_at(self, site: Site, tensor: Tensor) -> Tensor:
        start, importance = self._constants(site, tensor)
        return self.value(tensor - start if importance is None else (tensor - start) * importance.sqrt())

    def _prox_at(self, site: Site, tensor: Tensor, step: Scalar) -> Tensor:
        start, importance = self._constants(site, tensor)
        offset = self.prox(tensor - start, step if importance is None else step * importance)
        return start + offset.to(tensor.dtype)

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        return plain if use.compile else plain._replace(add_gradient=partial(self._add_gradient, plain))

    def _add_gradient(self, plain: Term, sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        """It subtracts first. Two scaled adds would leave rounding at w = w₀, which Adam amplifies."""
        weights = [local(site.tensor) for site in sites]
        starts, importances = zip(*map(self._constants, sites, weights), strict=True)
        if is_half(weights[0]) or any(start.dtype != weights[0].dtype for start in starts):
            assert plain.add_gradient is not None
            plain.add_gradient(sites, targets, scale)
            return
        for strength, run in equally_strong(sites):
            lists = [weights[run], starts[run], list(map(local, targets[run]))]
            if self._importance:
                lists.append(list(importances[run]))
            for own, start, target, *factor in pieces(*lists):
                offsets = torch._foreach_sub(own, start)
                if factor:
                    torch._foreach_mul_(offsets, *factor)
                add_all_scaled_(target, list(offsets), 2 * strength * scale)

    def _check(self, model: Resolved) -> None:
        for weight in self.select(model):
            self._constants(Site(*weight), weight.tensor)

    def _constants(self, site: Site, part: Tensor) -> tuple[Tensor, Tensor | None]:
        """w₀ and F for the whole weight, or for this rank's shard of it."""
        start = _looked_up(self._reference, "reference", site, part)
        if self._importance is None:
            return start, None
        return start, _looked_up(self._importance, "importance", site, part)


def _copied(option: str, tensors: object, example: str) -> dict[str, Tensor]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"{option} is a {type(tensors).__name__}. Pass {example}.")
    named = {plain_name(name): t.detach() for name, t in tensors.items() if isinstance(t, Tensor)}
    return {name: _copy(gather(tensor), tensor.device) for name, tensor in named.items()}


def _looked_up(tensors: dict[str, Tensor], option: str, site: Site, part: Tensor) -> Tensor:
    name, weight = site.name, site.tensor
    key = name if name in tensors else f"module.{name}"  # as DDP saves it
    tensor = tensors.get(key)
    if tensor is None or tensor.shape != weight.shape:
        found = f"is not in L2SP's {option}, whose names look like {next(iter(tensors), '')!r}"
        if tensor is not None:
            found = f"has shape {tuple(weight.shape)}, but {tuple(tensor.shape)} in L2SP's {option}"
        raise ValueError(
            f"{name!r} {found}. If this layer is new, such as a replaced head, pass exclude={name!r}. "
            "Otherwise take the state dict from the same module that the penalty is applied to."
        )
    if tensor.device != weight.device:
        tensor = _copy(tensor, weight.device)
        if not under_transform():
            tensors[key] = tensor
    return tensor if part.shape == tensor.shape else shard_like(tensor, weight)


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return tensor.to(device, copy=True)
