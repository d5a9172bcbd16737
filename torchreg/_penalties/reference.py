"""L2 towards a starting point, for fine-tuning."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._model.selection import Patterns
from .._model.sites import Site
from .._model.wrappers import Resolved, plain_name
from .._tensors import Scalar, shard_like, squared, under_transform, whole, widen
from .base import WeightPenalty


class L2SP(WeightPenalty):
    """λ·Σ(w − w₀)², which keeps a fine-tuned model near its pretrained weights.

    Args:
        reference: The state dict that holds w₀. It is copied.

    Raises:
        ValueError: When called: a selected weight is missing from the reference, or has another shape.

    >>> layer = torch.nn.Linear(2, 1)
    >>> penalty = L2SP(0.5, reference=layer.state_dict())
    >>> layer.weight.data += 2
    >>> round(penalty(layer).item(), 4)
    4.0
    """

    smooth = True
    _elementwise = True
    _makes_zeros = False

    def __init__(
        self,
        strength: float = 1.0,
        *,
        reference: Mapping[str, Tensor],
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        if not isinstance(reference, Mapping):
            raise TypeError(f"reference is a {type(reference).__name__}. Pass model.state_dict().")
        self._reference = {
            plain_name(name): _copy(whole(tensor.detach()), tensor.device)
            for name, tensor in reference.items()
            if isinstance(tensor, Tensor)
        }

    def value(self, weight: Tensor) -> Tensor:
        """Ω of the offset w − w₀."""
        return squared(widen(weight)).sum()

    def prox(self, weight: Tensor, step: Scalar) -> Tensor:
        """The prox of the offset w − w₀."""
        return weight / (1 + 2 * step)

    def _value_at(self, site: Site, tensor: Tensor) -> Tensor:
        return self.value(tensor - self._start_like(site, tensor))

    def _prox_at(self, site: Site, tensor: Tensor, step: Scalar) -> Tensor:
        start = self._start_like(site, tensor)
        return start + self.prox(tensor - start, step).to(tensor.dtype)

    def _check(self, model: Resolved) -> None:
        for name, _, tensor in self.select(model):
            self._start(name, tensor)

    def _start_like(self, site: Site, part: Tensor) -> Tensor:
        """w₀ for the whole weight, or for this rank's shard of it."""
        start = self._start(site.name, site.tensor)
        return start if part.shape == start.shape else shard_like(start, site.tensor)

    def _start(self, name: str, tensor: Tensor) -> Tensor:
        key = name if name in self._reference else f"module.{name}"  # as DDP saves it
        start = self._reference.get(key)
        if start is None or start.shape != tensor.shape:
            found = (
                f"is not in L2SP's reference, whose names look like {next(iter(self._reference), '')!r}"
                if start is None
                else f"has shape {tuple(tensor.shape)}, but {tuple(start.shape)} in L2SP's reference"
            )
            raise ValueError(
                f"{name!r} {found}. If this layer is new, such as a replaced head, pass exclude={name!r}. "
                "Otherwise take the state dict from the same module that the penalty is applied to."
            )
        if start.device != tensor.device:
            start = _copy(start, tensor.device)
            if not under_transform():
                self._reference[key] = start
        return start


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return tensor.to(device, copy=True)
