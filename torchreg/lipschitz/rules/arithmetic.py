"""Moving, selecting and combining entries."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from ..._core.tensors import upcast
from ..flow import Flow, log_norm
from ..sorting import COMPARISONS, shared_gains
from .call import PRODUCT, Call, NoBound, rule, shape_of


@rule("alias clone contiguous detach to _to_copy type_as")
def _identity(call: Call) -> Flow:
    return call.x


@rule("view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(call: Call) -> Flow:
    x = call.x
    if "dtype" in call.args:
        raise NoBound("it reinterprets bits")
    return x if call.input_shape == shape_of(call.node) else x.times(1)


@rule(
    "permute transpose swapaxes movedim t numpy_T mT flip roll slice select narrow chunk split "
    "split_with_sizes unbind tensor_split pixel_shuffle pixel_unshuffle channel_shuffle neg amax amin sort"
)
def _selection(call: Call) -> Flow:
    return call.x.times(1)


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(call: Call) -> Flow:
    if call["train"] and call["p"] > 0:
        raise NoBound("it stays random in eval mode; pass training=self.training")
    return call.x


@rule("cat concat concatenate stack hstack vstack")
def _concatenation(call: Call) -> Flow:
    apart = joined(call["tensors"])
    parts = [node for node in call.nodes["tensors"] if isinstance(call.values[node], Flow)]
    together = _together(call, parts)
    return apart if together is None else apart.restart(torch.minimum(apart.settle(), together.settle()))


def _together(call: Call, nodes: list[fx.Node]) -> Flow | None:
    """A bound on the nodes side by side, if they share a source."""
    if "torchreg_gains" not in call.node.meta:
        call.node.meta["torchreg_gains"] = shared_gains(nodes)
    gains = call.node.meta["torchreg_gains"] or {}
    sources = [node for node in gains if isinstance(call.values.get(node), Flow)]
    is_known = sources and call.node not in gains
    return joined(call.values[node].times(gains[node]) for node in sources) if is_known else None


@rule(" ".join(COMPARISONS))
def _comparison(call: Call) -> Flow:
    """The `where` that reads it has the bound."""
    return call[call.flows("self", "other")[0]]


@rule("where")
def _choice(call: Call) -> Flow:
    if (flow := _together(call, [call.node])) is None:
        raise NoBound("it jumps, unless it chooses the larger or the smaller of the two that it compares")
    return flow


def joined(parts: Iterable[Any]) -> Flow:
    flows = [part for part in parts if isinstance(part, Flow)]
    return flows[0].restart(log_norm([flow.settle() for flow in flows], 2))


@rule("add sub rsub")
def _sum(call: Call) -> Flow:
    scaled = "self" if "rsub" in str(call.node.target) else "other"
    gains = {
        name: call.broadcast(name) * (abs(call["alpha"]) if name == scaled else 1)
        for name in call.flows("self", "other")
    }
    flows = [call[name] if gain == 1 else call[name].times(gain) for name, gain in gains.items()]
    # A sign on a whole tensor changes no norm, here or later in a chain.
    return flows[0] if len(flows) == 1 else flows[0].restart(log_norm([flow.settle() for flow in flows], 1))


@rule("mul multiply")
def _product(call: Call) -> Flow:
    name, *others = call.flows("self", "other")
    if others:
        raise NoBound(PRODUCT)
    return _scaled(call, name, call["other" if name == "self" else "self"])


@rule("div divide true_divide")
def _quotient(call: Call) -> Flow:
    if call.flows("other") or call.args.get("rounding_mode"):
        raise NoBound("it rounds, or divides by an input-dependent tensor")
    return _scaled(call, "self", 1 / call["other"])


def _scaled(call: Call, name: str, factor: float | Tensor) -> Flow:
    x = call[name] if call.broadcast(name) == 1 else call[name].times(call.broadcast(name))
    if not isinstance(factor, Tensor):
        return x.sloped(abs(factor))
    factor = upcast(factor) if factor.is_floating_point() else factor.to(call.wide_dtype)
    return x.scaled(call.node.name, factor)


@rule("maximum minimum max min")
def _extremum(call: Call) -> Flow:
    if "other" not in call.args:
        return call.x.times(1)
    return joined([call[name].times(call.broadcast(name)) for name in call.flows("self", "other")])
