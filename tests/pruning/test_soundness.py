"""A compacted copy gives the same outputs on inputs unlike the traced ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from tests.lipschitz.test_bound import Function
from torchreg import compact, load_compact

pytestmark = pytest.mark.filterwarnings("ignore:compact has kept")

BLOCKS = [
    lambda: nn.Conv2d(4, 4, 1),
    lambda: nn.Conv2d(4, 4, 3, padding=1),
    lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="replicate", bias=False),
    lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4),
    lambda: nn.ConvTranspose2d(4, 4, 2),
    lambda: nn.BatchNorm2d(4),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.ConstantPad2d(1, 0.5),
    nn.ReLU,
    nn.Sigmoid,
    lambda: Function(lambda x, inner: x + inner(x), nn.Conv2d(4, 4, 1)),
    lambda: Function(lambda x, gate: x * (gate(x) - 5).relu(), nn.Conv2d(4, 4, 1)),
    lambda: Function(lambda x, mix: mix(torch.cat([x, x.tanh()], 1)), nn.Conv2d(8, 4, 1)),
    lambda: Function(lambda x: x + x.sum((2, 3), keepdim=True) / 20),
    lambda: Function(lambda x: nn.functional.pad(x, (0, x.shape[-1] % 2))),
    lambda: Function(lambda x, inner: inner(x) if x.shape[-1] > 8 else x, nn.Conv2d(4, 4, 1)),
    lambda: Function(lambda x: x / x.shape[1] ** 0.5),
]


@given(blocks=st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=5), seed=st.integers(0, 999))
def test_random_networks_at_other_sizes_and_scales(blocks, seed):
    def build():
        pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
        return nn.Sequential(nn.Conv2d(2, 4, 1), *(block() for block in blocks), *pooled).double().eval()

    torch.manual_seed(seed)
    model = build()
    for parameter in model[:-1].parameters():
        nn.init.normal_(parameter).data[torch.rand(len(parameter)) < 0.4] = 0
    smaller = load_compact(build(), compact(model, (2, 4, 4), verbose=False).state_dict())
    for scale, side in ((1, 4), (100, 9), (0.01, 1 + 2)):
        inputs = scale * torch.randn(3, 2, side, side + 1).double()
        assert_close(smaller(inputs), model(inputs))


def constant(layer, value):
    layer.weight.data[0], layer.bias.data[0] = 0, value
    return layer


def test_a_border_that_a_mean_hides_at_one_size():
    pooled = nn.AvgPool2d(3, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 1)
    model, larger = nn.Sequential(constant(nn.Conv2d(1, 2, 1), 5), *pooled), torch.randn(1, 1, 16, 16)
    assert_close(compact(model, (1, 4, 4))(larger), model(larger))


def test_a_gate_that_the_probes_never_open():
    layers = constant(nn.Linear(2, 2), 1), nn.Linear(2, 1)
    model = Function(lambda x, first, second: second(first(x) * (x[:, :1] - 50).relu()), *layers)
    assert_close(compact(model, (2,))(far := torch.full((1, 2), 100.0)), model(far))


def written_through_a_view(x, first, second):
    (hidden := first(x)).view(-1, 2).mul_((x[:, :1] > 50) + 1.0)
    return second(hidden)


def test_a_write_through_a_view():
    model = Function(written_through_a_view, constant(nn.Linear(2, 2), 1), nn.Linear(2, 1))
    assert_close(compact(model, (2,))(far := torch.full((1, 2), 100.0)), model(far))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: y > 0,
        lambda y: (y, y[:0]),
        lambda y: y.masked_fill(y > 0, -torch.inf),
        lambda y: torch.distributions.Normal(y, 1),
    ],
)
def test_outputs_of_any_kind_are_kept_and_compared(wrap):
    model = nn.Sequential(constant(nn.Linear(2, 3), 1), constant(nn.Linear(3, 3), 1), Function(wrap))
    assert [layer.out_features for layer in compact(model, (2,))[:2]] == [2, 3]
    model.insert(1, Function(lambda x: x * x.shape[1] - 2 * (x.shape[1] - 3) * 50))
    assert compact(model, (2,))[0].out_features == 3


def test_outputs_that_cannot_be_compared_are_loud():
    with pytest.raises(ValueError, match="cannot check"):
        compact(nn.Sequential(nn.Linear(2, 2), Function(lambda y: y[:0])), (2,))


def test_the_macs_of_attention_are_counted(capsys):
    model = Function(
        lambda x, attention: attention(x, x, x)[0], nn.MultiheadAttention(8, 2, batch_first=True)
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 5, 8))
    compact(model, (5, 8))
    assert f"MACs: {counter.get_total_flops() // 2:,}" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [lambda a, b: Conv1D(b, a), lambda a, b: nn.ConvTranspose1d(a, b, 2)])
def test_zero_filters_of_layers_stored_inputs_first(kind):
    model = nn.Sequential(kind(3, 4), nn.ReLU(), kind(4, 2))
    model[0].weight.data[:, 1] = model[0].bias.data[1] = 0
    assert compact(model, (3, 3))[0].bias.shape == (3,)


def test_whole_groups_of_a_group_norm_go():
    model = nn.Sequential(
        nn.Conv2d(1, 6, 1), norm := nn.GroupNorm(3, 6), nn.SiLU(), nn.ConvTranspose2d(6, 1, 2)
    )
    norm.weight.data[:3] = 0
    assert (smaller := compact(model, (1, 4, 4)))[1].num_groups == 2 and smaller[0].out_channels == 4
