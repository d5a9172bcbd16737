import copy
import statistics

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchreg
from tests.support import (
    assert_same_weights,
    digits_mlp,
    fit_digits,
    matrices,
    mlp,
    pair,
    sigma,
    train,
    written_out,
)
from torchreg import SpectralNorm


def true_omega(model):
    return sum(sigma(weight) ** 2 for weight in matrices(model))


@pytest.mark.parametrize(
    ("padding_mode", "options", "expected"),
    [
        ("zeros", {}, 9),
        ("zeros", {"input_shape": (1, 8, 8)}, 8.290859),
        ("circular", {"input_shape": (1, 8, 8)}, 9),
        ("zeros", {"conv": "reshape"}, 3),
    ],
)
def test_the_kernel_of_ones(padding_mode, options, expected, device):
    layer = nn.Conv2d(1, 1, 3, padding=1, padding_mode=padding_mode).to(device)
    nn.init.ones_(layer.weight)
    assert SpectralNorm(squared=False, **options)(layer).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("shape", [(10, 128), (100, 60), (600, 500)])
def test_the_first_call_has_converged(shape, device):
    weight = torch.randn(shape, device=device, requires_grad=True)
    value = SpectralNorm(squared=False)(weight)
    left, values, right = torch.linalg.svd(weight.detach().double())
    assert value.item() == pytest.approx(values[0].item(), rel=1e-5)
    assert_close(
        torch.autograd.grad(value, weight)[0], torch.outer(left[:, 0], right[0]).float(), atol=1e-3, rtol=0
    )


def test_reshape_flattens_a_transposed_kernel_as_pytorch_does():
    layer = nn.ConvTranspose2d(3, 5, 3)
    expected = sigma(layer.weight.transpose(0, 1).flatten(1))
    assert SpectralNorm(squared=False, conv="reshape")(layer).item() == pytest.approx(expected)


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.parametrize("squared", [True, False])
def test_a_zero_layer_has_no_gradient_and_recovers(size, squared, device):
    weight, penalty = (
        torch.zeros(size, size, device=device, requires_grad=True),
        SpectralNorm(squared=squared),
    )
    value = penalty(weight)
    assert value == 0
    assert not torch.autograd.grad(value, weight)[0].any()
    weight.data[:2, :2] = torch.tensor([[3.0, 0], [0, 1]])
    assert [penalty(weight).item() for _ in range(3)][-1] == pytest.approx(9 if squared else 3)


def test_eval_calls_converge_and_leave_the_training_state_alone(device):
    model = mlp(6, 200, 200, device=device)
    watched, unwatched = SpectralNorm(), SpectralNorm()
    assert watched(model) == unwatched(model)
    nn.init.normal_(model[2].weight)
    with torch.no_grad():
        assert watched(model).item() == pytest.approx(true_omega(model), rel=1e-5)
    assert watched(model.eval()).item() == pytest.approx(true_omega(model), rel=1e-5)
    assert watched(model.train()) == unwatched(model) < 0.95 * true_omega(model)


def test_an_averaged_copy_gets_its_own_true_norm(device):
    holder = nn.ModuleDict({"model": mlp(6, 60, 60, device=device), "penalty": SpectralNorm()})
    holder.penalty(holder.model)
    averaged = torch.optim.swa_utils.AveragedModel(holder, use_buffers=True)
    for _ in range(2):
        nn.init.normal_(holder.model[2].weight)
        averaged.update_parameters(holder)
    model = averaged.module.model
    assert averaged.module.penalty(model).item() == pytest.approx(true_omega(model))
    assert holder.penalty(model).item() == pytest.approx(true_omega(model))


@pytest.mark.slow
def test_the_estimate_keeps_up_while_training_flattens_the_spectrum(device):
    model, ratios = digits_mlp(device), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    handle = torchreg.attach(SpectralNorm(3e-2, include="2.*", squared=False), model, optimizer)
    fit_digits(
        model,
        optimizer,
        500,
        after_step=lambda: ratios.append(
            handle.metrics()["SpectralNorm/value"] / 3e-2 / sigma(model[2].weight)
        ),
    )
    assert 0.982 <= min(ratios) <= max(ratios) <= 1 + 1e-5
    assert statistics.median(ratios) >= 0.99


def cnn(device):
    layers = [nn.Conv2d(2, 12, 3, padding=1), nn.Conv2d(12, 20, 1), nn.ConvTranspose2d(20, 4, 3, 2, groups=2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(324, 3)).to(device, torch.float64)


@pytest.mark.parametrize("options", [{}, {"conv": "reshape"}, {"input_shape": (2, 4, 4)}, {"squared": False}])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_hook_equals_the_loss_term_on_convolutions(options, layout, device):
    hooked, plain = pair(cnn(device).to(memory_format=layout))
    torchreg.attach(
        SpectralNorm(0.1, **options), hooked, optimizer := torch.optim.SGD(hooked.parameters(), 0.05)
    )
    train(hooked, optimizer, shape=(2, 4, 4))
    train(
        plain, torch.optim.SGD(plain.parameters(), 0.05), term=SpectralNorm(0.1, **options), shape=(2, 4, 4)
    )
    assert_same_weights(hooked, plain, 1e-7)


@pytest.mark.parametrize("input_shape", [None, (2, 4, 4)])
def test_convolution_gradients(input_shape):
    layer = nn.Conv2d(2, 3, 3, padding=1).double()
    penalty = SpectralNorm(input_shape=input_shape)
    assert torch.autograd.gradcheck(lambda _: penalty(layer), layer.weight)
    with torch.inference_mode():
        measured = copy.deepcopy(penalty)(layer)
    assert_close(measured, penalty(layer))


def test_a_layer_used_at_two_sizes_counts_its_larger_norm():
    layer = nn.Conv1d(2, 2, 3)
    model = nn.Sequential(layer, nn.Upsample(size=12), layer)
    expected = sigma(written_out(layer, (2, 12), layer.weight))
    assert SpectralNorm(squared=False, input_shape=(2, 4))(model).item() == pytest.approx(expected, rel=1e-5)


def test_a_wrong_input_shape_is_named_when_attached():
    model = cnn("cpu")
    with pytest.raises(ValueError, match="without the batch axis"):
        torchreg.attach(SpectralNorm(input_shape=(8, 2, 4, 4)), model, torch.optim.SGD(model.parameters()))
