"""The places in a model that hold a weight."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils import parametrize

from .sites import Site
from .wrappers import refuse_sharding, unwrap

_NORM_LAYERS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# Nothing else tells a user's one-row weight from a scale or a class token of the same shape.
_WEIGHT_NAME = re.compile(r"(?i)(.*_)?(weights?|kernel|coefs?|theta|proj)(_.*|\d*)|[a-z]?[uvw]\d*|w_.*|\d+")


def is_normalisation(layer: nn.Module) -> bool:
    """One of PyTorch's or transformers', or a layer of vectors that has the ε of its denominator."""
    if isinstance(layer, _NORM_LAYERS) or "variance_epsilon" in vars(layer):
        return True
    own = [p for p in layer._parameters.values() if p is not None]
    return "eps" in vars(layer) and not layer._modules and all(sum(n > 1 for n in p.shape) < 2 for p in own)


@dataclass(slots=True)
class Slot:
    """A place in the model that holds a weight, or computes one from `parameters`."""

    name: str
    owners: tuple[nn.Module, ...]  # from the root down to the layer
    attribute: str
    parameters: dict[str, Tensor]
    computed: bool = False
    stacked: bool = False

    @property
    def trainable(self) -> bool:
        return len(self.owners) == 0 or any(p.requires_grad for p in self.parameters.values())

    @property
    def kind(self) -> str | None:
        """The option that opts this tensor in, or None for an ordinary weight."""
        layer = self.owners[-1]
        if is_normalisation(layer):
            return "norms"
        if "bias" in self.attribute:
            return "biases"
        tensors = self.parameters.values()
        is_flat = all(p.ndim < 2 and not isinstance(p, nn.UninitializedParameter) for p in tensors)
        return "norms" if is_flat or self.is_disguised_vector else None

    @property
    def is_disguised_vector(self) -> bool:
        """A scale of shape (C, 1, 1) or a token of (1, 1, C), unlike a layer's weight with one row."""
        tensor, layer = self.parameters.get(self.attribute), self.owners[-1]
        if tensor is None or isinstance(tensor, nn.UninitializedParameter) or tensor.ndim < 2:
            return False
        is_a_layer_s = hasattr(layer, "kernel_size") or isinstance(layer, nn.Bilinear)
        if is_a_layer_s or tensor.numel() != max(tensor.shape) or tensor.shape == (1, 1):
            return False
        return tensor.ndim > 2 or not (self.is_an_adapter or _WEIGHT_NAME.fullmatch(self.attribute))

    @property
    def is_an_adapter(self) -> bool:
        """Each layer of PEFT declares which of its members are the adapter's."""
        path = self.name.split(".")
        return any(
            member in getattr(type(owner), "adapter_layer_names", ())
            for owner, member in zip(self.owners, path, strict=False)
        )

    @property
    def names(self) -> list[str]:
        """Its own name, and those of the parameters that it is computed from."""
        prefix = self.name.removesuffix(self.attribute)
        return [self.name, *(prefix + name for name in self.parameters)] if self.computed else [self.name]

    def site(self, strength: float = 1.0) -> Site:
        layer = self.owners[-1] if len(self.owners) > 0 else None
        if layer is not None and self.computed:
            return Site(self.name, layer, _compute(layer, self.attribute), strength, self.stacked)
        return Site(self.name, layer, self.parameters[self.attribute], strength, self.stacked)


def find_slots(model: nn.Module) -> list[list[Slot]]:
    """One list per distinct weight, with a slot for each name that it goes by."""
    places: dict[object, list[Slot]] = {}
    pending: list[tuple[str, tuple[nn.Module, ...]]] = [("", (model,))]
    while pending:
        prefix, owners = pending.pop()
        module = owners[-1]
        if module._parameters or "parametrizations" in module._modules:
            for slot in _own_slots(prefix, owners):
                tied = (id(module), slot.attribute) if slot.computed else id(slot.parameters[slot.attribute])
                places.setdefault(tied, []).append(slot)
        for name, child in reversed(list(module._modules.items())):
            if child is not None and name != "parametrizations":
                pending.append((f"{prefix}{name}.", (*owners, unwrap(child) if child._modules else child)))
    return list(places.values())


def _own_slots(prefix: str, owners: tuple[nn.Module, ...]) -> list[Slot]:
    module = owners[-1]
    plain: dict[str, Tensor] = {name: p for name, p in module._parameters.items() if p is not None}
    for parameter in plain.values():
        if hasattr(parameter, "ds_id"):
            refuse_sharding("DeepSpeed")
        if hasattr(parameter, "_fsdp_flattened"):
            refuse_sharding("FSDP1 (FullyShardedDataParallel)")
    computed: dict[str, dict[str, Tensor]] = {}
    for name in _recomputing_hooks(module) if module._forward_pre_hooks else ():
        sources = (f"{name}_orig", f"{name}_g", f"{name}_v")
        computed[name] = {source: plain.pop(source) for source in sources if source in plain}
    if "parametrizations" in module._modules:
        for name, chain in module.get_submodule("parametrizations").named_children():
            computed[name] = dict(chain.named_parameters(f"parametrizations.{name}"))
    slots = [Slot(prefix + name, owners, name, own, computed=True) for name, own in computed.items() if own]
    return slots + [Slot(prefix + name, owners, name, {name: p}) for name, p in plain.items()]


def pruning_hooks(module: nn.Module) -> dict[str, Any]:
    """Those of torch.nn.utils.prune, by the attribute that they mask."""
    hooks: Iterable[Any] = module._forward_pre_hooks.values()
    return {hook._tensor_name: hook for hook in hooks if hasattr(hook, "apply_mask")}


def _recomputing_hooks(module: nn.Module) -> dict[str, Any]:
    """The hooks of pruning and of the old weight_norm and spectral_norm, by the attribute that they set."""
    hooks: list[Any] = list(module._forward_pre_hooks.values())
    return pruning_hooks(module) | {hook.name: hook for hook in hooks if hasattr(hook, "compute_weight")}


def _compute(module: nn.Module, attribute: str) -> Tensor:
    if parametrize.is_parametrized(module, attribute):
        # In training mode, reading a spectral_norm weight would advance its power iteration.
        with _evaluating(module.get_submodule("parametrizations")):
            return getattr(module, attribute)
    hook = _recomputing_hooks(module)[attribute]  # the attribute itself is stale after a step
    if hasattr(hook, "apply_mask"):
        return hook.apply_mask(module)
    if hasattr(hook, "n_power_iterations"):
        return hook.compute_weight(module, do_power_iteration=False)
    return hook.compute_weight(module)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each module gets its own mode back."""
    # Not model.eval(): overrides of train() can merge or freeze weights.
    training = [m for m in model.modules() if m.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
