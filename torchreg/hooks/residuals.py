"""In-place updates of half-precision weights."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._core.kernels.batching import spans
from .._core.model.sites import Site, Sites, tensors_of
from .._core.tensors import gather, is_half, local, shard_like


class Residuals:
    """Carries what rounding took from each update over to the next. In bfloat16, 0.5 − 1e-4 is 0.5."""

    def __init__(self) -> None:
        self._carried: dict[str, Tensor] = {}
        self._loaded: dict[str, Tensor] = {}

    def updating(self, sites: Sites) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yields float32 stand-ins for a span of the sites to change in place, and then writes them back."""
        tensors = tensors_of(sites)
        if not is_half(tensors[0]):
            yield slice(None), tensors
            return
        for span in spans(tensors):
            exact = [self._exact(site) for site in sites[span]]
            yield span, exact
            for site, tensor in zip(sites[span], exact, strict=True):
                local(tensor).sub_(local(site.tensor).copy_(local(tensor)))
                self._carried[site.name] = tensor

    def _exact(self, site: Site) -> Tensor:
        name, tensor = site.name, site.tensor
        exact = tensor.float()
        if name in self._loaded:
            local(exact).add_(shard_like(self._loaded.pop(name).to(exact.device), tensor))
        elif name in self._carried and self._carried[name].shape == tensor.shape:
            local(exact).add_(local(self._carried[name]).to(exact.device))
        return exact

    def state_dict(self) -> dict[str, Tensor]:
        return {name: gather(tensor).clone() for name, tensor in (self._carried | self._loaded).items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._carried, self._loaded = {}, {name: tensor.clone() for name, tensor in state.items()}


def write_towards_zero(target: Tensor, exact: Tensor) -> None:
    """Rounding to nearest could step back out of a constraint's ball."""
    rounded = exact.to(target.dtype)
    inner = rounded.nextafter(torch.zeros_like(rounded))
    target.copy_(torch.where(rounded.abs() > exact.abs(), inner, rounded))
