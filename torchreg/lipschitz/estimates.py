"""What the penalty and the loss share: a graph that is kept, and estimates of what the bound measures."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .._core.linalg.bounds import is_written_out, padding_gain
from .._core.linalg.convolution import Convolution
from .._core.model.fingerprint import Fingerprint
from .._core.model.running import run_example
from .._core.tensors import Scalar
from .capture import Captured, capture
from .user_rules import user_rule


def captured_once(cache: dict[str, Any], module: nn.Module, input_shape: tuple[int, ...]) -> Captured:
    signature = input_shape, list(map(user_rule, module.modules()))
    if cache.get("signature") != signature or not cache["fingerprint"].matches(module):
        cache.update(captured=capture(module, input_shape), signature=signature)
        cache["fingerprint"] = Fingerprint(module, lambda copy: run_example(copy, input_shape))
    return cache["captured"]


class Estimates:
    is_certain = False

    def norm(self, key: str, weight: Tensor, convolution: Convolution | None = None) -> Scalar:
        raise NotImplementedError

    def convolution(self, key: str, convolution: Convolution, weight: Tensor) -> Scalar:
        if is_written_out(convolution, weight):
            return self.norm(key, weight, convolution)
        gain, norm = padding_gain(convolution), self.norm(key, weight, replace(convolution, size=None))
        return norm if gain == 1 else gain * norm
