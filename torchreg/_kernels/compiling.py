"""Opt-in compilation of the elementwise kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


@cache
def compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(kernel, dynamic=False)
