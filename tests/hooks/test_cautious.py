import copy

import pytest
import torch
from torch import optim

import torchreg
from tests import lightning_support, transformers_support
from tests.support import assert_same_weights, data_loss, matrices, mlp, pair, train
from torchreg import L1, L2, SpectralNorm, attach


def by_hand(model, optimizer, penalty, steps=4):
    for step in range(steps):
        slopes = torch.autograd.grad(copy.deepcopy(penalty).eval()(model), matrices(model))
        before = [weight.detach().clone() for weight in matrices(model)]
        optimizer.zero_grad()
        data_loss(model, step).backward()
        optimizer.step()
        for weight, old, slope in zip(matrices(model), before, slopes, strict=True):
            move = -optimizer.param_groups[0]["lr"] * slope
            weight.data += move * (move * (weight.data - old) >= 0)


@pytest.mark.parametrize("penalty", [L2(0.5), L1(0.1) + L2(0.2), torchreg.Orthogonal(0.1)], ids=str)
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.NAdam])
def test_it_is_the_hand_written_rule(kind, penalty, device):
    ours, theirs = pair(mlp(device=device))
    attach(penalty, ours, optimizer := kind(ours.parameters(), 0.01), mode="decoupled", cautious=True)
    train(ours, optimizer, 4)
    by_hand(theirs, kind(theirs.parameters(), 0.01), penalty)
    assert_same_weights(ours, theirs)


def test_a_weight_that_the_step_does_not_move_decays_and_one_that_grows_does_not():
    weight = torch.ones(3, requires_grad=True)
    attach(L2(1.0), weight, optimizer := optim.SGD([weight], 0.1), mode="decoupled", cautious=True)
    weight.grad = torch.tensor([-1.0, 0.0, 1.0])
    optimizer.step()
    assert weight.tolist() == pytest.approx([1.1, 0.8, 0.7])


@pytest.mark.parametrize("mode", ["gradient", "proximal"])
def test_the_other_modes_refuse_it(mode):
    with pytest.raises(ValueError, match='mode="decoupled"'):
        attach(SpectralNorm(), model := mlp(), optim.SGD(model.parameters()), mode=mode, cautious=True)


def test_lightning():
    callback = torchreg.lightning.Regularize(L2(0.5), mode="decoupled", cautious=True)
    lightning_support.trainer(callback, max_steps=4).fit(task := lightning_support.Task())
    by_hand(model := lightning_support.Task().net, optim.Adam(model.parameters(), 0.01), L2(0.5))
    assert_same_weights(task, model, 1e-6)


def test_the_hugging_face_callback_decays_less_than_without_it(tmp_path):
    norms = []
    for strength, cautious in [(2.0, False), (2.0, True), (0.0, False)]:
        callback = torchreg.transformers.Regularize(L2(strength), mode="decoupled", cautious=cautious)
        model = transformers_support.Regression()
        transformers_support.trainer(tmp_path, callback, model=model, save_strategy="no").train()
        norms.append(L2()(model).item())
    assert norms[0] < norms[1] < norms[2]
