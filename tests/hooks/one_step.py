"""The step takes w = 1 to 0.95: no data gradient, lr 0.1, L2(0.25)."""

import pytest
import torch
from torch import optim

from tests.support import parameter
from torchreg import L1, L2, attach

MODES = ["gradient", "decoupled", "proximal"]
each_mode = pytest.mark.parametrize("mode", MODES)


def the_step(device, mode="gradient", make=optim.SGD, **options):
    """L1(0.5) has the same gradient at 1 as L2(0.25), and also gives 0.95 as a prox."""
    weight = parameter([1.0], device, torch.float32)
    optimizer = make([weight], lr=0.1, **options)
    return (
        weight,
        optimizer,
        attach(L1(0.5) if mode == "proximal" else L2(0.25), weight, optimizer, mode=mode),
    )
