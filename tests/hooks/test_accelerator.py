"""A step never makes the host wait for the GPU."""

import contextlib

import pytest
import torch
from torch import nn

import torchreg
from torchreg import L1, L2, SpectralNorm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

CASES = [
    (p, mode)
    for p in (L1, L2, torchreg.ElasticNet, torchreg.GroupLasso)
    for mode in ("gradient", "decoupled", "proximal")
]
CASES += [
    (lambda s: torchreg.MCP(s, threshold=0.1), "proximal"),
    (SpectralNorm, "gradient"),
    (lambda s: SpectralNorm(s, conv="reshape"), "decoupled"),
    (lambda s: SpectralNorm(s, input_shape=(3, 8, 8)), "gradient"),
    (lambda s: torchreg.Lipschitz(s, input_shape=(3, 8, 8), target=0.01), "gradient"),
]


@pytest.mark.parametrize(("make", "mode"), CASES)
@pytest.mark.parametrize("fused", [False, True])
def test_no_host_sync(make, mode, fused):
    layers = (
        nn.Conv2d(3, 24, 3, padding=1),
        nn.Conv2d(24, 24, 3, 2),
        nn.Flatten(),
        nn.Linear(216, 1300),  # large enough for launches of its own
        nn.Linear(1300, 3),
    )
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(enabled=fused)
    handle = torchreg.attach(make(1e-4), model, optimizer, mode=mode, schedule=lambda step: 1 + step)
    x = torch.randn(4, 3, 8, 8, device="cuda")
    try:
        for _ in range(22):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            torch.cuda.set_sync_debug_mode("error")  # the first step may read what it needs
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert handle.step == 22


@pytest.mark.parametrize("schedule", [None, lambda step: 1 + step])
def test_a_cuda_graph_replays_a_fixed_strength_and_refuses_a_schedule(schedule):
    weight = torch.ones(4, device="cuda", requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    torchreg.attach(
        L2(0.25), weight, optimizer := torch.optim.SGD([weight], 0.1), mode="decoupled", schedule=schedule
    )
    refused = pytest.raises(RuntimeError, match="CUDA graph") if schedule else contextlib.nullcontext()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), refused:
        optimizer.step()
    graph.replay(), graph.replay()
    assert weight[0].item() == pytest.approx(1 if schedule else 0.95**2)


def test_tf32_does_not_lift_the_lower_bound(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    layer = nn.Linear(128, 128, device="cuda")
    layer.weight.data = 1.0007 * torch.eye(128, device="cuda")  # TF32 rounds it to 1.00098
    assert torchreg.lipschitz_lower_bound(layer, torch.ones(32, 128, device="cuda")) <= 1.00071
    assert torch.backends.cuda.matmul.allow_tf32
