"""What a rule receives, and the table that it registers in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..flow import Flow


class NoBound(Exception):
    """Raised by a rule, with the reason."""


@dataclass(frozen=True)
class Call:
    """One operation. Its arguments are Flows where they depend on the input, and values where not."""

    node: fx.Node
    args: dict[str, Any]  # by their names in the ATen schema, defaults filled in
    nodes: dict[str, Any]  # the same, as graph nodes
    values: dict[fx.Node, Any]

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def x(self) -> Flow:
        """The first argument, which must be the only one that depends on the input."""
        first, *rest = self.args.values()
        if not isinstance(first, Flow) or any(isinstance(value, Flow) for value in rest):
            raise NoBound("an argument other than its first depends on the input")
        return first

    @property
    def input_shape(self) -> torch.Size:
        return shape_of(next(iter(self.nodes.values())))

    @property
    def wide_dtype(self) -> torch.dtype:
        """The result's, in float32 or better."""
        return torch.promote_types(self.node.meta["val"].dtype, torch.float32)

    def broadcast(self, name: str) -> float:
        """The gain from repeating an argument to the result's shape."""
        return math.sqrt(shape_of(self.node).numel() / max(shape_of(self.nodes[name]).numel(), 1))

    def flows(self, *names: str) -> list[str]:
        return [name for name in names if isinstance(self.args.get(name), Flow)]


def shape_of(node: fx.Node) -> torch.Size:
    value = node.meta["val"]
    return (value if isinstance(value, Tensor) else value[0]).shape


Rule = Callable[[Call], Flow]
RULES: dict[str, Rule] = {}
PRODUCT = "it is a product of two input-dependent tensors, as in attention or a gate"


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
