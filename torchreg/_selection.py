"""Which of a model's tensors a penalty applies to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils import parametrize

from ._models import WRAPPER_CHILDREN, evaluating, refuse_sharding, unwrap

Pattern = type[nn.Module] | str
Patterns = Pattern | Sequence[Pattern] | None

_NORM_LAYERS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_NAME = re.compile(r"Norm(\d[dD])?$")


class Weight(NamedTuple):
    """A selected weight as its layer uses it. `module` is None for a bare tensor."""

    name: str
    module: nn.Module | None
    tensor: Tensor


@dataclass(slots=True)
class Slot:
    """A place in the model that holds a weight, or computes one from `parameters`."""

    name: str
    owners: tuple[nn.Module, ...]  # from the root down to the layer
    attribute: str
    parameters: dict[str, Tensor]
    computed: bool = False

    @property
    def trainable(self) -> bool:
        return len(self.owners) == 0 or any(p.requires_grad for p in self.parameters.values())

    @property
    def kind(self) -> str | None:
        """The option that opts this tensor in, or None for an ordinary weight."""
        layer = self.owners[-1]
        if isinstance(layer, _NORM_LAYERS) or _NORM_NAME.search(type(layer).__name__):
            return "norms"
        if "bias" in self.attribute:
            return "biases"
        flat = all(
            p.ndim < 2 and not isinstance(p, nn.UninitializedParameter) for p in self.parameters.values()
        )
        return "norms" if flat else None

    def weight(self) -> Weight:
        layer = self.owners[-1] if len(self.owners) > 0 else None
        if layer is not None and self.computed:
            return Weight(self.name, layer, _compute(layer, self.attribute))
        return Weight(self.name, layer, self.parameters[self.attribute])

    def matches(self, pattern: Pattern) -> bool:
        if not isinstance(pattern, str):
            return any(isinstance(owner, pattern) for owner in self.owners)
        prefix = self.name.removesuffix(self.attribute)
        return any(fnmatchcase(prefix + name, pattern) for name in (self.attribute, *self.parameters))


@dataclass(frozen=True)
class Selector:
    include: tuple[Pattern, ...] | None = None
    exclude: tuple[Pattern, ...] = ()
    biases: bool = False
    norms: bool = False

    def slots(self, model: nn.Module | list[Tensor]) -> list[Slot]:
        """The chosen slots, frozen ones too, with tied weights once."""
        if not isinstance(model, nn.Module):
            if self.include is not None or self.exclude:
                raise ValueError("include and exclude need names, which bare tensors lack. Pass the model.")
            unique = {id(tensor): tensor for tensor in model}.values()
            return [Slot(str(i), (), "", {"": tensor}) for i, tensor in enumerate(unique)]
        places = _places(model)
        for pattern in self.exclude:
            _matching("exclude", pattern, places)
        for pattern in self.include or ():
            matches = _matching("include", pattern, places)
            if not any(map(self._admits, matches)):
                kind = matches[0].kind
                raise ValueError(
                    f"include={pattern!r} matches only {kind}, such as {matches[0].name!r}, "
                    f"which are left out by default. Pass {kind}=True."
                )
        chosen = [aliases[0] for aliases in places if self._chooses(aliases)]
        for slot in chosen:
            if any(isinstance(p, nn.UninitializedParameter) for p in slot.parameters.values()):
                raise ValueError(f"{slot.name!r} is lazy and has no values yet. Run one forward pass first.")
        return chosen

    def _admits(self, slot: Slot) -> bool:
        kind = slot.kind
        return kind is None or getattr(self, kind)

    def _chooses(self, aliases: list[Slot]) -> bool:
        if self.exclude and any(slot.matches(p) for slot in aliases for p in self.exclude):
            return False
        if self.include is not None and not any(slot.matches(p) for slot in aliases for p in self.include):
            return False
        return self._admits(aliases[0])


def as_patterns(option: str, patterns: Any) -> tuple[Pattern, ...]:
    several = isinstance(patterns, list | tuple | set | frozenset)
    items = tuple(patterns) if several else (patterns,)
    for item in items:
        if not (isinstance(item, str) or (isinstance(item, type) and issubclass(item, nn.Module))):
            raise TypeError(
                f"{option} takes globs such as 'encoder.*' or module types such as nn.Conv2d, "
                f"not a {type(item).__name__}."
            )
    if option == "include" and not items:
        raise ValueError("include is empty and would select nothing. Leave it out to select every weight.")
    return items


def _matching(option: str, pattern: Pattern, places: list[list[Slot]]) -> list[Slot]:
    matches = [slot for aliases in places for slot in aliases if slot.matches(pattern)]
    if not matches:
        names = [aliases[0].name for aliases in places]
        wider = f"*{pattern}*"
        hint = f" Try {wider!r}." if any(fnmatchcase(name, wider) for name in names) else ""
        raise ValueError(
            f"{option}={pattern!r} matches no parameter. Use a module type that the model contains, or a "
            "glob on whole names, which are: "
            f"{', '.join(names[:8])}{', ...' if len(names) > 8 else ''}.{hint}"
        )
    return matches


def _places(model: nn.Module) -> list[list[Slot]]:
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
    slots = [
        Slot(prefix + name, owners, name, sources, True) for name, sources in computed.items() if sources
    ]
    return slots + [Slot(prefix + name, owners, name, {name: p}) for name, p in plain.items()]


def _recomputing_hooks(module: nn.Module) -> dict[str, Any]:
    """The hooks of pruning and of the old weight_norm and spectral_norm, by the attribute that they set."""
    hooks: list[Any] = list(module._forward_pre_hooks.values())
    pruning = {hook._tensor_name: hook for hook in hooks if hasattr(hook, "apply_mask")}
    return pruning | {hook.name: hook for hook in hooks if hasattr(hook, "compute_weight")}


def _compute(module: nn.Module, attribute: str) -> Tensor:
    if parametrize.is_parametrized(module, attribute):
        # In training mode, reading a spectral_norm weight would advance its power iteration.
        with evaluating(module.get_submodule("parametrizations")):
            return getattr(module, attribute)
    hook = _recomputing_hooks(module)[attribute]  # the attribute itself is stale after a step
    if hasattr(hook, "apply_mask"):
        return hook.apply_mask(module)
    if hasattr(hook, "n_power_iterations"):
        return hook.compute_weight(module, do_power_iteration=False)
    return hook.compute_weight(module)


def plain_name(name: str) -> str:
    """A parameter's name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_CHILDREN)
