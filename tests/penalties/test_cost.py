"""Reused gradients, compiled formulas, and operation counts, which need no clock."""

from contextlib import nullcontext

import pytest
import torch
import torchvision
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from benchmarks.timing import operations
from tests.support import assert_same_weights, mlp, pair, saved_and_loaded, train
from torchreg import Lipschitz, SpectralNorm, attach
from torchreg._core.linalg import power


@pytest.mark.parametrize(
    ("penalty", "most"),
    [
        (SpectralNorm(1e-3), 800),
        (SpectralNorm(1e-3, every=8), 150),
        (Lipschitz(input_shape=(3, 224, 224), every=8), 300),
    ],
    ids=str,
)
@pytest.mark.slow
def test_operations_per_step_on_resnet18(penalty, most, monkeypatch):
    monkeypatch.setattr(power, "_ritz_vectors", lambda op, state: state["vectors"])  # only the first step's
    model = torchvision.models.resnet18()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer = optim.SGD(model.parameters(), 0.0, foreach=True)
    own = operations(optimizer.step, 1)
    attach(penalty, model, optimizer)
    optimizer.step()
    assert operations(optimizer.step, penalty.every) - own <= most


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("squared", [False, True])
def test_the_direct_spectral_gradient_equals_autograds(dtype, squared, device):
    layers = [nn.Conv2d(6, 6, 3) for _ in range(3)]
    layers += [
        nn.Conv2d(2, 40, 3),
        nn.Conv2d(3, 5, (3, 4), 2),
        nn.Conv1d(2, 20, 5, 3, dilation=2),
        nn.Conv2d(3, 4, 1, 2),
    ]
    layers += [nn.Conv3d(2, 3, 2), nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)]
    hooked, plain = pair(nn.ModuleList(layers).to(device, dtype))
    attach(SpectralNorm(0.3, squared=squared), hooked, optimizer := optim.SGD(hooked.parameters(), 0.0))
    optimizer.step()
    for layer, alone in zip(hooked, plain, strict=True):
        SpectralNorm(0.3, squared=squared)(alone).backward()
        assert_close(
            layer.weight.grad, alone.weight.grad, atol=2e-4 if dtype == torch.float32 else 1e-7, rtol=0
        )


@pytest.mark.parametrize("workspace", [1, 10_000])
def test_layers_of_one_shape_get_the_same_gradients_in_smaller_batches(workspace, monkeypatch):
    together, apart = pair(nn.ModuleList(nn.Conv2d(6, 6, 3) for _ in range(5)).double())
    SpectralNorm()(together).backward()
    monkeypatch.setattr("torchreg._core.linalg.power._BATCH_WORKSPACE", workspace)
    SpectralNorm()(apart).backward()
    assert_close([layer.weight.grad for layer in apart], [layer.weight.grad for layer in together])


REUSED = [lambda: SpectralNorm(0.1, every=4), lambda: Lipschitz(0.1, input_shape=(6,), target=0.01, every=4)]


@pytest.mark.parametrize("make", REUSED)
def test_a_gradient_is_reused_between_refreshes(make, device):
    model, gradients = mlp(6, 5, 3, device=device), []
    attach(make(), model, optimizer := optim.SGD(model.parameters(), 0.1), schedule=lambda step: 1 + step)
    for step in range(6):
        if step % 4 == 0:
            (expected,) = torch.autograd.grad(make()(model), model[0].weight)
        optimizer.zero_grad()
        optimizer.step()
        gradients.append(model[0].weight.grad / (1 + step))
        assert_close(gradients[-1], expected)
    assert not torch.allclose(gradients[3], gradients[4])


@pytest.mark.parametrize("make", REUSED)
@pytest.mark.parametrize("mode", ["gradient", "decoupled"])
def test_the_reused_gradient_resumes_exactly(make, mode, device):
    models = pair(mlp(device=device))
    for model, is_resumed in zip(models, (False, True), strict=True):
        handle = attach(make(), model, optimizer := optim.Adam(model.parameters(), 0.01), mode=mode)
        train(model, optimizer, 6)
        if is_resumed:
            handle.remove()
            attach(make(), model, optimizer, mode=mode).load_state_dict(saved_and_loaded(handle.state_dict()))
        train(model, optimizer, range(6, 11))
    assert_same_weights(*models, 0)


class Quartic(torchreg.WeightPenalty):
    def value(self, weight):
        return weight.pow(4).sum()


@pytest.mark.filterwarnings("error:compile=True")
@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize(
    ("penalty", "mode"), [(Quartic(0.1), "decoupled"), (torchreg.MCP(0.01, threshold=0.1), "proximal")]
)
def test_a_compiled_formula_equals_the_eager_one_and_compiles_once(penalty, mode, device):
    models = pair(mlp(6, 3, device=device, dtype=torch.float32))
    for model, compile in zip(models, (True, False), strict=True):
        optimizer = optim.SGD(model.parameters(), 0.05)
        attach(penalty, model, optimizer, mode=mode, schedule=lambda step: 1 + step, compile=compile)
        train(model, optimizer, 1)
        with torch.compiler.set_stance("fail_on_recompile"):
            train(model, optimizer, 5)
    assert_same_weights(*models, 1e-6)


class Branching(torchreg.WeightPenalty):
    def value(self, weight):
        return weight.square().sum() if weight.sum() > 0 else weight.abs().sum()


@pytest.mark.parametrize("kind", [SpectralNorm, Branching])
def test_what_cannot_be_compiled_says_so_and_runs(kind):
    models = pair(mlp(6, 3))
    with pytest.warns(UserWarning, match=f"cannot serve {kind.__name__}") as caught:
        for model, compile in zip(models, (True, False), strict=True):
            attach(kind(0.1), model, optimizer := optim.SGD(model.parameters(), 0.1), compile=compile)
            train(model, optimizer, 2)
    assert len([warning for warning in caught if "cannot serve" in str(warning.message)]) == 1
    assert_same_weights(*models, 0)


@pytest.mark.parametrize(("every", "schedule"), [(1, None), (4, None), (1, lambda step: 1.0)])
def test_a_graph_capture_is_refused_where_it_would_freeze_something(every, schedule, monkeypatch):
    """With a stand-in for the capture. test_accelerator.py has a real one."""
    optimizer = optim.SGD((model := mlp()).parameters())
    handle = attach(SpectralNorm(0.1, every=every), model, optimizer, schedule=schedule)
    monkeypatch.setattr("torchreg.hooks.regularizer.is_capturing", lambda _: True)
    is_fixed = every == 1 and schedule is None
    with nullcontext() if is_fixed else pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()
    assert handle.step == is_fixed
