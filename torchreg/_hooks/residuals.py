"""In-place updates of half-precision weights."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .._kernels.batching import spans
from .._selection import Weight
from .._tensors import is_half, local, shard_like, whole


class Residuals:
    """Carries what rounding took from each update over to the next. In bfloat16, 0.5 − 1e-4 is 0.5."""

    def __init__(self) -> None:
        self._carried: dict[str, Tensor] = {}
        self._loaded: dict[str, Tensor] = {}

    def updating(self, weights: Sequence[Weight]) -> Iterator[tuple[slice, Sequence[Weight]]]:
        """Yields float32 stand-ins to change in place, and then writes them back."""
        if not is_half(weights[0].tensor):
            yield slice(None), weights
            return
        for span in spans([weight.tensor for weight in weights]):
            exact = [weight._replace(tensor=self._exact(weight)) for weight in weights[span]]
            yield span, exact
            for weight, (name, _, tensor) in zip(weights[span], exact, strict=True):
                local(tensor).sub_(local(weight.tensor).copy_(local(tensor)))
                self._carried[name] = tensor

    def _exact(self, weight: Weight) -> Tensor:
        name, _, tensor = weight
        exact = tensor.float()
        if name in self._loaded:
            local(exact).add_(shard_like(self._loaded.pop(name).to(exact.device), tensor))
        elif name in self._carried and self._carried[name].shape == tensor.shape:
            local(exact).add_(local(self._carried[name]).to(exact.device))
        return exact

    def state_dict(self) -> dict[str, Tensor]:
        return {name: whole(tensor).clone() for name, tensor in (self._carried | self._loaded).items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._carried, self._loaded = {}, {name: tensor.clone() for name, tensor in state.items()}


def write_towards_zero(target: Tensor, exact: Tensor) -> None:
    """Rounding to nearest could step back out of a constraint's ball."""
    rounded = exact.to(target.dtype)
    target.copy_(
        torch.where(rounded.abs() > exact.abs(), rounded.nextafter(torch.zeros_like(rounded)), rounded)
    )
