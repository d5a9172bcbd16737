"""Precision and sharding: what every formula needs to know about a tensor."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, ParamSpec, TypeGuard, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Scalar = float | Tensor
"""A number, or a 0-d tensor where reading it would stall an accelerator."""

_P = ParamSpec("_P")
_R = TypeVar("_R")
_HALF = (torch.float16, torch.bfloat16)
_PLAIN = {Tensor, torch.nn.Parameter}


def parameters_of(*optimizers: Any) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def fixed_noise(shape: Sequence[int], seed: int = 0, dtype: torch.dtype | None = None) -> Tensor:
    """From a private generator on the CPU: replicas must agree, and the user's stream must not move."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu")


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in _HALF


def upcast(tensor: Tensor) -> Tensor:
    """The tensor in float32 or better."""
    return tensor.float() if tensor.dtype in _HALF else tensor


def has_float64(device: torch.device) -> bool:
    """Apple's devices have none."""
    if device.type not in ("cpu", "cuda"):
        try:
            torch.empty(0, dtype=torch.float64, device=device)
        except TypeError:
            return False
    return True


def in_float64(tensor: Tensor) -> Tensor:
    """On the CPU, if its device has none. A complex one stays complex."""
    there = tensor if has_float64(tensor.device) else tensor.cpu()
    return there.to(torch.promote_types(tensor.dtype, torch.float64))


def squared(tensor: Tensor) -> Tensor:
    return (tensor * tensor.conj()).real if tensor.is_complex() else tensor.square()


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Keeps autocast from rounding matrix products."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@contextmanager
def backend_flag(backend: object, name: str, value: object) -> Iterator[None]:
    before = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, before)


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """For measurements, which neither autocast nor a lowered float32 precision, such as TF32, may round."""
    backends: Any = torch.backends
    by_device = {
        "cuda": (backends.cuda.matmul, backends.cudnn.conv),
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),
    }
    with ExitStack() as stack:
        stack.enter_context(full_precision(device))
        for backend in by_device.get(device.type, ()):
            if backend.fp32_precision not in ("ieee", "none"):
                stack.enter_context(backend_flag(backend, "fp32_precision", "ieee"))
        yield


@contextmanager
def _ordinary_tensors() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def outside_autograd() -> AbstractContextManager[object]:
    """No graph, and no inference mode either, which would keep a term from building one of its own."""
    return _ordinary_tensors() if torch.is_inference_mode_enabled() else torch.no_grad()


def under_transform() -> bool:
    """Inside `torch.func`, tensors are wrappers that must be neither cached nor written to."""
    return torch._C._are_functorch_transforms_active()


def with_adjoint(
    affine: Callable[..., Tensor], x: Tensor, *constants: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """affine(x, *constants), and the adjoint of its linear part."""
    # In inference mode, where Lightning validates, some versions of `vjp` silently give zeros.
    with torch.inference_mode(False):
        x, *fixed = (t.clone() if t.is_inference() else t for t in (x, *constants))
        image, pullback = torch.func.vjp(lambda x: affine(x, *fixed), x)[:2]

    def adjoint(cotangent: Tensor) -> Tensor:
        with torch.inference_mode(False):
            return pullback(cotangent, create_graph=False)[0]

    return image, adjoint


def eagerly(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keeps torch.compile out of stateful code, without importing the compiler until it is in use."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return call


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    # Importing DTensor to test for it would add half a second to `import torchreg`.
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard. No communication."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def all_local(tensors: Sequence[Tensor]) -> list[Tensor]:
    are_plain = _PLAIN.issuperset(map(type, tensors))
    return list(tensors if are_plain else map(local, tensors))


def gather(tensor: Tensor) -> Tensor:
    """The full tensor, gathered from all ranks."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(full: Tensor, like: Tensor) -> Tensor:
    """The part of `full` that lines up with this rank's shard of `like`. No communication."""
    if not is_sharded(like):
        return full
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None).to_local()


def placed_like(tensor: "DTensor", like: Tensor) -> Tensor:
    """One DTensor, spread over the ranks as another is."""
    assert is_sharded(like)
    return tensor if tensor.placements == like.placements else tensor.redistribute(placements=like.placements)


def sum_shards(part: Tensor, like: Tensor) -> Tensor:
    """Adds up a value that each rank computed from its shard of `like`."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor, Partial, Replicate

    placements = [Replicate() if placement.is_replicate() else Partial() for placement in like.placements]
    total = DTensor.from_local(part.detach().clone(), like.device_mesh, placements).full_tensor()
    return total + (part - part.detach())


def add_scaled_(target: Tensor, source: Tensor, scale: Scalar) -> None:
    """target += scale · source, shard by shard."""
    if is_sharded(source):
        source = placed_like(source, target)
    if isinstance(scale, Tensor):
        local(target).addcmul_(local(source), scale)
    else:
        local(target).add_(local(source), alpha=scale)


def add_all_scaled_(targets: list[Tensor], sources: list[Tensor], scale: Scalar) -> None:
    """The same for many, in one call where that is possible."""
    if isinstance(scale, Tensor) or any(map(is_sharded, sources)):
        for target, source in zip(targets, sources, strict=True):
            add_scaled_(target, source, scale)
    else:
        torch._foreach_add_(all_local(targets), sources, alpha=scale)


def add_up(values: list[Tensor]) -> Tensor:
    """The sum of 0-d tensors, which may lie on several devices."""
    if len(values) < 2:
        return values[0] if values else torch.zeros(())
    return torch.stack([value.to(values[0].device) for value in values]).sum()


def count_zeros(tensor: Tensor) -> Tensor:
    part = local(tensor.detach())
    return sum_shards(part.numel() - torch.count_nonzero(part), tensor)


def share_of_zeros(tensors: list[Tensor]) -> float:
    size = sum(tensor.numel() for tensor in tensors)
    return int(add_up([count_zeros(tensor) for tensor in tensors])) / size if size else 0.0
