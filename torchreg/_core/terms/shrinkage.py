"""The tuned term of l1·Σ|w| + l2·Σw²."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ..kernels import elementwise
from ..model.sites import Sites, equally_strong, tensors_of
from ..step_size import StepSize
from ..tensors import Scalar
from .term import Term


def shrinkage(plain: Term, mixture: Callable[[], tuple[float, float]], compile: bool) -> Term:
    """The kernels serve real tensors and the built-in step sizes, and the plain term the rest."""
    if compile and mixture()[0]:  # L2 alone is one kernel already
        return plain
    plain_gradient, plain_prox = plain.add_gradient, plain.prox
    assert plain_gradient is not None and plain_prox is not None

    def value(sites: Sites) -> Tensor:
        tensors = tensors_of(sites)
        if not elementwise.can_sum(tensors):
            return plain.value(sites)
        return elementwise.total(tensors, [site.strength for site in sites], *mixture())

    def add_gradient(sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        if sites[0].tensor.is_complex():
            plain_gradient(sites, targets, scale)
            return
        for strength, run in equally_strong(sites):
            elementwise.add_gradient(tensors_of(sites[run]), targets[run], strength * scale, *mixture())

    def shrink(sites: Sites, size: StepSize) -> None:
        if sites[0].tensor.is_complex() or (size.accumulators and size.limit is None):
            plain_prox.shrink(sites, size)
            return
        for strength, run in equally_strong(sites):
            elementwise.shrink(tensors_of(sites[run]), size.of(run).times(strength), *mixture())

    return plain._replace(value=value, add_gradient=add_gradient, prox=plain_prox._replace(shrink=shrink))
