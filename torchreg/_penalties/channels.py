"""The group lasso over whole channels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import check_choice, check_shape
from .._lipschitz.staleness import structure
from .._model.running import runnable
from .._model.selection import Catalogue, Patterns
from .._model.wrappers import Model, Resolved, parameters_by_name
from .._structure.groups import channel_groups
from .._tensors import eagerly
from .._terms.channels import ChannelNorms, Pricing
from .._terms.memory import Memory
from .._terms.term import JointProx, Term
from .base import Penalty, Use

_NO_CHANNELS = (
    "ChannelLasso found no channel that could be removed. It needs hidden channels between Linear or Conv "
    "layers, not under LayerNorm or GroupNorm. Check include and exclude too."
)


class ChannelLasso(Penalty):
    """λ·Σ √(group size)·‖group‖₂, with a group for each channel that `compact` could remove.

    A group is all that makes its channel exist: γ and β of every BatchNorm on it, and otherwise its filter
    and bias, across the layers that sums, concatenations and depthwise convolutions tie together. It counts
    if all of that is selected and trainable. The proximal step spares each layer's last channel.

    Args:
        input_shape: One example's shape, without the batch axis.
        count: What `TargetSparsity`'s fraction counts: "channels", or "macs", the multiply-adds of the
            model's Linear and Conv layers. With "macs", the groups' sizes keep their sum but are in
            proportion to what each channel costs, so the costliest go first.

    Raises:
        ValueError: When called: the model does not run on this shape, is sharded or has no such channel.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 1))
    >>> round(ChannelLasso(input_shape=(4,))(model).item() / 2**0.5, 4)  # three groups of γ = 1 and β = 0
    3.0
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        input_shape: Sequence[int],
        count: str = "channels",
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=True, norms=True)
        self.input_shape = check_shape(input_shape)
        self.count = check_choice("count", count, ("channels", "macs"))
        self._traces = Memory()

    @eagerly
    def omega(self, model: Model) -> Tensor:
        return self._norms(model).value()

    def _norms(self, model: Model) -> ChannelNorms:
        module = runnable(model, "ChannelLasso")
        cache, parameters = self._traces.of(module), parameters_by_name(module)
        trainable = [p.requires_grad for p in parameters.values()]
        signature = self.input_shape, self.count, structure(module), trainable
        if cache.get("signature") != signature:
            slots = self._slots(module, Catalogue(module))
            selected = [p for slot in slots if slot.trainable for p in slot.parameters.values()]
            with torch.inference_mode(False):
                groups = channel_groups(module, self.input_shape, selected)
                if not groups.number:
                    raise ValueError(_NO_CHANNELS)
                cache.update(groups=groups, pricing=Pricing.of(groups, self.count), signature=signature)
        return ChannelNorms(cache["groups"], cache["pricing"], parameters)

    def _check(self, model: Resolved) -> None:
        self._norms(model)

    def _lower(self, use: Use) -> Term:
        term = super()._lower(use)
        if type(self).omega is not ChannelLasso.omega or use.estimation is None:
            return term
        norms = self._norms(use.model)
        return term._replace(joint_prox=JointProx(norms.weights, norms.shrink, norms.groups))

    def extra_repr(self) -> str:
        return super().extra_repr().replace(", biases=True, norms=True", "")

    def _options(self) -> dict[str, object]:
        return {"input_shape": self.input_shape} | ({"count": "macs"} if self.count == "macs" else {})
