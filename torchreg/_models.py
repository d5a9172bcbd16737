"""Looking at a user's model without changing it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ._tensors import is_sharded

Model = nn.Module | Tensor | Iterable[Tensor]

# Where torch.compile, activation checkpointing and Fabric keep the module that they wrap.
WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_UNSUPPORTED_SHARDING = (
    "torchreg does not support {}, which hides the weights' shapes and gradients. "
    "Shard with torch.distributed.fsdp.fully_shard (Lightning's ModelParallelStrategy), or use DDP."
)


def as_model(model: Model) -> nn.Module | list[Tensor]:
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
    children: dict[str, Any] = module._modules
    if isinstance(module, _REPLICATORS):
        return unwrap(children["module"])
    for name in WRAPPER_CHILDREN:
        if name in children:
            return unwrap(children[name])
    if "_fsdp_wrapped_module" in children:
        refuse_sharding("FSDP1 (FullyShardedDataParallel)")
    return module


def refuse_sharding(engine: str) -> None:
    raise ValueError(_UNSUPPORTED_SHARDING.format(engine))


def refuse_deepspeed(*objects: object) -> None:
    for item in objects:
        if any(
            cls.__module__.startswith("deepspeed") or "DeepSpeed" in cls.__name__ for cls in type(item).mro()
        ):
            refuse_sharding("DeepSpeed")


def reshard(model: nn.Module | list[Tensor]) -> None:
    """FSDP2 leaves gathered stand-ins in the model after a forward pass; optimizers hold the shards."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if _is_fully_sharded(module):
            module.reshard()  # type: ignore[operator]


def _is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard") and hasattr(type(module), "unshard")


def runnable(model: object, purpose: str) -> nn.Module:
    """The bare module, checked for uses that run a forward pass of their own."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{purpose} runs the model, so pass the nn.Module, not a {type(model).__name__}.")
    module = unwrap(model)
    if any(map(_is_fully_sharded, module.modules())) or any(map(is_sharded, module.parameters())):
        raise ValueError(
            f"{purpose} runs the model, which would disturb its sharding. "
            "Use an unsharded copy, DDP, or SpectralNorm without input_shape."
        )
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ValueError(f"{purpose} found a lazy layer with no weights yet. Run one forward pass first.")
    return module


@contextmanager
def evaluating(model: nn.Module | list[Tensor]) -> Iterator[None]:
    """Eval mode, after which each module gets its own mode back."""
    # Not model.eval(): overrides of train() can merge or freeze weights.
    training = [m for m in model.modules() if m.training] if isinstance(model, nn.Module) else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def twin(module: nn.Module) -> nn.Module:
    """An eval-mode copy that shares the parameters, and whose buffers and attributes can be overwritten."""
    copies: dict[nn.Module, nn.Module] = {}
    for original in module.modules():
        copy = copies[original] = object.__new__(type(original))
        vars(copy).update({k: v.copy() if isinstance(v, dict) else v for k, v in vars(original).items()})
        vars(copy).update(training=False, _compiled_call_impl=None)
        copy._buffers.update({name: buffer.clone() for name, buffer in original.named_buffers(recurse=False)})
    for copy in copies.values():
        copy._modules.update({k: copies[unwrap(m)] for k, m in copy._modules.items() if m is not None})
    return copies[module]


def example_input(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    like = next((p for p in (*model.parameters(), *model.buffers()) if p.is_floating_point()), torch.empty(0))
    return torch.zeros(1, *shape, dtype=like.dtype, device=like.device)


def run_example(model: nn.Module, shape: tuple[int, ...]) -> None:
    example = example_input(model, shape)
    devices = [] if example.is_cpu else [example.device]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=example.device.type):
            model(example)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        raise ValueError(
            f"The model does not run on a float input of input_shape={shape}, which is one example's shape "
            f"without the batch axis: {error}"
        ) from error
