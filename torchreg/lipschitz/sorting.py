"""Tensors that are taken from one tensor, or sorted in pairs, and so share its bound.

Bounded one by one, the two halves of MaxMin would each count all of their input.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from .nodes import RESHAPES, arguments_of, name_of

COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_PICKS = RESHAPES | {"slice", "select", "narrow", "permute", "transpose"}
_PICKS |= {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}


class Part(NamedTuple):
    """Some entries of a tensor, which may have been sorted along an axis first."""

    source: fx.Node
    sorted_along: int | None
    entries: tuple[int, ...]  # in their order


Form = dict[Part | frozenset[Part], float]
"""A sum of multiples of parts and of |part − part|, all of one shape."""


def shared_gains(nodes: Sequence[fx.Node]) -> dict[fx.Node, float] | None:
    """Gains g with ‖Δ nodes‖² ≤ Σ g²·‖Δ source‖², or None if a node mixes more than a pair of parts."""
    reader = _Reader()
    blocks: dict[frozenset[Part], list[Form]] = defaultdict(list)
    for node in nodes:
        while name_of(node) in RESHAPES and "dtype" not in arguments_of(node):
            node = node.all_input_nodes[0]
        form = reader.form(node)
        involved = (part for term in form for part in (term if isinstance(term, frozenset) else [term]))
        blocks[frozenset(involved)].append(form)
    if any(len(parts) > 2 for parts in blocks):
        return None
    uses: dict[tuple[fx.Node, int | None], Tensor] = {}  # the squared gain of each entry
    for parts, forms in blocks.items():
        square = _steepest(list(parts), forms) ** 2
        for source, along, entries in parts:
            counts = torch.tensor(entries).bincount(minlength=source.meta["val"].numel()).double()
            uses[source, along] = uses.get((source, along), 0) + square * counts
    squares: dict[fx.Node, float] = defaultdict(float)
    for (source, _), use in uses.items():
        squares[source] += use.max().item()
    return {source: math.sqrt(square) for source, square in squares.items()}


def _steepest(parts: list[Part], forms: list[Form]) -> float:
    """The map is linear on each side of a = b."""
    slopes = torch.tensor([[form.get(part, 0.0) for part in parts] for form in forms], dtype=torch.float64)
    kinks = torch.tensor([[form.get(frozenset(parts), 0.0)] for form in forms], dtype=torch.float64)
    across = kinks * torch.tensor([1, -1][: len(parts)])
    sides = (1, -1) if parts else ()
    return max((torch.linalg.matrix_norm(slopes + side * across, 2).item() for side in sides), default=0.0)


class _Reader:
    def __init__(self) -> None:
        self._forms: dict[fx.Node, Form] = {}

    def form(self, node: fx.Node) -> Form:
        if node not in self._forms:
            is_alike = all(_shape(source) == _shape(node) for source in node.all_input_nodes)
            found = self._expanded(node) if is_alike and node.op == "call_function" else None
            if found is None:
                source, along, entries = _picked(node)
                found = {Part(source, along, tuple(entries.flatten().tolist())): 1.0}
            self._forms[node] = found
        return self._forms[node]

    def _expanded(self, node: fx.Node) -> Form | None:
        name, arguments = name_of(node), arguments_of(node)
        first, second = arguments.get("self"), arguments.get("other")
        if not isinstance(first, fx.Node):
            return None
        if name == "neg":
            return _sum((-1, self.form(first)))
        if name == "abs":
            return _absolute(self.form(first))
        if name == "relu":
            return _larger(self.form(first), {}, 1)
        is_scaled = name in ("mul", "div") and not arguments.get("rounding_mode")
        if is_scaled and isinstance(second, int | float) and second:
            return _sum((second if name == "mul" else 1 / second, self.form(first)))
        if not isinstance(second, fx.Node):
            return None
        if name in ("add", "sub"):
            factor = arguments["alpha"] * (1 if name == "add" else -1)
            return _sum((1, self.form(first)), (factor, self.form(second)))
        if name in ("maximum", "max", "minimum", "min"):
            return _larger(self.form(first), self.form(second), 1 if "max" in name else -1)
        if name == "where":
            return self._chosen(arguments["condition"], self.form(first), self.form(second))
        return None

    def _chosen(self, condition: fx.Node, first: Form, second: Form) -> Form | None:
        """`where` is continuous only if it compares what it chooses between."""
        compared = [arguments_of(condition).get(name) for name in ("self", "other")]
        are_alike = all(isinstance(each, fx.Node) and _shape(each) == _shape(condition) for each in compared)
        if name_of(condition) not in COMPARISONS or not are_alike:
            return None
        forms = [self.form(each) for each in compared if each is not None]
        sides = [side for side in (1, -1) if forms[::side] == [first, second]]
        return _larger(first, second, sides[0] * COMPARISONS[name_of(condition)]) if sides else None


def _sum(*scaled: tuple[float, Form]) -> Form:
    total: Form = defaultdict(float)
    for factor, form in scaled:
        for term, value in form.items():
            total[term] += factor * value
    return {term: value for term, value in total.items() if value}


def _absolute(form: Form) -> Form | None:
    parts = [term for term in form if isinstance(term, Part)]
    is_a_difference = len(form) == len(parts) == 2 and not sum(form.values())
    return {frozenset(parts): abs(form[parts[0]])} if is_a_difference else None


def _larger(first: Form, second: Form, sign: int) -> Form | None:
    """Or with a sign of −1, the smaller."""
    distance = _absolute(_sum((1, first), (-1, second)))
    return distance and _sum((0.5, first), (0.5, second), (sign / 2, distance))


def _shape(node: fx.Node) -> torch.Size | None:
    return getattr(node.meta.get("val"), "shape", None)


def _picked(node: fx.Node) -> tuple[fx.Node, int | None, Tensor]:
    """The tensor that a node's entries come from, and their numbers in it."""
    is_an_item = node.target is operator.getitem
    item, producer = (node.args[1], node.all_input_nodes[0]) if is_an_item else (None, node)
    name, arguments = name_of(producer), arguments_of(producer)
    if name in _PICKS and "dtype" not in arguments and len(producer.all_input_nodes) == 1:
        source, along, entries = _picked(producer.all_input_nodes[0])
        moved = producer.target(entries.contiguous(), *producer.args[1:], **producer.kwargs)  # type: ignore[operator]
        return source, along, moved if item is None else moved[item]
    axes = arguments.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or []
    if name in ("amax", "amin", "max", "min") and len(axes) == 1 and not item:
        source = producer.all_input_nodes[0]
        if name_of(source) in RESHAPES:  # the code may build the same view twice
            source = _first_like(source)
        along = axes[0] % source.meta["val"].ndim
        entries = _numbers(source).select(along, -1 if "max" in name else 0)
        return source, along, entries.reshape(node.meta["val"].shape)
    return node, None, _numbers(node)


def _first_like(node: fx.Node) -> fx.Node:
    """The earliest reshape of the same tensor to the same shape."""
    siblings = node.all_input_nodes[0].users
    return next(each for each in siblings if (each.target, each.args) == (node.target, node.args))


def _numbers(node: fx.Node) -> Tensor:
    return torch.arange(node.meta["val"].numel(), device="cpu").view(node.meta["val"].shape)
