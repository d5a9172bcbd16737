"""Reading the nodes of a captured graph."""

from typing import Any

from torch import fx

RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
RESHAPES |= {"alias", "clone", "contiguous"}


def name_of(node: fx.Node) -> str:
    """Its operation, in place or not."""
    name = getattr(node.target, "__name__", str(node.target)).split(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """By their names in the ATen schema, defaults filled in."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return {}
    if "torchreg_arguments" not in node.meta:
        given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | node.kwargs
        node.meta["torchreg_arguments"] = {
            each.name: given.get(each.name, each.default_value) for each in schema.arguments
        }
    return node.meta["torchreg_arguments"]
