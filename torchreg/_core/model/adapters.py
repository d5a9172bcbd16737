"""PEFT's LoRA layers, read as a frozen matrix plus products of thin ones."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..tensors import gather, upcast

# The others rewrite the frozen weight so that it makes up for an update that is not 0 at first.
_FROM_THE_FROZEN_WEIGHT = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
# PEFT declares these as texts and as the names of its own classes. Any other is refused.
_REWRITING = re.compile(r"pissa(_niter_\d+)?|olora|corda|astra|loftq|lora_ga")
_VARIANTS = re.compile(r"(Dora|MiCA|Velora)\w+Variant")


class Adapter(NamedTuple):
    """One adapter of one layer."""

    path: str
    layer: Any
    name: str
    initialisation: str | bool

    @property
    def key(self) -> str:
        return f"{self.path}/{self.name}"

    @property
    def has_a_start(self) -> bool:
        """Whether its factors' first values are part of the pretrained weight."""
        return self.initialisation not in _FROM_THE_FROZEN_WEIGHT

    def factors(self) -> dict[str, Tensor]:
        """B and A, and AdaLoRA's E."""
        kind = "lora_" if self.name in self.layer.lora_A else "lora_embedding_"
        stores = {"E": getattr(self.layer, "lora_E", {})} | {f: getattr(self.layer, kind + f) for f in "BA"}
        parts = {factor: store[self.name] for factor, store in stores.items() if self.name in store}
        return {factor: getattr(part, "weight", part) for factor, part in parts.items()}

    def magnitude(self) -> Tensor | None:
        """DoRA's."""
        store = getattr(self.layer, "lora_magnitude_vector", None) or {}
        return store[self.name].weight if self.name in store else None  # a ModuleDict

    def matrices(self, factors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The update is up @ down, for each expert: (experts, outputs, rank) and (experts, rank, inputs)."""
        up, down = (self._as_matrix(factor, upcast(gather(factors[factor]))) for factor in "BA")
        up = up * self.layer.scaling[self.name]
        if "E" in factors:
            down = down * upcast(gather(factors["E"])) / (self.layer.ranknum[self.name].detach() + 1e-5)
        experts = getattr(self.layer, "num_experts", 1)
        return up.unflatten(1, (-1, experts)).permute(2, 0, 1), down.unflatten(0, (experts, -1))

    def _as_matrix(self, factor: str, weight: Tensor) -> Tensor:
        store = getattr(self.layer, f"lora_{factor}")
        groups = getattr(store[self.name], "groups", 1) if self.name in store else 1
        return weight.flatten(1) if groups == 1 else torch.block_diag(*weight.flatten(1).chunk(groups))

    def frozen(self) -> Tensor:
        """With a row for each output."""
        weight = upcast(gather(self.layer.get_base_layer().weight.detach()))
        is_transposed = self.name not in self.layer.lora_A or getattr(self.layer, "fan_in_fan_out", False)
        return weight.T if is_transposed else weight.flatten(1)


def adapters_by_layer(model: nn.Module) -> Iterator[list[Adapter]]:
    """Those that are active or merged. Raises for one whose update is not known."""
    configs = {name: c for m in model.modules() for name, c in vars(m).get("peft_config", {}).items()}
    layer: Any
    for path, layer in model.named_modules():
        if not (hasattr(layer, "lora_A") and hasattr(layer, "active_adapters")):
            continue
        names = getattr(layer, "merged_adapters", None) or layer.active_adapters
        adapters = [
            Adapter(path, layer, name, _initialisation(configs.get(name)))
            for name in names
            if name in layer.lora_A or name in layer.lora_embedding_A
        ]
        for adapter in adapters:
            if unknown := _unknown(adapter, len(adapters)):
                raise ValueError(
                    f"LoRANorm does not know how far {path!r} moves with {unknown}. Use L2SP on the "
                    "adapter's own parameters."
                )
        if adapters:
            yield adapters


def _initialisation(config: object) -> str | bool:
    """PEFT ignores its case."""
    value = getattr(config, "init_lora_weights", True)
    return value.lower() if isinstance(value, str) else value


def _unknown(adapter: Adapter, count: int) -> str | None:
    layer = adapter.layer
    variant = getattr(layer, "lora_variant", {}).get(adapter.name)
    if variant is not None and not _VARIANTS.fullmatch(type(variant).__name__):
        return type(variant).__name__
    if adapter.has_a_start and not _REWRITING.fullmatch(str(adapter.initialisation)):
        return f"init_lora_weights={adapter.initialisation!r}"
    if adapter.magnitude() is None:
        return None
    base = layer.get_base_layer()
    obstacles = {
        "beside another adapter": count > 1,
        "that is merged": layer.merged,
        "on quantized weights": type(base.weight).__name__ not in ("Parameter", "DTensor"),
        "on a grouped convolution": getattr(base, "groups", 1) > 1,
    }
    return next((f"DoRA {obstacle}" for obstacle, applies in obstacles.items() if applies), None)
