"""Narrowing layers in place, and the sizes that attention keeps in its attributes."""

import re
from collections.abc import Mapping
from fractions import Fraction

import torch
from torch import Tensor, nn

from .._core.model.wrappers import module_at
from .graph import Flags, Graph, Ids, Port
from .layers import Mixing, rule_for

# Attention keeps its sizes in plain attributes, which no library declares. These patterns only propose which
# to change: `compact` then runs the copy, and keeps the heads if its outputs differ.
_COUNT = re.compile(r"(?!.*(dim|size|group|per_)).*head.*|h|nh")
_ATTENTION = re.compile(r"(?i).*(att(n|ention)|mha|msa).*")
_PROJECTION = re.compile(
    r"(?i)(w|to|fc|linear|proj)?_?(q|qkv|query|queries)(_?(proj|lin|linear|layer|w))?|c_attn"
)
_WIDTH = re.compile(
    r"(?!.*(window|block|chunk|cache|seq|max)).*(size|dim|embd|width|channels|features|d_model).*"
)


Kept = Mapping[Port, tuple[Tensor, int]]
"""For each port that changes, the channels that stay and the number that it had."""


def without(graph: Graph, labels: Ids, goes: Flags) -> Kept:
    stays = {port: torch.from_numpy(~goes[labels[ids]]) for port, ids in graph.ports.items()}
    return {port: (flags.nonzero()[:, 0], len(flags)) for port, flags in stays.items() if not flags.all()}


def narrow(model: nn.Module, kept: Kept) -> None:
    parents = {port.layer.rpartition(".")[0] for port in kept if port.layer}
    layers = {path: _mixing(module_at(model, path)) for path in parents}
    before = {path: [len(rule.matrix()) for rule in rules] for path, rules in layers.items()}
    for port, (channels, width) in kept.items():
        rule = rule_for(module_at(model, port.layer))
        assert rule is not None
        rule.narrow(port.side, channels, width)
    for path, rules in layers.items():
        if _is_attention(module_at(model, path), before[path]):
            _follow_heads(module_at(model, path), before[path], [len(rule.matrix()) for rule in rules])


def _mixing(parent: nn.Module) -> list[Mixing]:
    return [rule for rule in map(rule_for, parent.children()) if isinstance(rule, Mixing)]


def _is_attention(parent: nn.Module, widths: list[int]) -> bool:
    """Another module's `h` or `num_heads` counts something else."""
    is_named = _ATTENTION.fullmatch(type(parent).__name__) or any(map(_PROJECTION.fullmatch, parent._modules))
    inputs = {rule.matrix().shape[1] for rule in _mixing(parent)[:3]}
    return bool(is_named) or (len(widths) > 2 and len(set(widths[:3])) == len(inputs) == 1)


def _follow_heads(parent: nn.Module, before: list[int], after: list[int]) -> None:
    """Its first layer makes the queries, keys or values."""
    numbers = {name: value for name, value in vars(parent).items() if type(value) is int and value > 0}
    counts = [name for name in numbers if _COUNT.fullmatch(name)]
    shares = [Fraction(new, old) for new, old in zip(after, before, strict=True)]
    if not (counts and shares) or any((numbers[name] * shares[0]).denominator > 1 for name in counts):
        return
    alike = [old for old, share in zip(before, shares, strict=True) if share == shares[0]]
    widths = {Fraction(old, parts) for old in alike for parts in (1, 3)}
    named = [name for name in numbers if _WIDTH.fullmatch(name) and not _is_per_head(name)]
    sizes = [name for name in named if numbers[name] in widths]
    for name in {*counts, *sizes}:
        setattr(parent, name, int(numbers[name] * shares[0]))


def _is_per_head(name: str) -> bool:
    return "head" in name and "all" not in name
