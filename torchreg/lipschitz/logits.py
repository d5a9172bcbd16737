"""How a classifier's graph ends."""

from torch import Tensor, fx

from .nodes import RESHAPES, arguments_of, name_of

_DENSE = ("linear", "addmm", "matmul", "mm")
_AFFINE = RESHAPES | {"dropout", "batch_norm", "add", "sub", "mul", "div", "to"}
_PROBABILITIES = ("sigmoid", "hardsigmoid")
# After these, the sign of a logit still tells its class.
_KEEPS_THE_SIGN = _AFFINE | {"neg", "mean", "sum", "rsub"}
_KEEPS_THE_SIGN |= {"slice", "select", "permute", "transpose", "type_as"}
_KEEPS_THE_SIGN |= {f"{kind}_pool{n}d" for kind in ("avg", "max", "adaptive_avg") for n in (1, 2, 3)}


def output_of(graph: fx.Graph) -> fx.Node:
    outputs = graph.output_node().all_input_nodes
    value = outputs[0].meta.get("val") if len(outputs) == 1 else None
    if not (isinstance(value, Tensor) and value.ndim == 2 and len(value) == 1):
        raise ValueError("A certificate needs a model that returns one tensor of shape (examples, classes).")
    return outputs[0]


def linear_scores(graph: fx.Graph) -> fx.Node | None:
    """A node that is affine in the last dense layer's outputs, and whose differences are the model's."""
    known = output_of(graph).meta
    if "torchreg_scores" not in known:
        known["torchreg_scores"] = _linear_scores(graph)
    return known["torchreg_scores"]


def _linear_scores(graph: fx.Graph) -> fx.Node | None:
    scores = output_of(graph)
    if name_of(scores) == "log_softmax" and arguments_of(scores)["dim"] % 2:
        scores = scores.all_input_nodes[0]
    node, live = scores, _live(graph)
    while name_of(node) in _AFFINE:
        sources = [source for source in node.all_input_nodes if source in live]
        if len(sources) != 1 or sources[0].meta["val"].shape != node.meta["val"].shape:
            return None
        node = sources[0]
    return scores if name_of(node) in _DENSE else None


def _live(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on the input, which is the last placeholder."""
    live = {graph.find_nodes(op="placeholder")[-1]}
    for node in graph.nodes:
        if not live.isdisjoint(node.all_input_nodes):
            live.add(node)
    return live


def decision_level(graph: fx.Graph) -> float:
    """The value at which the class of a single output changes."""
    node = output_of(graph)
    while name_of(node) in RESHAPES:
        node = node.all_input_nodes[0]
    if name_of(node) in _PROBABILITIES:
        return 0.5
    live, pending = _live(graph), node.all_input_nodes if name_of(node) == "tanh" else [node]
    while pending:
        node, *pending = pending
        if node in live and node.all_input_nodes and not (name_of(node) in _DENSE or "conv" in name_of(node)):
            if name_of(node) not in _KEEPS_THE_SIGN:
                raise ValueError(
                    f"The model's single output passes {name_of(node)}, so its sign need not be its class. "
                    "Pass the model without that last step."
                )
            pending += node.all_input_nodes
    return 0.0
