"""The general term under `compile=True`: one fused graph for all the sites of a call."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..model.sites import Site, Sites, tensors_of
from ..step_size import StepSize
from ..tensors import Scalar, is_sharded, local, upcast
from .formula import Formula, ProxAt, ValueAt


def _add_gradients(
    value: ValueAt, sites: list[Site], weights: list[Tensor], targets: list[Tensor], scales: Tensor
) -> None:
    for index, (site, weight, target) in enumerate(zip(sites, weights, targets, strict=True)):
        target.add_(scales[index] * torch.func.grad(partial(value, site))(upcast(weight)))


def _shrink(
    prox: ProxAt, sites: list[Site], weights: list[Tensor], size: StepSize, strengths: Tensor
) -> None:
    for index, (site, weight) in enumerate(zip(sites, weights, strict=True)):
        old = upcast(weight)
        step = strengths[index] * (size.given(size.accumulators[index]) if size.accumulators else size.rate)
        new = prox(site, old.clone(), step)
        weight.copy_(new if size.limit is None else new.clamp(old - size.limit, old + size.limit))


class CompiledFormula(Formula):
    """Where the compiler cannot take the formula, it says so once and runs it as it is."""

    def __init__(self, name: str, *formula: Any) -> None:
        super().__init__(*formula)
        self._name = name
        self._kernels: dict[Callable[..., None], Callable[..., None] | None] = {}

    def add_gradient(self, sites: Sites, targets: Sequence[Tensor], scale: Scalar) -> None:
        weights = self._weights(sites)
        # In place, a target and its weight have to be one tensor for the compiler.
        triples = zip(sites, weights, targets, strict=True)
        outputs = [weight if target is site.tensor else local(target) for site, weight, target in triples]
        if not self._ran(_add_gradients, self._value, sites, weights, outputs, _strengths(sites) * scale):
            super().add_gradient(sites, targets, scale)

    def shrink(self, sites: Sites, size: StepSize) -> None:
        strengths = _strengths(sites)
        one = strengths.new_ones(())
        accumulators = size.accumulators and list(map(local, size.accumulators))
        limit = None if size.limit is None else one * size.limit
        fixed = StepSize(one * size.rate, accumulators, one * size.eps, size.root, limit)
        if not self._ran(_shrink, self._prox, sites, self._weights(sites), fixed, strengths):
            super().shrink(sites, size)

    def _weights(self, sites: Sites) -> list[Tensor]:
        return [local(tensor).detach() for tensor in tensors_of(sites)]

    def _ran(self, function: Callable[..., None], formula: object, sites: Sites, *arguments: object) -> bool:
        if function not in self._kernels:
            # The compiler keeps only a few graphs for each code object, so each term gets its own.
            own = FunctionType(function.__code__.replace(), function.__globals__)
            self._kernels[function] = torch.compile(own, dynamic=False, fullgraph=True)
        if (kernel := self._kernels[function]) is None:
            return False
        exc, reason = torch._dynamo.exc, "its weights are sharded"
        if self._elementwise or not any(is_sharded(site.tensor) for site in sites):
            try:
                kernel(formula, list(sites), *arguments)
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
                reason = str(error).strip().partition("\n")[0]
            else:
                return True
        self._kernels[function] = None
        warnings.warn(
            f"compile=True cannot serve {self._name}, which runs without it: {reason}.", stacklevel=2
        )
        return False


def _strengths(sites: Sites) -> Tensor:
    """As floats, changing numbers would recompile the kernel at every step."""
    first = sites[0].tensor
    dtype = torch.promote_types(first.dtype.to_real(), torch.float32)
    return torch.tensor([site.strength for site in sites], dtype=dtype).to(first.device, non_blocking=True)
