"""Each set-up that docs/support.md opens with. test_step and test_optimum check the float64 run itself."""

from itertools import product

import pytest
import torch
from torch import nn, optim

from tests.hooks.ranks import on_two_ranks, optimizer_for, whole, wrap
from torchreg import ElasticNet, attach

OPTIMIZERS = ["SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad", "Adadelta"]
# The weights' dtype, and autocast's.
PRECISIONS = {
    "float32": (torch.float32, None),
    "autocast": (torch.float32, torch.bfloat16),
    "scaler": (torch.float32, torch.float16),
    "bfloat16": (torch.bfloat16, None),
}
ENGINES = ["ddp", "zero", "fsdp"]
CELLS = list(product(["gradient", "decoupled", "proximal"], OPTIMIZERS, PRECISIONS))


def trained(mode, name, precision, engine=None, device="cpu", strength=0.6):
    dtype, autocast = PRECISIONS.get(precision, (torch.float64, None))
    torch.manual_seed(0)
    model = wrap(engine, nn.Sequential(nn.Linear(20, 5)).bfloat16().to(device, dtype))
    options = {"lr": 1.0 if name == "Adadelta" and mode == "gradient" else 0.02}
    options |= {"momentum": 0.9} if name == "SGD" else {}
    optimizer = optimizer_for(engine, model, getattr(optim, name), **options)
    scaler = torch.amp.GradScaler(device, init_scale=256, enabled=precision == "scaler")
    attach(ElasticNet(strength), model, optimizer, mode=mode, precondition=name != "Adadelta")
    for _ in range(3):
        # Small integers and a linear loss give the same data gradient in every precision.
        x, y = (torch.randint(-2, 3, (4, width)).to(device, dtype) for width in (20, 5))
        optimizer.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = (model(x) * y).sum() / 16
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return torch.cat([whole(p).flatten().double() for p in model.parameters()])


def work(rank):
    return {(*cell, engine): trained(*cell, engine) for cell in CELLS for engine in ENGINES}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(work, tmp_path_factory.mktemp("ranks"))


def assert_follows_float64(weights, mode, name, precision):
    exact, plain = (trained(mode, name, "float64", strength=strength) for strength in (0.6, 0))
    share_of_effect = (weights.cpu() - exact).norm() / (plain - exact).norm()
    assert share_of_effect < (0.1 if precision == "bfloat16" else 1e-4)


@pytest.mark.parametrize("cell", CELLS, ids="-".join)
def test_one_process(cell, device):
    assert_follows_float64(trained(*cell, device=device.type), *cell)


@pytest.mark.parametrize("cell", CELLS, ids="-".join)
@pytest.mark.slow
def test_two_ranks(cell, ranks):
    for engine in ENGINES:
        assert torch.equal(ranks[0][*cell, engine], ranks[1][*cell, engine])
        assert_follows_float64(ranks[0][*cell, engine], *cell)
