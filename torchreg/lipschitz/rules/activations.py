"""Activations."""

import math

from ..flow import Flow
from .call import RULES, Call, NoBound, rule

_SLOPES_FROM_ZERO_TO = {
    **dict.fromkeys(["relu", "relu6", "hardtanh", "tanh", "atan", "softshrink", "log_sigmoid"], 1.0),
    "sigmoid": 1 / 4,
    "hardsigmoid": 1 / 6,
    "selu": 1.7581,
}
# These also fall somewhere, so a chain of dense layers ends at them.
_STEEPEST = {
    "gelu": 1.129,
    "silu": 1.0999,
    "mish": 1.0886,
    "hardswish": 1.5,
    "abs": 1.0,
    "sin": 1.0,
    "cos": 1.0,
}

for _name, _slope in _SLOPES_FROM_ZERO_TO.items():
    RULES[_name] = lambda call, slope=_slope: call.x.sloped(slope)  # type: ignore[misc]
for _name, _slope in _STEEPEST.items():
    RULES[_name] = lambda call, slope=_slope: call.x.times(slope)  # type: ignore[misc]


def _with_slopes(x: Flow, *slopes: float) -> Flow:
    steepest = max(map(abs, slopes))
    return x.sloped(steepest) if min(slopes) >= 0 else x.times(steepest)


@rule("clamp clamp_min clamp_max clip expand_as")
def _clamp(call: Call) -> Flow:
    return call.x if call.broadcast("self") == 1 else call.x.times(call.broadcast("self"))


@rule("leaky_relu")
def _leaky_relu(call: Call) -> Flow:
    return _with_slopes(call.x, 1, call["negative_slope"])


@rule("rrelu")
def _rrelu(call: Call) -> Flow:
    if call["training"]:
        raise NoBound("it stays random in eval mode; pass training=self.training")
    return _with_slopes(call.x, 1, call["lower"], call["upper"])


@rule("prelu")
def _prelu(call: Call) -> Flow:
    return call.x.times(call["weight"].abs().amax().clamp_min(1))


@rule("elu")
def _elu(call: Call) -> Flow:
    if call["input_scale"] < 0:
        raise NoBound("with a negative input_scale it grows exponentially")
    return _with_slopes(call.x, call["scale"], call["alpha"] * call["scale"] * call["input_scale"])


@rule("celu")
def _celu(call: Call) -> Flow:
    if call["alpha"] < 0:
        raise NoBound("with a negative alpha it grows exponentially")
    return call.x


@rule("softplus")
def _softplus(call: Call) -> Flow:
    # From the default threshold on, the jump is below float32's resolution.
    if call["threshold"] < 20 or abs(call["beta"]) < 1e-3:
        raise NoBound("it jumps at a threshold this low")
    return call.x


@rule("threshold")
def _threshold(call: Call) -> Flow:
    if call["threshold"] != call["value"]:
        raise NoBound("it jumps at its threshold")
    return call.x


@rule("softmax")
def _softmax(call: Call) -> Flow:
    return call.x.times(0.5)


@rule("log_softmax")
def _log_softmax(call: Call) -> Flow:
    return call.x.times(math.sqrt(call.input_shape[call["dim"]]))
