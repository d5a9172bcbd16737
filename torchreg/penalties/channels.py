"""The group lasso over whole channels."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_choice, check_count
from .._core.model.fingerprint import Fingerprint
from .._core.model.running import runnable
from .._core.model.selection import Catalogue, Patterns
from .._core.model.wrappers import Model, Resolved, parameters_by_name
from .._core.tensors import eagerly
from .._core.terms.memory import Memory
from .._core.terms.term import JointProx, Term
from ..pruning.channel_norms import ChannelNorms, Pricing
from ..pruning.examples import Example, check_inputs
from ..pruning.groups import ChannelGroups, channel_groups
from .base import Penalty, Use

_NO_CHANNELS = (
    "ChannelLasso found no channel that could be removed. It needs hidden channels or attention heads "
    "between dense layers or convolutions, not under LayerNorm. Check include and exclude too."
)


class ChannelLasso(Penalty):
    """λ·Σ √(group size)·‖group‖₂, with a group for each channel or head that `compact` could remove.

    A group is all that makes its channel exist: γ and β of every normalisation on it, and otherwise its
    filter and bias, across all layers that are tied to it. A head, or the heads that share a key and value,
    is one group, and so is a group of GroupNorm. A group counts if all of it is selected and trainable. The
    proximal step spares each layer's last one. When attached, it warns of layers that cannot be narrowed.

    Args:
        input_shape: One example's shape, without the batch axis.
        example_inputs: In place of `input_shape`, a small batch: a tensor, a tuple of arguments or a dict of
            keywords.
        count: What `TargetSparsity`'s fraction counts: "channels", or "macs", the model's multiply-adds. With
            "macs", the groups' sizes keep their sum but are in proportion to what each costs.
        multiple: When a target lands, each narrowed width is a multiple of this.

    Raises:
        ValueError: When called: the model does not run on these inputs, is sharded or has no such channel.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 1))
    >>> round(ChannelLasso(input_shape=(4,))(model).item() / 2**0.5, 4)  # three groups of γ = 1 and β = 0
    3.0
    """

    _needs_model = True

    def __init__(
        self,
        strength: float = 1.0,
        *,
        input_shape: Sequence[int] | None = None,
        example_inputs: Any = None,
        count: str = "channels",
        multiple: int = 1,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=True, norms=True)
        self.input_shape, self.example_inputs = check_inputs(input_shape, example_inputs), example_inputs
        self.multiple = check_count("multiple", multiple)
        self.count = check_choice("count", count, ("channels", "macs"))
        self._traces = Memory()

    @eagerly
    def omega(self, model: Model) -> Tensor:
        return self._norms(model).value()

    def _norms(self, model: Model) -> ChannelNorms:
        module = runnable(model, "ChannelLasso")
        cache, parameters = self._traces.of(module), parameters_by_name(module)
        trainable = [(p.requires_grad, p.device) for p in parameters.values()]
        signature = self.input_shape, self.count, self.multiple, trainable
        if cache.get("signature") != signature or not cache["fingerprint"].matches(module):
            slots = self._slots(module, Catalogue(module))
            selected = [p for slot in slots if slot.trainable for p in slot.parameters.values()]
            with torch.inference_mode(False), torch.no_grad():
                example = Example.of(module, self.input_shape, self.example_inputs)
                groups = channel_groups(module, example, selected)
                cache["fingerprint"] = Fingerprint(module, example.outputs)
                if not groups.number:
                    raise ValueError(f"{_NO_CHANNELS} {_obstacles(groups)}".strip())
                pricing = Pricing.of(groups, self.count, self.multiple)
                cache.update(groups=groups, pricing=pricing, signature=signature)
        return ChannelNorms(cache["groups"], cache["pricing"], parameters)

    def _check(self, model: Resolved) -> None:
        self._norms(model)
        groups = self._traces.of(model)["groups"]
        if groups.obstacles:
            share = Pricing.of(groups, "macs", self.multiple).tally.most / groups.macs.total
            warnings.warn(
                f"ChannelLasso can remove up to {share:.0%} of the MACs. {_obstacles(groups)}", stacklevel=2
            )

    def _term(self, use: Use) -> Term:
        term = super()._term(use)
        if type(self).omega is not ChannelLasso.omega or use.estimation is None:
            return term
        norms = self._norms(use.model)
        return term._replace(joint_prox=JointProx(norms.weights, norms.shrink, norms.groups))

    def extra_repr(self) -> str:
        return super().extra_repr().replace(", biases=True, norms=True", "")

    def _options(self) -> dict[str, object]:
        options = {"input_shape": self.input_shape, "count": self.count, "multiple": self.multiple}
        return {name: value for name, value in options.items() if value not in (None, "channels", 1)}


def _obstacles(groups: ChannelGroups) -> str:
    sentences = []
    for reason, layers in groups.obstacles.items():
        others = f" and {len(layers) - 2} more" if len(layers) > 2 else ""
        sentences.append(f"The outputs of {', '.join(map(repr, layers[:2]))}{others} stay: {reason}.")
    return " ".join(sentences)
