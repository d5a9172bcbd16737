"""Models and layers that are not quite stock."""

import copy
import threading
from functools import partial

import pytest
import torch
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import torchreg
from tests.support import sigma, written_out

SHAPE = (1, 6, 6)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)

    def forward(self, x):
        return self.norm(self.conv(x))


def reached_by(way):
    model = Plain()
    conv, norm = model.conv, model.norm
    if way == "a bound method":
        model.forward = model.forward
    elif way == "a list":
        model.layers = [conv, norm]
        model.forward = partial(lambda self, x: self.layers[1](self.layers[0](x)), model)
    elif way == "a closure":
        model.forward = lambda x: norm(conv(x))
    else:
        model.forward = conv.forward
        model.register_forward_hook(lambda module, inputs, output: norm(output))
    return model


def measurements(model):
    value = torchreg.Lipschitz(input_shape=SHAPE, target=0.01)(model)
    slope = torchreg.GradientPenalty()(model, torch.ones(2, *SHAPE))
    return torchreg.summary(model, SHAPE).records[0]["sigma"], torch.autograd.grad(
        value + slope, model.conv.weight
    )


@pytest.mark.parametrize("way", ["a bound method", "a list", "a closure"])
def test_every_layer_is_seen_and_none_changes(way):
    before = copy.deepcopy((model := reached_by(way)).state_dict())
    assert_close(measurements(model), measurements(Plain()))
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in model.modules())


def test_a_layer_behind_a_hook_does_not_change():
    model = reached_by("a hook")
    assert torchreg.lipschitz_bound(model, SHAPE) == pytest.approx(torchreg.lipschitz_bound(Plain(), SHAPE))
    assert model.norm.num_batches_tracked == 0


def test_another_thread_sees_the_model_as_it_was():
    def pause(module, inputs):
        if threading.current_thread().name == "worker":
            inside.set(), resume.wait(30)

    model, inside, resume = Plain(), threading.Event(), threading.Event()
    model.norm.register_forward_pre_hook(pause)
    (worker := threading.Thread(target=torchreg.summary, args=(model, SHAPE), name="worker")).start()
    assert inside.wait(30)
    model(torch.randn(2, *SHAPE)), torchreg.summary(model, SHAPE)
    resume.set(), worker.join()
    assert model.norm.training and model.norm.num_batches_tracked == 1


class Merging(nn.Linear):
    def train(self, mode=True):
        if self.training != mode:
            self.weight.data *= 0.1 if mode else 10
        return super().train(mode)


class Switching(nn.Module):
    gain = 1

    def train(self, mode=True):
        self.gain = 1 if mode else 10
        return super().train(mode)

    def forward(self, x):
        return self.gain * x


def test_what_eval_mode_does_counts_and_leaves_the_model_alone():
    nn.init.ones_((layer := Merging(1, 1)).weight)
    for model in (layer, Switching()):
        assert torchreg.lipschitz_bound(model, (1,)) == pytest.approx(10, rel=1e-5)
        assert torchreg.lipschitz_lower_bound(model, torch.ones(1, 1)) == pytest.approx(10)
    assert layer.weight == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("size", "stride"), [(4, 1), (6, 2), (7, 2)])
def test_same_padding_has_its_true_norm(size, stride):
    layer, shape = Conv2dSame(2, 3, 3, stride), (2, size, size)
    found = torchreg.SpectralNorm(squared=False, input_shape=shape)(layer).item()
    assert found == pytest.approx(sigma(written_out(layer, shape, layer.weight)), rel=2e-3)


class Equalised(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 4


@pytest.mark.parametrize("layer", [lambda: StdConv2d(2, 3, 3), lambda: Equalised(3, 3)])
def test_a_layer_that_uses_its_weight_differently_is_refused(layer):
    with pytest.raises(ValueError, match=f"{type(layer := layer()).__name__} has its own forward"):
        torchreg.SpectralNorm()(layer)


def test_a_parametrized_layer_keeps_its_axes():
    (layer := Conv1D(2, 1)).weight.data = torch.tensor([[3.0, 4.0]])
    parametrize.register_parametrization(layer, "weight", nn.Identity())
    assert torchreg.GroupLasso()(layer) == 7


@pytest.mark.parametrize("mode", ["gradient", "decoupled", "proximal"])
@pytest.mark.parametrize(
    "kind", [torchreg.SpectralNorm, torchreg.Nuclear, torchreg.Orthogonal, torchreg.GroupLasso]
)
def test_stacked_experts_equal_separate_layers(kind, mode, device):
    separate = nn.ModuleList(nn.Linear(5, 4, bias=False) for _ in range(3)).to(device)
    stack = nn.ParameterDict({"experts": torch.stack([layer.weight for layer in separate]).detach()})
    with pytest.raises(ValueError, match="stacked='experts'"):
        kind()(stack)
    assert_close(kind(stacked="experts")(stack), kind()(separate))
    mode = "gradient" if kind in (torchreg.SpectralNorm, torchreg.Orthogonal) and mode == "proximal" else mode
    for model, penalty in [(separate, kind(0.1)), (stack, kind(0.1, stacked="exp*"))]:
        torchreg.attach(penalty, model, optimizer := torch.optim.SGD(model.parameters(), 0.5), mode=mode)
        optimizer.step()
    assert_close(stack.experts, torch.stack([layer.weight for layer in separate]))


@pytest.mark.parametrize("equal", [False, True])
@pytest.mark.parametrize("per", ["model", "layer", "unit", "input"])
def test_a_constraint_on_stacked_experts_equals_one_on_separate_layers(per, equal):
    separate = nn.ModuleList(nn.Linear(5, 4, bias=False) for _ in range(3))
    separate[0].weight.data /= 100  # it starts inside the ball
    stack = nn.ParameterDict({"experts": torch.stack([layer.weight for layer in separate]).detach()})
    for model, stacked in [(separate, None), (stack, "experts")]:
        penalty = torchreg.GroupLasso(by="input", stacked=stacked)
        torchreg.constrain(
            penalty, model, torch.optim.SGD(model.parameters()), bound=0.3, per=per, equal=equal
        )
    assert_close(stack.experts, torch.stack([layer.weight for layer in separate]))
    columns = 2 * stack.experts.norm(dim=1)  # √4·‖column‖
    bounded = {"model": columns.sum(), "layer": columns.sum(1)}.get(per, columns)
    assert_close(bounded.min() if equal else bounded.max(), torch.tensor(0.3))
