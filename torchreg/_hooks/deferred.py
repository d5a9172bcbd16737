"""Reading a device's numbers without stalling it."""

from typing import Any

import torch
from torch import Tensor


class Deferred:
    """Starts a copy to the host. By the time that it is read, a step later, it has arrived."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrival = (
            None
            if tensor.device.type == "cpu"
            else torch.accelerator.current_stream(tensor.device).record_event()
        )

    def read(self) -> Any:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()
