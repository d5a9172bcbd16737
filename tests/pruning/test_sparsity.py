"""ChannelLasso, landing on a share of zeros, and keeping them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torchreg
from tests.support import assert_same_weights, data_loss, fit_digits, mlp, pair, saved_and_loaded, train
from torchreg import ChannelLasso, GroupLasso, attach
from torchreg.pruning.channel_norms import ChannelNorms
from torchreg.schedules import Auto, TargetSparsity


def neurons(model):
    return [torch.cat([layer.weight, layer.bias[:, None]], 1) for layer in model[:-1:2]]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(n, 4), nn.BatchNorm1d(4)) for n in (6, 4))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head((self.second(x := self.first(x).relu()) + x).relu())


def test_the_groups():
    model = mlp()
    assert_close(
        ChannelLasso(input_shape=(6,))(model),
        sum(n.shape[1] ** 0.5 * n.norm(dim=1).sum() for n in neurons(model)),
    )
    assert_close(
        ChannelLasso(input_shape=(6,), exclude="2.*")(model), 7**0.5 * neurons(model)[0].norm(dim=1).sum()
    )
    model = Residual()
    tied = torch.stack(
        [nn.init.normal_(p) for norm in (model.first[1], model.second[1]) for p in norm.parameters()]
    )
    assert_close(ChannelLasso(input_shape=(6,))(model), 2 * tied.norm(dim=0).sum())


@given(strength=st.floats(0.01, 2), rates=st.tuples(st.floats(0.01, 0.1), st.floats(0.01, 0.1)))
def test_the_prox_meets_its_optimality_condition_across_parameter_groups(strength, rates, device):
    torch.manual_seed(0)
    model = mlp(6, 8, 3, device=device)
    model[0].weight.data[0] = 3  # so that no channel is spared as the last
    (before,) = (n.detach() for n in neurons(model))
    groups = [{"params": [p], "lr": lr} for p, lr in zip(model[0].parameters(), rates, strict=True)]
    attach(ChannelLasso(strength, input_shape=(6,)), model, optimizer := optim.SGD(groups), mode="proximal")
    optimizer.step()
    (after,) = (n.detach() for n in neurons(model))
    slopes = (before - after) / (strength * 7**0.5 * before.new_tensor([rates[0]] * 6 + [rates[1]]))
    alive = after.any(1)
    assert_close(slopes[alive], nn.functional.normalize(after[alive]))
    assert (slopes[~alive].norm(dim=1) <= 1 + 1e-9).all()


def test_each_layer_keeps_a_channel(device):
    model = mlp(device=device)
    attach(
        ChannelLasso(1e3, input_shape=(6,)),
        model,
        optimizer := optim.SGD(model.parameters(), 0.1),
        mode="proximal",
    )
    train(model, optimizer, 3)
    assert [len(torchreg.active(layer, "output")) for layer in model[::2]] == [1, 1, 3]


def test_auto_steers_it():
    model = mlp()
    auto = Auto(range(100, 104), data_loss)
    handle = attach(
        ChannelLasso(input_shape=(6,)),
        model,
        optimizer := optim.Adam(model.parameters(), 0.01),
        mode="proximal",
        schedule=auto,
    )
    train(model, optimizer, [0, 1] * 150)  # the targets are noise
    assert handle.metrics()["sparsity"] > 0.2


@pytest.mark.slow
def test_before_batchnorm_group_lasso_warns_and_channel_lasso_works(device):
    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)
    optimizer = optim.Adam((model := nn.Sequential(*layers).to(device)).parameters(), 0.01)
    with pytest.warns(UserWarning, match="BatchNorm.*ChannelLasso"):
        attach(GroupLasso(), model, optimizer, mode="proximal").remove()
    attach(
        ChannelLasso(input_shape=(1, 8, 8)),
        model,
        optimizer,
        mode="proximal",
        schedule=TargetSparsity(0.5, hold=True),
    )
    assert fit_digits(model, optimizer, 800, (1, 8, 8)) > 0.85
    assert torchreg.compact(model, (1, 8, 8))[0].out_channels == 8


def macs(model, shape):
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, *shape))
    return counter.get_total_flops() // 2


class Mixed(nn.Module):
    """With a concatenation, a depthwise convolution, a sum and a flattening."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(1, 5, 3, padding=1), nn.Conv2d(1, 4, 1)
        self.depthwise, self.mix = nn.Conv2d(9, 9, 3, padding=1, groups=9), nn.Conv2d(9, 6, 3, 2, 1)
        self.inner, self.head = nn.Conv2d(6, 6, 1), nn.Linear(24, 3)

    def forward(self, x):
        x = self.mix(self.depthwise(torch.cat([self.left(x), self.right(x)], 1).relu()).relu()).relu()
        return self.head((x + self.inner(x)).flatten(1))


@pytest.mark.parametrize("make", [optim.SGD, optim.Adam])
def test_the_prox_in_portions_equals_the_prox_at_once(make, monkeypatch, device):
    models = pair(Mixed().to(device, torch.float64))
    for model, entries in zip(models, (1 << 18, 30), strict=True):
        monkeypatch.setattr("torchreg.pruning.chunks._CHUNK", entries)
        optimizer = make(model.parameters(), 0.05)
        attach(ChannelLasso(0.4, input_shape=(1, 4, 4)), model, optimizer, mode="proximal")
        for _ in range(6):
            for weight in model.parameters():
                weight.grad = weight.detach().sin()
            optimizer.step()
    assert 0 < torchreg.sparsity(models[0]) < 1
    assert_same_weights(*models, 1e-10)


def test_counting_macs_weighs_a_channel_by_its_cost():
    model = mlp(6, 8, 2, 9)
    first, second = (n.norm(dim=1).sum() for n in neurons(model))
    scale = (8 * 7 + 2 * 9) / (8 * 8 + 2 * 17)
    expected = (8 * scale) ** 0.5 * first + (17 * scale) ** 0.5 * second
    assert_close(ChannelLasso(input_shape=(6,), count="macs")(model), expected)


@pytest.mark.parametrize("fraction", [0.3, 0.6])
def test_hold_lands_on_a_share_of_the_macs(fraction):
    model, shape = Mixed(), (1, 4, 4)
    optimizer, penalty = optim.SGD(model.parameters(), 1.0), ChannelLasso(input_shape=shape, count="macs")
    handle = attach(penalty, model, optimizer, mode="proximal", schedule=TargetSparsity(fraction, hold=True))
    while handle.strength:
        optimizer.step()
    saved = 1 - macs(torchreg.compact(model, shape), shape) / macs(model, shape)
    assert handle.metrics()["sparsity"] == pytest.approx(saved)
    assert saved == pytest.approx(fraction, abs=0.06)  # half of the dearest channel


@pytest.mark.parametrize(("count", "most"), [("channels", "84.6%"), ("macs", "90.3%")])
def test_a_fraction_out_of_reach_is_refused(count, most):
    optimizer = optim.SGD((model := mlp(6, 8, 5, 3)).parameters())
    penalty = ChannelLasso(input_shape=(6,), count=count)
    with pytest.raises(ValueError, match=f"at most {most} can go"):
        attach(penalty, model, optimizer, mode="proximal", schedule=TargetSparsity(0.95, hold=True))


def test_on_the_way_to_a_target_a_layer_gets_back_what_its_median_channel_lost():
    model = nn.Sequential(nn.Linear(3, 5), norm := nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 2)).double()
    start = torch.tensor([5.0, 4.0, 3.0, 2.0, 1.0], dtype=torch.float64)
    norm.weight.data.copy_(start)
    optimizer, penalty = optim.SGD(model.parameters(), 1e6), ChannelLasso(input_shape=(3,))
    handle = attach(penalty, model, optimizer, mode="proximal", schedule=TargetSparsity(0.6, hold=True))
    threshold = 1e6 * handle.strength * 2**0.5  # λ starts near 0
    optimizer.step()
    expected = torch.minimum(start, (start - threshold) * 3 / (3 - threshold))
    assert expected[-1] < 0.95
    assert_close(norm.weight.data, expected, atol=1e-12, rtol=0)


@pytest.mark.slow
def test_a_normalised_layer_keeps_its_scale_on_the_way_to_a_high_fraction(monkeypatch):
    """Its scale costs no loss, so a plain rise of λ takes all of its channels to nearly zero."""

    def trained():
        torch.manual_seed(0)
        blocks = [(nn.Linear(n, 32), nn.BatchNorm1d(32), nn.ReLU()) for n in (64, 32)]
        model = nn.Sequential(*blocks[0], *blocks[1], nn.Linear(32, 10))
        optimizer, schedule = optim.Adam(model.parameters(), 0.01), TargetSparsity(0.75, hold=True)
        handle = attach(ChannelLasso(input_shape=(64,)), model, optimizer, mode="proximal", schedule=schedule)
        accuracy, scales = fit_digits(model, optimizer, 900), model[1].weight.detach().abs()
        return accuracy, handle.strength, scales[scales != 0].median()

    accuracy, strength, scale = trained()
    monkeypatch.setattr(ChannelNorms, "_regrowth", lambda self, before, norms: torch.ones_like(norms))
    *_, plain_scale = trained()
    assert accuracy > 0.85 and strength == 0
    assert scale > 10 * plain_scale


def chosen_features(seed, steps=1500):
    torch.manual_seed(seed)
    x = torch.randn(1000, 50)
    y = (torch.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 3].abs() + 0.5 * x[:, 4])[
        :, None
    ] + 0.1 * torch.randn(1000, 1)
    model = mlp(50, 64, 1, dtype=torch.float32, activation=nn.ReLU)
    optimizer, seen = optim.Adam(model.parameters(), 0.01), []
    penalty = GroupLasso(by="input", include="0.*")
    handle = attach(penalty, model, optimizer, mode="proximal", schedule=TargetSparsity(0.9, hold=True))
    for _ in range(steps):
        rows = torch.randint(1000, (128,))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
        if handle.strength == 0:
            seen.append(tuple(torchreg.active(model[0]).tolist()))
    return set(seen)


def test_hold_finds_the_true_features_and_they_stay():
    assert chosen_features(0, 900) == {(0, 1, 2, 3, 4)}


@pytest.mark.parametrize(("penalty", "slack"), [(torchreg.L1, 0.5), (GroupLasso, 10)])
@pytest.mark.parametrize("stop", [60, 350])
def test_hold_lands_on_the_nearest_group_and_resumes(penalty, slack, stop):
    def start():
        torch.manual_seed(0)
        optimizer = optim.SGD((model := mlp(6, 20, 3)).parameters(), 0.3, 0.8)
        schedule = TargetSparsity(0.37, hold=True)
        return (
            model,
            optimizer,
            attach(penalty(include="0.*"), model, optimizer, mode="proximal", schedule=schedule),
        )

    unbroken, second = start(), start()
    steps = [step % 3 for step in range(600)]
    train(*unbroken[:2], steps[:stop])
    for source, target in zip(unbroken, second, strict=True):
        target.load_state_dict(saved_and_loaded(source.state_dict()))
    for model, optimizer, handle in (unbroken, second):
        train(model, optimizer, steps[stop:])
        assert abs(120 * torchreg.sparsity(model, include="0.*") - 0.37 * 120) <= min(slack, 3)
        assert handle.strength == 0
    assert_same_weights(unbroken[0], second[0], 0)


def test_keep_zeros_equals_pruning_and_resumes(device):
    kept, pruned = pair(mlp(device=device))
    prune.l1_unstructured(pruned[0], "weight", 0.5)
    optimizers = [optim.AdamW(model.parameters(), 0.01, weight_decay=0.1) for model in (kept, pruned)]
    kept[0].weight.data *= pruned[0].weight_mask
    kept[2].bias.data.zero_(), pruned[2].bias.data.zero_()
    with torchreg.keep_zeros(kept, optimizers[0]) as handle:
        train(kept, optimizers[0], 3)
    resumed = torchreg.keep_zeros(other := mlp(device=device), optim.SGD(other.parameters()))
    resumed.load_state_dict(saved_and_loaded(handle.state_dict()))
    assert_close(resumed.state_dict()["zeros"], {"0.weight": pruned[0].weight_mask == 0}, check_device=False)
    train(pruned, optimizers[1], 3)
    assert_close(data_loss(kept, 9), data_loss(pruned, 9))
    assert (torchreg.sparsity(kept, include="0.*"), torchreg.sparsity(kept, exclude="0.*")) == (0.5, 0)


def test_active_follows_the_layers_axes():
    layer = nn.ConvTranspose1d(3, 2, 2)
    layer.weight.data[1], layer.weight.data[:, 0] = 0, 0
    assert (torchreg.active(layer).tolist(), torchreg.active(layer, "output").tolist()) == ([0, 2], [1])


def test_a_term_that_makes_no_zeros_keeps_its_strength_through_a_landing():
    optimizer, schedule = optim.SGD((model := mlp()).parameters(), 1e9), TargetSparsity(0.5, hold=True)
    handle = attach(torchreg.L1() + torchreg.L2(1e-12), model, optimizer, mode="proximal", schedule=schedule)
    optimizer.step()
    assert (handle.metrics()["L1/strength"], handle.metrics()["L2/strength"], handle.strength) == (
        0,
        1e-12,
        0,
    )
