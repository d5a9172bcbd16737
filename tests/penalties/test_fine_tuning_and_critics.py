import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from tests.support import assert_values, mlp, parameter
from torchreg import L1, L2, Box, GradientPenalty, GroupLasso, constrain


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def test_fisher_of_a_linear_model_has_a_closed_form():
    layer, x, y = nn.Linear(3, 1), torch.randn(20, 3), torch.randn(20, 1)
    found = torchreg.fisher(layer, zip(x, y, strict=True), squared_error)
    assert_close(found["weight"][0], (2 * (layer(x) - y) * x).square().mean(0))
    assert layer.weight.grad is None


def test_fisher_weights_batches_by_their_examples():
    inputs = torch.tensor([1.0] * 8 + [10.0])[:, None]
    found = torchreg.fisher(nn.Linear(1, 1), inputs.split(4), lambda model, x: model(x).mean())
    assert found["weight"].item() == pytest.approx((8 * 1 + 1 * 100) / 9)


@pytest.mark.parametrize("mode", ["gradient", "decoupled", "proximal"])
def test_importance_weighs_each_pull(mode, device):
    layer = nn.Linear(3, 1, bias=False, device=device)
    importance = {"weight": torch.tensor([[0.0, 0.5, 2.0]])}
    penalty = torchreg.L2SP(1.0, reference={"weight": torch.ones(1, 3)}, importance=importance)
    torchreg.attach(penalty, layer, optimizer := optim.SGD(layer.parameters(), 0.1), mode=mode)
    for _ in range(200):
        layer.weight.grad = layer.weight.detach() - 4
        optimizer.step()
    assert_values(layer.weight, [4, 2.5, 1.6], 1e-4)


def test_consolidation_forgets_less_than_plain_l2sp_and_learns_as_well():
    x = torch.randn(2, 200, 8) * torch.tensor([[1.0] * 4 + [0.1] * 4, [0.5] * 8])[:, None]
    tasks = [
        (x[0], x[0, :, :4].sum(1, keepdim=True) + 0.3 * torch.randn(200, 1)),
        (x[1], x[1, :, 3:].sum(1, keepdim=True)),
    ]

    def fitted(model, task, penalty=None):
        optimizer = optim.SGD((model := copy.deepcopy(model)).parameters(), 0.05)
        if penalty:
            torchreg.attach(penalty, model, optimizer, mode="proximal")
        for _ in range(300):
            optimizer.zero_grad()
            squared_error(model, task).backward()
            optimizer.step()
        return model

    first = fitted(nn.Linear(8, 1), tasks[0])
    importance = torchreg.fisher(first, zip(*tasks[0], strict=True), squared_error)
    penalties = [
        None,
        *(torchreg.L2SP(3.0, reference=first.state_dict(), importance=f) for f in (None, importance)),
    ]
    none, plain, weighted = (
        [squared_error(fitted(first, tasks[1], p), task) for task in tasks] for p in penalties
    )
    assert weighted[0] < none[0] / 5 and weighted[1] < 0.7 * plain[1]


def test_summed_outputs_take_one_backward_pass():
    nn.init.ones_((critic := nn.Conv1d(1, 1, 2)).weight)
    passes = []
    critic.register_forward_hook(lambda module, inputs, output: output.register_hook(passes.append) and None)
    value = GradientPenalty(target=1, outputs="sum")(critic, torch.randn(5, 1, 3))
    assert (value.item(), len(passes)) == (pytest.approx((math.sqrt(6) - 1) ** 2), 1)


def test_a_conditional_critic_in_train_mode_equals_the_hand_written_form():
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1)
            )

        def forward(self, x, label, *, gain):
            return gain * self.net(torch.cat([x, label], 1))

    critic, x, label = Critic(), torch.randn(6, 3, requires_grad=True), torch.randn(6, 1)
    found = GradientPenalty(10, target=1, outputs="sum", training=True)(critic, x, label, gain=2.0)
    assert critic.net[1].num_batches_tracked == 0
    (slopes,) = torch.autograd.grad(critic(x, label, gain=2.0).sum(), x, create_graph=True)
    expected = 10 * (slopes.norm(dim=1) - 1).square().mean()
    assert_close(*([v, *torch.autograd.grad(v, critic.net[0].weight)] for v in (found, expected)))


def test_a_box_clamps_and_has_an_exact_prox():
    weights = [parameter([-1.0, 2.0]), parameter([3.0, -2.0])]
    assert Box(low=0, high=2.5)(weights) == 3.5
    assert Box(low=0, high=2.5).prox(torch.tensor([-1.0, -0.25, 1, 4]), 0.5).tolist() == [-0.5, 0, 1, 3.5]
    constrain(Box(low=0), weights, optim.SGD(weights), bound=1.0)
    assert_values(torch.cat(weights), [0, 2, 3, -1])
    constrain(Box(low=0), weights, optim.SGD(weights), bound=0)
    assert torch.cat(weights).tolist() == [0, 2, 3, 0]


@pytest.mark.parametrize(("penalty", "order"), [(L1(), 1), (L2(), 2)])
@pytest.mark.parametrize(("per", "axis"), [("input", 0), ("unit", 1), ("layer", None)])
@pytest.mark.parametrize("equal", [False, True])
def test_columns_and_spheres(penalty, order, per, axis, equal, device):
    layer = nn.Linear(4, 3, device=device)
    layer.weight.data *= torch.tensor([0.01, 1, 3, 9], device=device)
    before = layer.weight.abs().pow(order).sum(axis)
    constrain(penalty, layer, optim.SGD(layer.parameters()), bound=2.0, per=per, equal=equal)
    assert_close(layer.weight.abs().pow(order).sum(axis), before.clamp(2.0 * equal, 2.0))


def test_equal_scales_each_spectral_norm_up_too():
    model = mlp()
    constrain(
        torchreg.SpectralNorm(squared=False),
        model,
        optim.SGD(model.parameters()),
        bound=3,
        per="layer",
        equal=True,
    )
    assert_values(torch.stack([torch.linalg.matrix_norm(layer.weight, 2) for layer in model[::2]]), 3, 1e-4)


@given(seed=st.integers(0, 999), exponent=st.integers(-9, 0), penalty=st.sampled_from([GroupLasso(), L1()]))
def test_a_tiny_ball_is_never_exceeded(seed, exponent, penalty):
    weight = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed)).requires_grad_()
    constrain(penalty, weight, optim.SGD([weight]), bound=10.0**exponent)
    assert penalty(weight) <= 10.0**exponent * (1 + 2e-7)
