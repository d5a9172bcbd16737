"""Runs that the line must leave alone, and reports that must be true."""

import copy
import re
from dataclasses import replace

import peft
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from benchmarks.suite import training
from benchmarks.suite.tasks import TASKS
from tests.auto.ridge import TRAIN, VAL, attached, batches, data, fit, loss, network, regularized
from tests.support import assert_same_weights
from torchreg.auto import controller


def line(model, optimizer, validation):
    return torchreg.regularize(model, optimizer, validation, training.loss, keep_best=True).load_best


def test_batchnorm_under_sgd():
    task = replace(TASKS["batchnorm-sgd"], steps=1000, checks=20)
    ours, plain = training.train(task, 0, line), training.train(task, 0)
    assert ours["last"] < 1.05 * plain["last"] and ours["loss"] < 1.02 * plain["loss"]


def test_an_exact_linear_regression_on_full_batches_stays_off():
    task = replace(TASKS["exact-linear"], steps=500, checks=1)
    assert training.train(task, 0, line)["last"] == training.train(task, 0)["last"]


def test_while_it_is_off_no_bit_changes_and_it_logs_zero():
    ends = []
    for has_line in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(60, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 1)))
        rows = torch.randint(40, (9600,))
        examples = batches((rows, torch.sin(rows[:, None]) + torch.randn(9600, 1)), 64)
        optimizer = optim.Adam(model.parameters(), 0.01)
        handle = has_line and torchreg.regularize(model, optimizer, examples[-10:], loss)
        for batch in examples[:-10]:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
            assert not has_line or handle.strength == 0
        ends.append(model)
    assert_same_weights(*ends, 0)


def test_a_constant_validation_loss_starts_nothing():
    model = network()
    optimizer = optim.Adam(model.parameters(), 0.01)
    handle = torchreg.regularize(model, optimizer, [VAL], lambda *args: 1 + 0 * loss(*args))
    fit(model, optimizer, 300)
    assert handle.strength == 0 and "overfitted" not in handle.report()


def test_a_training_loss_that_is_not_finite_is_blamed_on_training():
    handle = regularized(model := network(), optimizer := optim.Adam(model.parameters()))
    fit(model, optimizer, 6)
    (torch.nan * loss(model, TRAIN)).backward()
    optimizer.step()
    with pytest.warns(UserWarning, match="training gradient was NaN"):
        fit(model, optimizer, 30)
    assert "Check the training data" in handle.report()


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = network(), nn.Linear(40, 1)

    def forward(self, x):
        with torch.no_grad():
            hint = self.teacher(x)
        return self.student(x) + hint


@pytest.mark.parametrize("kind", [optim.AdamW, type("Own", (optim.SGD,), {"step": optim.SGD.step})])
def test_a_teacher_and_rows_with_a_zeroed_gradient_stay(kind):
    model = Distilled()
    model.student[0].weight.register_hook(lambda gradient: gradient * (torch.arange(24) >= 5)[:, None])
    before = copy.deepcopy(model)
    handle = regularized(model, optimizer := kind(model.parameters(), 0.01, weight_decay=0))
    fit(model, optimizer, 250)
    assert handle.strength > 0
    assert_same_weights(model.teacher, before.teacher, 0)
    assert model.student[0].weight[:5].equal(before.student[0].weight[:5])


def test_an_adapter_s_scales_are_anchored_at_their_start():
    model = peft.get_peft_model(network(), peft.IA3Config(target_modules=["0"], feedforward_modules=[]))
    choice = regularized(model, optim.Adam(model.parameters())).state_dict()["choice"]
    assert list(choice["terms"]) == ["L2SP"] and all((w == 1).all() for w in choice["reference"].values())


def test_what_the_authors_exempt_is_left_out():
    (model := network()).no_weight_decay = lambda: {"4.weight"}
    assert regularized(model, optim.Adam(model.parameters())).state_dict()["choice"]["terms"]["L2"] == [
        "0.weight"
    ]


def test_a_trained_head_is_anchored_too():
    model = nn.Sequential(nn.Linear(40, 24), nn.Linear(24, 16))
    for layer in model:
        layer.weight.data += 0.3 * torch.randn(len(layer.weight), 1) @ torch.randn(1, layer.in_features)
    handle = torchreg.regularize(model, optim.SGD(model.parameters()), [VAL], lambda m, b: m(b[0]).std())
    assert handle.state_dict()["choice"]["terms"] == {"L2SP": ["0.weight", "1.weight"]}


def test_the_report_names_the_lowest_loss_of_a_run_that_never_started():
    handle = regularized(model := network(), optimizer := optim.Adam(model.parameters(), 0.02))
    fit(model, optimizer, 40)
    assert re.search(r"lowest at step \d+, at .* never started", handle.report())


@pytest.mark.parametrize("penalty", [None, torchreg.L1() + torchreg.SpectralNorm(exclude="4.*")])
def test_the_printed_call_takes_the_same_steps(penalty):
    (model := network())[2].p = 0.0
    optimizer = optim.SGD(model.parameters(), 0.02)
    handle = regularized(model, optimizer) if penalty is None else attached(model, optimizer, penalty)
    fit(model, optimizer, 300)
    assert handle.report().isascii()
    (call,) = re.findall(r"torchreg\.attach\(.*", handle.report())
    handle.remove()
    pasted = eval(call, {"torchreg": torchreg, "model": model, "optimizer": optimizer})
    strengths = [{k: v for k, v in h.metrics().items() if v and "strength" in k} for h in (handle, pasted)]
    assert strengths[0] and strengths[1] == pytest.approx(strengths[0], rel=1e-3)
    assert ('mode="decoupled"' in call) == (penalty is None)


def test_the_printed_weight_decay_equals_the_decoupled_term():
    ours, theirs = nn.Linear(40, 1, bias=False), nn.Linear(40, 1, bias=False)
    theirs.load_state_dict(ours.state_dict())
    optimizer = optim.Adam(ours.parameters(), 0.01)
    handle = torchreg.attach(torchreg.L2(0.7), ours, optimizer, mode="decoupled")
    fit(ours, optimizer, 5)
    decay = float(re.search(r"weight_decay=([\d.]*\d)", handle.report())[1])
    fit(theirs, optim.AdamW(theirs.parameters(), 0.01, weight_decay=decay), 5)
    assert_close(ours.weight, theirs.weight)


def test_a_setback_lowers_the_strength_and_probes_get_denser_after_the_start(monkeypatch):
    handle = attached(model := network(), optimizer := optim.Adam(model.parameters(), 0.01), every=1)
    fit(model, optimizer, 220)
    state, before = handle.state_dict()["controller"], handle.strength
    steps = [sample[0] for sample in state["history"]]
    start = steps.index(state["overfit_at"])
    assert steps[start + 1] - steps[start] == 1 < steps[start] - steps[start - 1]
    monkeypatch.setattr(controller.overfitting, "underfits", lambda history: True)
    fit(model, optimizer, 60)
    assert handle.strength < before / 4


def test_a_probe_that_overflows_in_float16_lowers_its_scale():
    model = nn.Linear(40, 1)
    wide = [(30 * data(32)[0], 30 * data(32)[1])]
    optimizer = optim.SGD(model.parameters(), 0.0)
    handle = attached(
        model, optimizer, validation=wide, loss=torch.autocast("cpu", torch.half)(loss), every=1
    )
    fit(model, optimizer, 6)
    state = handle.state_dict()["controller"]
    assert state["loss_scale"] < 1024 and state["history"]
