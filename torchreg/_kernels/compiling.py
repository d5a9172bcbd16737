"""Opt-in compilation of the elementwise kernels."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

# A hook sets this around its calls into a penalty.
compile_kernels: ContextVar[bool] = ContextVar("torchreg_compile_kernels", default=False)


@cache
def compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(kernel, dynamic=False)
