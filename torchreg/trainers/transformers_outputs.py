"""A penalty on layers' outputs, within the Hugging Face Trainer's backward pass."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from .._core.batches import examples_in
from .._core.model.outputs import Output
from .._core.model.selection import Patterns
from .._core.tensors import add_up
from ..penalties.activity import Activity
from ..penalties.base import Penalty
from .transformers_host import wrap


class OutputTerm(ExitStack):
    """Adds an `Activity` to each backward pass, as a mean over the whole step. `close` takes it off."""

    def __init__(self, trainer: Trainer, penalty: Penalty, outputs: Patterns, per: str) -> None:
        super().__init__()
        if getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False):
            raise ValueError(
                "outputs= masks by attention_mask, which is the encoder's alone. Add a torchreg.Activity "
                "with the right mask in compute_loss."
            )
        assert trainer.model is not None
        self._accelerator = trainer.accelerator
        self._activity = Activity(penalty, trainer.model, outputs, per=per)
        self.callback(self._activity.remove)
        self.is_acting = False
        self.value: Tensor | float = 0.0  # this rank's estimate, in the latest step
        wrap(self, trainer, "get_batch_samples", self._count)
        wrap(self, trainer, "training_step", self._note_batch)
        wrap(self, trainer.accelerator, "backward", self._backward)

    def _count(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        samples = original(*args, **kwargs)
        if samples[0]:
            counts = torch.stack([_counts(batch).to(self._accelerator.device) for batch in samples[0]]).sum(0)
            # The ranks' gradients are averaged, so each divides by the mean count.
            self._totals, self.value = self._accelerator.reduce(counts, "mean").clamp_min(1e-9), 0.0
        return samples

    def _note_batch(self, original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._mask, self._ids = inputs.get("attention_mask"), inputs.get("input_ids")
        return original(model, inputs, *args, **kwargs)

    def _backward(self, original: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
        if self.is_acting:
            term = add_up([self._share(output) for output in self._activity._outputs()])
            self.value = self.value + term.detach()
            loss = loss + term * self._accelerator.gradient_accumulation_steps  # which it divides by
        return original(loss, **kwargs)

    def _share(self, recorded: Output) -> Tensor:
        (examples, tokens), positions = self._totals, self._ids if self._mask is None else self._mask
        name, output = recorded.by_token(positions)[:2]
        has_tokens = positions is not None and output.ndim > 2
        if positions is not None and (
            output.shape[:2] != positions.shape if has_tokens else len(output) != len(positions)
        ):
            raise ValueError(
                f"The batch's mask has the shape {tuple(positions.shape)}, and the output of {name!r} has "
                f"{tuple(output.shape)}. Name a layer with one row for each token."
            )
        count = tokens * output.shape[2:-1].numel() if has_tokens else examples * output.shape[1:-1].numel()
        total = self._activity._total(output, self._mask if has_tokens else None)
        return total / (examples if self._activity.per == "example" else count)


def _counts(batch: Mapping[str, Any]) -> Tensor:
    """Its examples and its tokens."""
    if (mask := batch.get("attention_mask")) is not None:
        return torch.stack([mask.flatten(1).any(1).sum(), mask.bool().sum()]).float()
    return torch.tensor([examples_in(batch) or 1, batch.get("input_ids", torch.empty(0)).numel()]).float()
