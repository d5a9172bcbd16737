"""Optimizers that step inside backward, one for each parameter."""

import pytest
from torch import optim
from torch.distributed.optim import _apply_optimizer_in_backward

import torchreg
from tests.support import assert_same_weights, data_loss, matrices, mlp, pair, train


def stepping_in_backward(model):
    optimizers = {p: optim.Adam([p], 0.01) for p in model.parameters()}
    for parameter, optimizer in optimizers.items():
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
    return optimizers


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["gradient", "decoupled", "proximal"])
def test_they_equal_one_optimizer(mode):
    layerwise, plain = pair(mlp())
    optimizers, penalty = stepping_in_backward(layerwise), torchreg.L1(0.01) + torchreg.Orthogonal(0.01)
    for weight in matrices(layerwise):
        torchreg.attach(penalty, layerwise, optimizers[weight], mode=mode)
    for step in range(5):
        data_loss(layerwise, step).backward()
    torchreg.attach(penalty, plain, optimizer := optim.Adam(plain.parameters(), 0.01), mode=mode)
    train(plain, optimizer)
    assert_same_weights(layerwise, plain)


def test_what_cannot_work_is_named():
    optimizers = stepping_in_backward(model := mlp())
    with pytest.raises(TypeError, match="each optimizer in it"):
        torchreg.attach(torchreg.L2(), model, optimizers)
    torchreg.regularize(model, optimizers[model[0].weight], [7], data_loss)
    with pytest.raises(RuntimeError, match="inside backward"):
        data_loss(model, 0).backward()
    _apply_optimizer_in_backward(optim.SGD, (model := mlp()).parameters(), {"lr": 0.1})
    with pytest.raises(ValueError, match="inside backward"):
        torchreg.attach(torchreg.L2(), model, optim.SGD(model.parameters()))
