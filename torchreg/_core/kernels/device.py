"""The one place that tells a CPU from an accelerator, where launches cost time and reads stall."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tensors import Scalar


def on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def host_scalar(value: Scalar) -> Scalar:
    """A Python number, unless that would wait for an accelerator."""
    return value.item() if isinstance(value, Tensor) and on_host(value) else value


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may be read back."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def newton_steps(like: Tensor, on_accelerator: int) -> range:
    """A CPU stops when `has_converged`. An accelerator takes a fixed number, since asking would stall it."""
    return range(50 if on_host(like) else on_accelerator)


def has_converged(value: Tensor, rise: Tensor) -> bool:
    return on_host(value) and not (rise > torch.finfo(value.dtype).eps ** 0.75 * value).any()


def on_the_host(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copies, for which the host waits once for each device."""
    originals = list(tensors)
    last = {tensor.device: tensor for tensor in originals}  # a device copies in order
    return [each.to("cpu", non_blocking=each is not last[each.device], copy=True) for each in originals]


def read_together(numbers: Sequence[Scalar]) -> list[float]:
    copies = iter(on_the_host(each.detach() for each in numbers if isinstance(each, Tensor)))
    return [float(next(copies) if isinstance(each, Tensor) else each) for each in numbers]


class Deferred:
    """Starts a copy to the host. By the time that it is read, a step later, it has arrived."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        is_there = tensor.device.type == "cpu"
        self._arrival = None if is_there else torch.accelerator.current_stream(tensor.device).record_event()

    def read(self) -> Any:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()
