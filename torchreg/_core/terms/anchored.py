"""The tuned term of Σ F·(w − w₀)²."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ..kernels import offsets
from ..model.sites import Site, Sites, equally_strong
from ..tensors import Scalar, is_half, local
from .term import Term


def anchored(plain: Term, constants: Callable[[Site, Tensor], tuple[Tensor, Tensor | None]]) -> Term:
    """`constants` gives w₀ and F for a site's shard."""
    plain_gradient = plain.add_gradient
    assert plain_gradient is not None

    def add_gradient(sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        weights = [local(site.tensor) for site in sites]
        starts, importances = zip(*map(constants, sites, weights), strict=True)
        if is_half(weights[0]) or any(start.dtype != weights[0].dtype for start in starts):
            plain_gradient(sites, targets, scale)
            return
        for strength, run in equally_strong(sites):
            factors = [importance for importance in importances[run] if importance is not None]
            offsets.add(
                weights[run], starts[run], factors, list(map(local, targets[run])), 2 * strength * scale
            )

    return plain._replace(add_gradient=add_gradient)
