"""Hooks on frozen, sparse, half-precision, channels_last and computed weights."""

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

import torchreg
from tests.hooks.one_step import each_mode
from tests.support import assert_same_weights, assert_values, mlp, pair, parameter, train
from torchreg import L1, L2, attach


@each_mode
def test_frozen_weights_wait_until_they_are_unfrozen_or_added(mode, device):
    model = nn.ParameterList(parameter([[1.0]], device) for _ in range(3))
    model[1].requires_grad_(False)
    attach(L1(0.5), model, optimizer := optim.SGD([model[0], model[1]], 0.1), mode=mode)
    optimizer.step(optimizer.zero_grad)
    assert model[1].grad is None
    model[1].requires_grad_()
    optimizer.add_param_group({"params": [model[2]]})
    optimizer.step(optimizer.zero_grad)
    assert_values(torch.cat(list(model)).flatten(), [0.9, 0.95, 0.95])


@each_mode
def test_sparse_embeddings(mode, device):
    layer = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True).to(device)
    attach(
        L1(0.5) if mode == "proximal" else L2(0.25),
        layer,
        optimizer := optim.SGD(layer.parameters(), 0.1),
        mode=mode,
    )
    (0 * layer(torch.tensor([1], device=device)).sum()).backward()
    optimizer.step()
    assert_values(layer.weight, 0.95)


def test_sparse_adam_gets_a_sparse_gradient(device):
    sparse, dense = (
        nn.Embedding.from_pretrained(torch.ones(3, 2), False, sparse=s).to(device) for s in (True, False)
    )
    for layer, make in [(sparse, optim.SparseAdam), (dense, optim.Adam)]:
        attach(L2(0.25), layer, optimizer := make(layer.parameters(), 0.1))
        for row in (1, 2, 1):
            optimizer.zero_grad()
            layer(torch.tensor([row], device=device)).sum().backward()
            optimizer.step()
    assert_same_weights(sparse, dense, 1e-5)


@each_mode
def test_channels_last_with_a_fused_optimizer_and_no_gradient(mode, device):
    models = pair(nn.Conv2d(4, 5, 3).to(device))
    models[0].to(memory_format=torch.channels_last)
    for model, fused in zip(models, (True, False), strict=True):
        attach(
            torchreg.GroupLasso(0.1),
            model,
            optimizer := optim.SGD(model.parameters(), 0.1, fused=fused),
            mode=mode,
        )
        optimizer.step()
    assert_same_weights(*models, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("penalty", "mode", "start", "steps", "expected"),
    [
        (L2(0.05), "decoupled", 1, 100, 0.990),
        (L1(0.1), "proximal", 0.5, 1000, 0.4),
        (L1(20), "gradient", 1, 1, 0.98),
    ],
)
def test_half_precision_updates_do_not_round_away(dtype, penalty, mode, start, steps, expected, device):
    weight = parameter([start] * 4, device, dtype)
    attach(penalty, weight, optimizer := optim.SGD([weight], 1e-3), mode=mode)
    for _ in range(steps):
        optimizer.step()
    assert_values(weight, expected, 2e-3)


@pytest.mark.parametrize(
    "rewrite", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)]
)
def test_computed_weights_take_the_gradient_and_refuse_writes(rewrite, device):
    hooked, plain = pair(mlp(device=device))
    rewrite(hooked[0]), rewrite(plain[0])
    attach(L1(0.01), hooked, optimizer := optim.Adam(hooked.parameters(), 0.01))
    train(hooked, optimizer)
    train(
        plain,
        optim.Adam(plain.parameters(), 0.01),
        term=lambda m: sum(0.01 * layer.weight.abs().sum() for layer in m[::2]),
    )
    assert_same_weights(hooked, plain)
    for mode in ("decoupled", "proximal"):
        with pytest.raises(ValueError, match=r"'0.weight' is computed"):
            attach(L1(), hooked, optimizer, mode=mode)
    with pytest.raises(ValueError, match=r"'0.weight' is computed"):
        torchreg.constrain(L2(), hooked, optimizer, bound=1)


def test_pruning_or_replacing_weights_after_attaching_is_noticed():
    layer = nn.Linear(2, 2)
    attach(L1(), layer, optimizer := optim.SGD(layer.parameters()), mode="decoupled")
    prune.identity(layer, "weight")
    with pytest.raises(ValueError, match="computed"):
        optimizer.step()
    prune.remove(layer, "weight")
    layer.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True)
    with pytest.raises(ValueError, match="holds none of the weights"):
        optimizer.step()
