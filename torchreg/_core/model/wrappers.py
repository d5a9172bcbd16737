"""Finding a user's model inside the wrappers that compile, replicate or shard it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

Model = nn.Module | Tensor | Iterable[Tensor]
Resolved = nn.Module | list[Tensor]

# Where torch.compile, activation checkpointing and Fabric keep the module that they wrap.
WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_UNSUPPORTED_SHARDING = (
    "torchreg does not support {}, which hides the weights' shapes and gradients. "
    "Shard with torch.distributed.fsdp.fully_shard (Lightning's ModelParallelStrategy), or use DDP."
)


def as_model(model: Model) -> Resolved:
    """The module without its wrappers, or the tensors in a list that can be read twice."""
    if isinstance(model, nn.Module):
        return unwrap(model)
    if isinstance(model, Tensor):
        return [model]
    tensors = list(model) if isinstance(model, Iterable) else [model]
    for item in tensors:
        if not isinstance(item, Tensor):
            raise TypeError(
                "Expected an nn.Module, a tensor or an iterable of tensors, but found a "
                f"{type(item).__name__}. Pass the model itself."
            )
    if not tensors:
        raise ValueError(
            "No tensors were given. A generator can be read only once: pass the model or a list."
        )
    return tensors


def unwrap(module: nn.Module) -> nn.Module:
    children = module._modules
    if isinstance(module, _REPLICATORS):
        return unwrap(module.module)
    for name in WRAPPER_CHILDREN:
        if (inner := children.get(name)) is not None:
            return unwrap(inner)
    if "_fsdp_wrapped_module" in children:
        refuse_sharding("FSDP1 (FullyShardedDataParallel)")
    return module


def refuse_torchscript(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError(
            f"{module.original_name} is compiled by TorchScript, so running it would change it. "
            "Pass the Python module."
        )


def as_it_runs(model: nn.Module) -> nn.Module:
    """The module inside what replicates it, and still compiled."""
    compiled = model._modules.get("_orig_mod")
    if compiled is not None and unwrap(compiled) is compiled:
        return model
    inner = model.module if isinstance(model, _REPLICATORS) else compiled
    return unwrap(model) if inner is None else as_it_runs(inner)


def in_fabric_precision(model: object) -> None:
    """Has the module inside Fabric's wrapper convert as the wrapper does. `preserve_state` undoes it."""
    if isinstance(model, nn.Module) and "_forward_module" in model._modules:
        precision, forward = vars(model)["_strategy"].precision, unwrap(model).forward

        def converting(*args: object, **kwargs: object) -> object:
            args, kwargs = precision.convert_input((args, kwargs))
            with precision.forward_context():
                output = forward(*args, **kwargs)
            return precision.convert_output(output)  # to the default dtype, which that context changes

        vars(unwrap(model))["forward"] = converting


def module_at(module: nn.Module, path: str) -> Any:
    """By a path without the parts that wrappers add."""
    for name in filter(None, path.split(".")):
        module = unwrap(module.get_submodule(name))
    return module


def refuse_sharding(engine: str) -> None:
    raise ValueError(_UNSUPPORTED_SHARDING.format(engine))


def refuse_deepspeed(*objects: object) -> None:
    for item in objects:  # Accelerate and Lightning wrap it in classes of their own; a name only refuses
        classes = type(item).mro()
        if any(cls.__module__.startswith("deepspeed") or "DeepSpeed" in cls.__name__ for cls in classes):
            refuse_sharding("DeepSpeed")


def reshard(model: Resolved) -> None:
    """FSDP2 leaves gathered stand-ins in the model after a forward pass; optimizers hold the shards."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if is_fully_sharded(module):
            module.reshard()  # type: ignore[operator]


def is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard") and hasattr(type(module), "unshard")


def parameters_by_name(model: Resolved) -> dict[str, Tensor]:
    """Tied ones once. Bare tensors are named by their positions."""
    if isinstance(model, nn.Module):
        return {plain_name(name): parameter for name, parameter in model.named_parameters()}
    return {str(index): tensor for index, tensor in enumerate({id(t): t for t in model}.values())}


def plain_name(name: str) -> str:
    """A parameter's name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_CHILDREN)
