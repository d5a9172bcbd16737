"""Carries a Lipschitz bound from the input of a captured graph to its output."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from .._core.checks import check_number
from .._core.linalg.convolution import Convolution
from .._core.model.shared_copy import has_own_modes, shared_weight_copy
from .._core.model.wrappers import module_at
from .capture import Captured
from .flow import LOG_ZERO, Flow, Norms, PairNorms, log_of
from .logits import linear_scores, output_of
from .nodes import arguments_of, name_of
from .rules import RULES, Call, NoBound, joined
from .sorting import COMPARISONS
from .user_rules import user_rule

# These read the shape or the dtype of some arguments, and never their values.
_SHAPE_ONLY = {
    **dict.fromkeys(["zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"], "self"),
    **dict.fromkeys(["view_as", "reshape_as", "expand_as", "type_as", "to"], "other"),
}
_REASONS = {"scaled_dot_product_attention": "attention has no Lipschitz constant on unbounded inputs"}


def log_lipschitz(
    captured: Captured, model: nn.Module, norms: Norms, trained: Iterable[Tensor] = ()
) -> Tensor:
    """ln L, differentiable in the `trained` parameters."""
    flow = _Walk(captured, model, norms, {id(tensor) for tensor in trained}).flow()
    return log_of(0.0) if flow is None else flow.settle()


def class_slopes(
    captured: Captured, model: nn.Module, norms: PairNorms, trained: Iterable[Tensor] = ()
) -> Tensor:
    """K, where K[y, j] bounds the slope of output y minus output j. For a single output, that of itself."""
    walk = _Walk(captured, model, norms, {id(tensor) for tensor in trained})
    flow, scores = walk.flow(), linear_scores(captured.graph)
    classes = output_of(captured.graph).meta["val"].shape[-1]
    if scores is not None and isinstance(last := walk.values[scores], Flow) and (matrices := last.matrices()):
        gains, lengths = norms.pairs(matrices)
        return sum(map(log_of, gains), last.log).exp().to(lengths.dtype).to(lengths.device) * lengths
    log = torch.tensor(LOG_ZERO) if flow is None else flow.settle()
    eye = torch.eye(classes, dtype=log.dtype, device=log.device)
    return log.exp() * (math.sqrt(2) * (1 - eye) if classes > 1 else eye)


def checked_layers(captured: Captured, model: nn.Module) -> int:
    """Raises if an operation has no rule. Otherwise, the number of norms that a bound needs."""
    log_lipschitz(captured, model, counting := _Counting())
    return counting.total


class _Counting:
    is_certain = False
    total = 0

    def dense(self, key: str, matrices: Sequence[Tensor]) -> list[float]:
        self.total += len(matrices)
        return [1.0]

    def convolution(self, key: str, convolution: Convolution, weight: Tensor) -> float:
        self.total += 1
        return 1.0


class _Walk:
    def __init__(self, captured: Captured, model: nn.Module, norms: Norms, trained: set[int]):
        self.captured, self.model, self.norms, self.trained = captured, model, norms, trained
        # Going to eval mode may change a tensor, as when it merges a low-rank update.
        self.evaluated = shared_weight_copy(model) if has_own_modes(model) else model
        self.values: dict[fx.Node, Any] = {}
        self.sharing: dict[fx.Node, list[fx.Node]] = {}  # the nodes that may share its memory
        self.overwritten: dict[fx.Node, fx.Node] = {}

    def flow(self) -> Flow | None:
        """Of all outputs together. None if they ignore the input."""
        *body, output = self.captured.graph.nodes
        for node in body:
            if node.op in ("placeholder", "get_attr"):
                self.values[node] = self._source(node)
            elif not name_of(node).startswith(("_assert", "sym_constrain")):
                self.values[node] = self._evaluate(node)
        results = [self._read(node) for node in output.args[0] if isinstance(node, fx.Node)]
        flows = [result for result in results if isinstance(result, Flow)]
        return joined(flows) if flows[1:] else next(iter(flows), None)

    def _source(self, node: fx.Node) -> Any:
        if node.name in self.captured.tensor_names:
            path, _, name = self.captured.tensor_names[node.name].rpartition(".")
            tensor = getattr(module_at(self.evaluated, path), name)
            is_trained = id(getattr(module_at(self.model, path), name, None)) in self.trained
            return tensor if is_trained else tensor.detach()
        if node.name in self.captured.constants:
            return self.captured.constants[node.name]
        return Flow(node.name, self.norms, log_of(1.0))

    def _read(self, node: fx.Node) -> Any:
        if node in self.overwritten:
            reason = (
                "it writes in place to memory that is read later under another name; write it out of place"
            )
            raise _refusal(self.overwritten[node], reason)
        return self.values[node]

    def _evaluate(self, node: fx.Node) -> Any:
        name, nodes = name_of(node), arguments_of(node)
        blind = nodes.get(_SHAPE_ONLY.get(name, ""))

        def read(source: fx.Node) -> Any:
            if source is blind and source is not nodes.get("self" if _SHAPE_ONLY[name] == "other" else ""):
                fake = source.meta["val"]
                return torch.zeros((), dtype=fake.dtype, device=fake.device).expand(fake.shape)
            return self._read(source)

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), read)
        flows = [value for value in map(read, node.all_input_nodes) if isinstance(value, Flow)]
        try:
            _refuse_other_targets(node)
            if flows:
                arguments = dict(fx.node.map_arg(nodes, read))
                if _SHAPE_ONLY.get(name) == "other":  # which may be the first argument again
                    arguments.pop("other", None)
                call = Call(node, arguments, nodes, self.values)
                result = self._bound(call, name)
            else:
                result = _constant(node, args, kwargs)
        except NoBound as error:
            raise _refusal(node, str(error)) from None
        self._track_memory(node, name)
        return result

    def _bound(self, call: Call, name: str) -> Flow:
        node, value = call.node, call.node.meta.get("val")
        if node.target is operator.getitem:
            flow = self.values[node.args[0]]  # type: ignore[index]
        elif name == "ruled_module":
            module = module_at(self.evaluated, call["path"])
            flow = call.x.times(self._ruled_gain(module, tuple(call.input_shape[1:])))
        elif name in RULES:
            if not self.norms.is_certain and self._tracks_statistics(call):
                # Shrinking what comes before only shrinks the running variance, and the bound stays.
                call.args["input"] = call.x.scale_free()
            flow = RULES[name](self._in_double(call) if self.norms.is_certain else call)
        else:
            raise NoBound(_REASONS.get(name, "no rule is known for it"))
        only_chooses = name in COMPARISONS and all(name_of(user) == "where" for user in node.users)
        if isinstance(value, Tensor) and not value.is_floating_point() and node.users and not only_chooses:
            raise NoBound("its result is not a real number that follows the input continuously")
        return flow

    def _tracks_statistics(self, call: Call) -> bool:
        name = self.captured.tensor_names.get(getattr(call.nodes.get("running_var"), "name", ""))
        return name is not None and module_at(self.model, name.rpartition(".")[0]).training

    def _in_double(self, call: Call) -> Call:
        """So that no rule rounds. A dense layer's weight can be huge, and is converted where it is used."""
        spared = "weight" if name_of(call.node) == "linear" else None
        floats = {
            name: value.double()
            for name, value in call.args.items()
            if isinstance(value, Tensor) and value.is_floating_point() and name != spared
        }
        return Call(call.node, call.args | floats, call.nodes, call.values)

    def _ruled_gain(self, module: nn.Module, input_shape: tuple[int, ...]) -> float | Tensor:
        rule = user_rule(module)
        assert rule is not None
        gain = rule(module, input_shape)
        if not isinstance(gain, Tensor) or not gain.requires_grad:
            return check_number(f"The result of the Lipschitz rule for {type(module).__name__}", gain)
        return gain if any(id(p) in self.trained for p in module.parameters()) else gain.detach()

    def _track_memory(self, node: fx.Node, name: str) -> None:
        """An in-place write also changes each view of its target, which the graph does not show."""
        schema = getattr(node.target, "_schema", None)
        aliases = schema is not None and any(result.alias_info for result in schema.returns)
        writes = schema is not None and schema.is_mutable
        if name == "ruled_module" and node.args[1] in self.captured.aliasing:
            aliases, writes = True, self.captured.aliasing[str(node.args[1])]
        sources = [source for source in node.all_input_nodes if _shares_memory(node, source)]
        if aliases or "dropout" in name or node.target is operator.getitem:
            sources += node.all_input_nodes[:1]
        if not sources:
            return
        shared = list({other: None for source in sources for other in self.sharing.get(source, [source])})
        self.sharing.update(dict.fromkeys([*shared, node], shared))
        if writes:
            for other in shared:
                self.overwritten.setdefault(other, node)
        shared.append(node)


def _shares_memory(node: fx.Node, source: fx.Node) -> bool:
    """As it did while the graph was captured. Not every operation that can return its input says so."""
    return not _memory(node).isdisjoint(_memory(source))


def _memory(node: fx.Node) -> set[int]:
    if "torchreg_memory" not in node.meta:
        values = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]
        node.meta["torchreg_memory"] = {value.untyped_storage()._cdata for value in values}
    return node.meta["torchreg_memory"]


def _refuse_other_targets(node: fx.Node) -> None:
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", [])
    if any(argument.alias_info and argument.alias_info.is_write for argument in arguments[1:]):
        raise NoBound("it writes its result into another tensor, as with out=; write it out of place")


def _constant(node: fx.Node, args: Any, kwargs: Any) -> Any:
    operation: Any = node.target
    random = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
    if random and arguments_of(node).get("train", True):
        raise NoBound("it stays random in eval mode")
    if getattr(getattr(operation, "_schema", None), "is_mutable", False):
        args = (args[0].clone(), *args[1:])  # the target may be the user's own buffer
    return operation(*args, **kwargs)


def _refusal(node: fx.Node, reason: str) -> ValueError:
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", "the model"))
    place = f"{path!r} ({str(kind).rpartition('.')[2]})" if path else "the model's forward"
    return ValueError(
        f"No Lipschitz bound for {name_of(node)} in {place}: {reason}. If you know the constant of a module "
        "around it, use torchreg.register_lipschitz_rule. SpectralNorm and GradientPenalty need no bound."
    )
