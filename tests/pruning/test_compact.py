import copy
import warnings

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torchreg
from tests.support import saved_and_loaded
from torchreg import ChannelLasso, compact

SHAPE = (3, 32, 32)
COMPLETE = {
    "resnet18": {},
    "mobilenet_v2": {"width_mult": 0.25},
    "densenet": {"growth_rate": 4, "block_config": (2, 2), "num_init_features": 8},
    "vgg": {},
}
OTHERS = [
    "alexnet",
    "convnext",
    "efficientnet",
    "googlenet",
    "inception_v3",
    "mnasnet0_5",
    "mobilenet_v3_small",
]
OTHERS += ["regnet_y_400mf", "resnext", "shufflenet_v2_x0_5", "squeezenet1_1"]


def build(name):
    models = torchvision.models
    small = {
        "densenet": lambda: models.DenseNet(**COMPLETE["densenet"]),
        "convnext": lambda: models.ConvNeXt(
            [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
        ),
        "efficientnet": lambda: models.EfficientNet(
            [models.efficientnet.MBConvConfig(e, 3, 1, 8, 8, 2) for e in (1, 4)], 0.2
        ),
        "resnext": lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, groups=4, width_per_group=4),
        "vgg": lambda: nn.Sequential(
            models.vgg.make_layers([8, "M", 8, "M"]),
            nn.Flatten(),
            nn.Linear(512, 9),
            nn.ReLU(),
            nn.Linear(9, 4),
        ),
    }
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else COMPLETE.get(name, {})
    model = small[name]() if name in small else models.get_model(name, **options)
    shape = (3, 75, 75) if name in ("inception_v3", "alexnet") else SHAPE
    if name == "inception_v3":
        model.aux_logits, model.AuxLogits = False, None  # it needs 299×299
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.momentum = 1.0
        nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.bias, 0, 0.3)
    with torch.no_grad():
        model(torch.randn(8, *shape))  # real statistics, or the outputs would vanish
    return model.eval(), shape


def zero_channels(model, shape, fraction=0.3):
    """One huge step overshoots, and `hold` keeps just the fraction."""
    optimizer = torch.optim.SGD(model.parameters(), 1e9)
    schedule = torchreg.schedules.TargetSparsity(fraction, hold=True)
    with torchreg.attach(
        ChannelLasso(input_shape=shape), model, optimizer, mode="proximal", schedule=schedule
    ) as handle:
        optimizer.step()
        return handle.metrics()["sparsity"]


def size(model):
    return sum(p.numel() for p in model.parameters())


def assert_same_outputs(model, smaller, shape):
    inputs = torch.randn(4, *shape)
    with torch.no_grad():
        expected = model(inputs)
        assert_close(smaller(inputs), expected, atol=1e-4 * max(expected.abs().max().item(), 1e-3), rtol=0)


@pytest.mark.filterwarnings("ignore:compact has kept")
@pytest.mark.parametrize("name", [*COMPLETE, *OTHERS])
@pytest.mark.slow
def test_torchvision_families(name):
    model, shape = build(name)
    if name != "alexnet":  # most of it is one dense layer, which the hook would copy several times
        assert zero_channels(model, shape) == pytest.approx(0.3, abs=0.02)
    if name in COMPLETE:
        assert zero_channels(compact(model, shape), shape, 1e-9) == 0
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data[::5] = 0
    assert_same_outputs(model, smaller := compact(model, shape), shape)
    assert size(smaller) < size(model)
    with torch.no_grad():
        smaller.train()(torch.randn(2, *shape))


def test_the_copy_is_plain_and_the_original_stays(capsys):
    model, shape = build("densenet")
    zero_channels(model, shape, 0.5)
    before = copy.deepcopy(model.state_dict())
    smaller = compact(model, shape)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert f"Parameters: {size(model):,} -> {size(smaller):,}. MACs: " in capsys.readouterr().out
    assert [type(m) for m in smaller.modules()] == [type(m) for m in model.modules()]
    smaller.load_state_dict(saved_and_loaded(smaller.state_dict()))
    assert_same_outputs(model, torch.export.export(smaller, (torch.randn(4, *shape),)).module(), shape)
    smaller.train()(torch.randn(2, *shape)).sum().backward()
    assert all(p.grad is not None for p in smaller.parameters())


class Through(nn.Module):
    def __init__(self, between, padding=0):
        super().__init__()
        self.first, self.second, self.between = (
            nn.Conv2d(3, 4, 1),
            nn.Conv2d(4, 2, 3, padding=padding),
            between,
        )
        self.first.weight.data[0], self.first.bias.data[0] = 0, 1

    def forward(self, x):
        return self.second(self.between(self.first(x)))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: Through(lambda x: x.flip(1)), "pass through flip"),
        (lambda: Through(nn.ChannelShuffle(2)), "pass through channel_shuffle"),
        (lambda: Through(nn.GroupNorm(1, 4)), "pass through group_norm"),
        (lambda: Through(nn.ReLU(), padding=1), "zero-padded border"),
        (lambda: Through(lambda x: x / x.shape[1]), "other outputs"),
        (lambda: Through(lambda x: x.view(-1, 4, 32, 32)), "other outputs"),
    ],
)
def test_what_cannot_go_stays_and_is_named(model, reason):
    with pytest.warns(UserWarning, match=f"1 of 'first': .*{reason}"):
        smaller = compact(model := model(), SHAPE)
    assert size(smaller) == size(model)


@given(
    zeroed=st.lists(st.booleans(), min_size=12, max_size=12),
    activation=st.sampled_from([nn.ReLU, nn.Sigmoid, nn.PReLU]),
)
def test_constant_and_unread_neurons_go(zeroed, activation):
    model = nn.Sequential(nn.Linear(5, 6), activation(), nn.Linear(6, 2, bias=False))
    constant, unread = torch.tensor(zeroed).view(2, 6)
    model[0].weight.data[constant], model[2].weight.data[:, unread] = 0, 0
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        smaller = compact(model, (5,), verbose=False)
    assert smaller[0].out_features == max(1, (~constant & ~unread).sum())
    assert_same_outputs(model, smaller, (5,))
