"""Each part of the rule, on made-up probes, and then the whole on tasks of the suite."""

import math
from dataclasses import replace
from functools import partial

import pytest

import torchreg
from benchmarks.suite import methods
from benchmarks.suite.data import sines
from benchmarks.suite.networks import dense
from benchmarks.suite.tasks import TASKS
from benchmarks.suite.training import loss, train
from torchreg.auto import overfitting
from torchreg.auto.overfitting import Check, Sample, lasts, overfits, underfits
from torchreg.auto.search import Reading, Search


def history(steps=300, loss=lambda t: 1.0, gap=lambda t: 1.5 * math.log(t), overconfidence=1.0):
    return [Sample(t, loss(t), gap(t), overconfidence * loss(t)) for t in range(4, steps, 4)]


def growing(rate):
    return lambda t: rate * math.log(t)


@pytest.mark.parametrize(
    ("probes", "examples", "expected"),
    [
        pytest.param(history(loss=growing(1)), 500, True, id="overfitting"),
        pytest.param(history(steps=90, loss=growing(1)), 500, False, id="too early"),
        pytest.param(history(loss=lambda t: 1 / t, gap=growing(4)), 500, False, id="still improving"),
        pytest.param(history(loss=growing(1), gap=lambda t: 3.0), 500, False, id="different from the start"),
        pytest.param(history(loss=growing(1), gap=growing(0.2)), 500, True, id="noisy batches"),
        pytest.param(history(loss=lambda t: 1 + (t > 20), gap=lambda t: 4 * (t > 20)), 500, True, id="quick"),
        pytest.param(history(gap=growing(1)), 500, False, id="noisier labels"),
        pytest.param(history(gap=growing(4)), 500, True, id="memorising"),
        pytest.param(history(loss=lambda t: 1 + 9 * (t == 280), gap=growing(1)), 500, False, id="one spike"),
        pytest.param(history(steps=150, loss=growing(1)), 16, False, id="few examples"),
    ],
)
def test_what_counts_as_overfitting(probes, examples, expected):
    assert overfits(probes, [Check(probe.step, probe.loss) for probe in probes], examples) == expected


@pytest.mark.parametrize(("best", "expected"), [(20, True), (60, False), (4, False)])
def test_on_shifted_inputs_a_rise_must_follow_learning_and_last(best, expected):
    probes = history(loss=lambda t: 1 + abs(math.log(t / best)), gap=growing(1))
    assert lasts(probes, [Check(probe.step, probe.loss) for probe in probes]) == expected


@pytest.mark.parametrize("terms", [2, 5])
def test_one_of_several_terms_pulls_no_harder_than_the_data(terms):
    assert after(50, scale=0.01, terms=terms).pull == 1


def test_a_setback_within_the_noise_is_none():
    noisy = history(loss=lambda t: 1 + 0.3 * (t > 264) + 0.9 * (-1) ** (t // 4), gap=lambda t: 0.0)
    assert not underfits(noisy)
    assert underfits(history(loss=lambda t: 1 + 0.3 * (t > 264), gap=lambda t: 0.0))


def test_a_setback_blames_the_penalty_only_if_the_training_loss_has_risen_too():
    assert underfits(history(loss=lambda t: t, gap=lambda t: 0.0))
    assert not underfits(history(loss=lambda t: t, gap=lambda t: 2 * math.log(t)))
    assert not underfits(history(gap=lambda t: -t))


def after(probes, scale=0.0, shape=0.0, underfits=False, search=None, terms=1):
    search, reading = search or Search(), Reading(scale, shape, omega_norm=2.0, pace=4.0)
    for _ in range(probes):
        search.observe(reading)
        search.move(reading, 0.3, underfits, terms=terms)
    return search


def test_a_strength_starts_at_the_data_s_pull_leans_up_and_stops_at_twice():
    assert after(1).pull == 1
    assert 1 < after(3).pull < after(3, scale=0.01).pull
    assert after(50, scale=0.01).pull == 2


@pytest.mark.parametrize("reason", [{"scale": -0.01}, {"shape": -0.01}, {"scale": 0.01, "underfits": True}])
def test_a_term_that_harms_goes_off_and_can_come_back(reason):
    assert (search := after(100, **reason)).in_force == 0
    assert after(5, scale=0.01, search=search).in_force > 0


def test_a_false_start_on_ample_data_is_taken_back(monkeypatch):
    def line(*parts):
        handles.append(torchreg.regularize(*parts, loss))

    handles, task = [], replace(TASKS["tiny-validation"], data=sines, checks=1)
    monkeypatch.setattr(overfitting, "overfits", lambda history, *_: history[-1].step > 150)
    assert train(task, 0, line)["last"] < 1.1 * train(task, 0)["last"]
    assert "steered since" in handles[0].report()


def test_it_finds_the_features_that_matter():
    task = replace(TASKS["friedman"], model=partial(dense, width=64), steps=600, checks=6)
    assert (
        train(task, 0, lambda *parts: torchreg.regularize(*parts, loss))["last"]
        < 0.5 * train(task, 0)["loss"]
    )


@pytest.mark.parametrize("lr", [3e-3, 3e-4])
def test_wider_validation_inputs_start_nothing(lr):
    def line(*parts):
        handles.append(torchreg.regularize(*parts, loss))

    handles = []
    train(replace(TASKS["slow-shifted"], lr=lr, steps=400, checks=1), 0, line)
    assert handles[0].strength == 0 and "validation inputs differ" in handles[0].report()


def test_the_suite_uses_a_run_again_only_if_the_code_is_the_same(tmp_path, monkeypatch):
    runs = []
    monkeypatch.setattr(methods, "train", lambda *args: runs.append(args) or {"val": 1.0})
    trial = methods.Trial("digits", 0, tmp_path)
    trial.regularize(), trial.regularize()
    (changed := tmp_path / "rule.py").write_text("gain = 2")
    monkeypatch.setattr(methods, "_OURS", (*methods._OURS, changed))
    trial.regularize()
    assert len(runs) == 2 and any(path.name == "search.py" for path in methods._OURS)
