"""The size of low-rank updates."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._model.selection import Catalogue
from .._model.wrappers import Model, Resolved, as_model
from .._tensors import add_up, full_precision, whole, widen
from .base import Penalty


class LoRANorm(Penalty):
    """λ·Σ‖scaling·B·A‖²_F over PEFT's active LoRA adapters: how far they have moved the frozen weights.

    It is computed from the small factors, without their product. An adapter counts if a factor is selected.

    Raises:
        ValueError: When called: the model has no selected LoRA adapter.
    """

    def omega(self, model: Model) -> Tensor:
        values = []
        for scaling, *factors in self._adapters(as_model(model)):
            down, up = (widen(whole(factor)).flatten(1) for factor in factors)
            with full_precision(down.device):
                values.append(scaling**2 * ((up.T @ up) * (down @ down.T)).sum())
        return add_up(values)

    def _adapters(self, model: Resolved) -> list[tuple[float, Tensor, Tensor]]:
        selected = {id(p) for slot in self._slots(model, Catalogue(model)) for p in slot.parameters.values()}
        layers = model.modules() if isinstance(model, nn.Module) else ()
        adapters = [adapter for layer in layers if hasattr(layer, "lora_A") for adapter in _active(layer)]
        chosen = [adapter for adapter in adapters if not selected.isdisjoint(map(id, adapter[1:]))]
        if not chosen:
            raise ValueError(
                "LoRANorm found no LoRA adapter. Pass the model that peft.get_peft_model returned, and check "
                "include and exclude."
            )
        return chosen

    def _check(self, model: Resolved) -> None:
        self._adapters(model)


def _active(layer: Any) -> Iterator[tuple[float, Tensor, Tensor]]:
    """The scaling, A and B."""
    for name in getattr(layer, "active_adapters", ()):
        if name in layer.lora_A:
            yield layer.scaling[name], layer.lora_A[name].weight, layer.lora_B[name].weight
        elif name in layer.lora_embedding_A:
            yield layer.scaling[name], layer.lora_embedding_A[name], layer.lora_embedding_B[name]
