import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import torchreg
from tests.auto.ridge import (
    BEST,
    TEST,
    TRAIN,
    VAL,
    attached,
    batches,
    data,
    fit,
    loss,
    network,
    ridge_test_loss,
)
from tests.hooks.one_step import MODES, each_mode
from tests.support import assert_same_weights, digits_mlp, fit_digits, saved_and_loaded
from torchreg import L1, L2, SpectralNorm
from torchreg.schedules import Auto


def descend(model, optimizer, backward=lambda value, model: value.backward()):
    decay = optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    for step in range(600):
        optimizer.zero_grad()
        backward(loss(model, batches(TRAIN, 24)[step % 2]), model)
        optimizer.step()
        decay.step()


def ridge(make=lambda p: optim.SGD(p, 0.03), backward=lambda value, model: value.backward(), **options):
    optimizer = make((model := nn.Linear(40, 1, bias=False)).parameters())
    handle = attached(model, optimizer, **options)
    descend(model, optimizer, backward)
    return loss(model, TEST).item(), handle


def adam(parameters):
    return optim.Adam(parameters, 0.02)


@pytest.mark.parametrize(
    ("make", "mode"),
    [*((lambda p: optim.SGD(p, 0.01, 0.7), mode) for mode in MODES), (adam, "gradient"), (adam, "proximal")],
)
def test_it_reaches_the_best_ridge_regression(mode, make):
    assert ridge_test_loss(0) > 1.7 * BEST
    assert ridge(make, mode=mode)[0] <= 1.06 * BEST


def test_decoupled_decay_under_adam_is_no_ridge_so_a_grid_is_its_reference():
    losses = []
    for decay in (0.6, 2.0, 6.0):
        optimizer = optim.AdamW(
            (model := nn.Linear(40, 1, bias=False)).parameters(), 0.02, weight_decay=decay
        )
        descend(model, optimizer)
        losses.append(loss(model, TEST).item())
    assert ridge(adam, mode="decoupled")[0] <= 1.25 * min(losses)


@pytest.mark.parametrize("size", [4, 256])
def test_any_validation_batch_size(size):
    assert ridge(validation=batches(VAL, size))[0] <= 1.12 * BEST


def test_clipping_and_the_scale_of_the_loss_do_not_mislead_it():
    def clipped(value, model):
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    assert ridge(backward=clipped)[0] <= 1.06 * BEST
    scaled = ridge(
        lambda p: optim.SGD(p, 0.03 / 4096),
        lambda value, _: (4096 * value).backward(),
        loss=lambda *a: 4096 * loss(*a),
    )
    assert scaled[0] <= 1.06 * BEST


@pytest.mark.parametrize("size", [4, 64])
def test_it_leaves_a_model_with_ample_data_alone(size):
    training, losses = batches(data(32_000, 3), 64), []
    for regularized in (False, True):
        torch.manual_seed(0)
        optimizer = optim.SGD((model := nn.Linear(40, 1)).parameters(), 0.02)
        if regularized:
            attached(model, optimizer, L1(), "proximal", batches(data(1000, 1), size))
        for batch in training:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        losses.append(loss(model, TEST).item())
    assert losses[1] <= 1.02 * losses[0]


class Quartic(torchreg.WeightPenalty):
    def value(self, weight):
        return weight.pow(4).sum()


class Whole(torchreg.Penalty):
    def omega(self, model):
        return model.weight.norm()


@pytest.mark.parametrize("penalty", [Quartic, Whole, SpectralNorm, torchreg.GroupLasso])
def test_any_penalty(penalty):
    assert ridge(penalty=penalty())[0] <= 1.15 * BEST


def test_the_given_strengths_change_nothing_and_each_term_finds_its_own():
    models = [network(), network()]
    for model, penalty in zip(models, (L2(1e-9) + L1(7.0), 5 * (L2(3.0) + L1(1e-3))), strict=True):
        torch.manual_seed(0)
        handle = attached(model, optimizer := optim.Adam(model.parameters(), 0.01), penalty)
        fit(model, optimizer, 290)
    assert_same_weights(*models, 0)
    assert 1e-4 < handle.metrics()["L1/strength"] != handle.metrics()["L2/strength"] > 1e-4


@pytest.mark.parametrize("strength", [0.3, 1e-6])
def test_pull_is_the_penalty_s_gradient_over_the_data_s(strength, device):
    model = nn.Linear(40, 1).to(device)
    handle = torchreg.attach(L2(strength), model, optimizer := optim.SGD(model.parameters(), 0.0))
    loss(model, [part.to(device) for part in TRAIN]).backward()
    expected = (2 * strength * model.weight.norm() / model.weight.grad.norm()).item()
    assert handle.metrics()["L2/pull"] == pytest.approx(expected, rel=1e-4)
    optimizer.step()
    assert handle.metrics()["L2/pull"] == pytest.approx(expected, rel=1e-4)
    assert ("too small to matter" in handle.report()) == (strength < 0.1)


def test_the_data_is_read_once():
    class Counted:
        def __iter__(self):
            for index, batch in enumerate(batches(VAL, 100)):
                read.append(index)
                yield batch

    read, model = [], network()
    attached(model, optimizer := optim.SGD(model.parameters()), validation=Counted(), every=4)
    fit(model, optimizer, 20)
    assert read == [0, 1, 2]


@each_mode
@settings(max_examples=2)
@given(stop=st.integers(120, 260))
def test_resume_is_bit_exact_from_any_step(mode, stop):
    def start():
        model = network()
        model[2].eval()
        optimizer, loader = (
            optim.Adam(model.parameters(), 0.01),
            DataLoader(TensorDataset(*VAL), 100, shuffle=True),
        )
        return model, optimizer, attached(model, optimizer, L1() + L2(), mode, loader, every=4)

    unbroken, first, second = start(), start(), start()
    fit(*unbroken[:2], 260)
    fit(*first[:2], stop)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(saved_and_loaded(source.state_dict()))
    fit(*second[:2], range(stop, 260))
    assert "overfitted, and" in second[2].report()
    assert_same_weights(unbroken[0], second[0], 0)
    assert unbroken[2].state_dict()["controller"] == second[2].state_dict()["controller"]


@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_and_a_scaler_give_the_same_strength(fused, device):
    strengths = []
    for parts, scaled in [(1, False), (2, True)]:
        torch.manual_seed(0)
        model = nn.Linear(40, 1).to(device)
        optimizer = optim.Adam(model.parameters(), 0.01, fused=fused)
        handle = attached(model, optimizer, validation=batches([part.to(device) for part in VAL], 32))
        scaler = torch.amp.GradScaler(device.type, enabled=scaled)
        for factor in [float("inf")] * scaled + [1.0] * 300:
            optimizer.zero_grad()
            for _ in range(parts):
                scaler.scale(factor * loss(model, [part.to(device) for part in TRAIN]) / parts).backward()
            scaler.step(optimizer)
            scaler.update()
        strengths.append(handle.strength)
    assert strengths[1] == pytest.approx(strengths[0], rel=1e-2) and strengths[0] > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loss_under_autocast(dtype):
    assert ridge(loss=torch.autocast("cpu", dtype)(lambda *args: 30 * loss(*args) / 30))[0] <= 1.06 * BEST


def test_a_decoupled_pull_is_the_penalty_s_step_over_the_optimizer_s():
    model = nn.Linear(40, 1)
    handle = torchreg.attach(
        L2(0.5), model, optimizer := optim.Adam(model.parameters(), 0.01), mode="decoupled"
    )
    decayed = 0.99 * model.weight.detach()
    fit(model, optimizer, 1)
    expected = 0.01 * model.weight.norm() / (model.weight - decayed).norm()
    assert handle.metrics()["L2/pull"] == pytest.approx(expected.item(), rel=1e-4)
    assert 0.05 < ridge(adam, mode="decoupled")[1].metrics()["L2/pull"] <= 2


def test_a_loss_that_is_never_finite_is_loud():
    optimizer = optim.SGD((model := network()).parameters())
    with pytest.raises(ValueError, match="NaN or infinite on validation batch 1"):
        attached(model, optimizer, validation=[(VAL[0] * torch.nan, VAL[1])])


def test_a_probe_that_is_not_finite_is_skipped():
    spoiled = [(VAL[0][:8] * torch.nan, VAL[1][:8]), *batches(VAL, 32)]
    found, handle = ridge(validation=spoiled)
    assert found <= 1.06 * BEST and "validation batch 1, which was left out" in handle.report()


class ReadOnce:
    def __init__(self):
        self.batches = iter(batches(VAL, 256))

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("auto", "error", "message"),
    [
        (lambda: Auto(), ValueError, "needs both validation data and a loss"),
        (lambda: Auto([], loss), ValueError, "is empty"),
        (lambda: Auto(iter([VAL]), loss), ValueError, "only once"),
        (lambda: Auto(ReadOnce(), loss, 1), ValueError, "only once"),
        (lambda: Auto(loss, [VAL]), TypeError, "Pass a DataLoader"),
        (lambda: Auto([VAL], loss, 0), ValueError, "every"),
        (lambda: Auto([VAL], lambda *args: loss(*args).detach()), ValueError, "no gradient"),
        (lambda: Auto([VAL], lambda model, batch: model(batch[0])), TypeError, "shape"),
    ],
)
def test_what_cannot_work_is_named(auto, error, message):
    optimizer = optim.SGD((model := network()).parameters())
    with pytest.raises(error, match=message):
        torchreg.attach(L2(), model, optimizer, schedule=auto())
        fit(model, optimizer, 3)


def test_a_copy_shares_the_data():
    auto = Auto([VAL], loss)
    assert copy.deepcopy(auto).validation is auto.validation


@pytest.mark.parametrize(
    ("penalty", "mode"),
    [
        (L2(1.0), "gradient"),
        (L1(1.0), "gradient"),
        (L2(100.0), "decoupled"),
        (torchreg.GroupLasso(1.0), "gradient"),
    ],
)
def test_a_flattened_model_is_reported_once(penalty, mode, device):
    optimizer = optim.Adam((model := digits_mlp(device)).parameters(), 3e-3)
    torchreg.attach(penalty, model, optimizer, mode=mode)
    with pytest.warns(UserWarning, match="has flattened the model.*Lower the strength") as caught:
        assert fit_digits(model, optimizer, 150) < 0.3
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_a_strong_penalty_that_still_learns_is_not(device):
    optimizer = optim.Adam((model := digits_mlp(device)).parameters(), 3e-3)
    with torchreg.attach(L2(0.01), model, optimizer):
        assert fit_digits(model, optimizer, 200) > 0.85
