"""The line's term that does not wait, and the report's call that repeats a run."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn, optim

import torchreg
from tests.auto import ridge
from tests.support import saved_and_loaded
from tests.validation.classes import TRAIN, VAL, accuracy, data, fit, loss, network


def line(model, loss=loss, validation=VAL, lr=0.01, **options):
    optimizer = optim.Adam(model.parameters(), lr)
    return optimizer, torchreg.regularize(model, optimizer, ridge.batches(validation, 50), loss, **options)


def strength(handle):
    return handle.metrics()["SpectralNorm/strength"]


def test_a_fresh_classifier_s_gradient_has_the_flattened_norm_s_from_the_start():
    optimizer, handle = line(model := network())
    fit(model, optimizer, 1)
    assert strength(handle) > 0 == handle.metrics()["L2/strength"]
    fit(model, optimizer, range(1, 20))
    weight, factor = model[2].weight, 4 * strength(handle)
    (expected,) = torch.autograd.grad(
        loss(model, TRAIN) + factor * torch.linalg.matrix_norm(weight, 2) ** 2, weight
    )
    optimizer.zero_grad()
    loss(model, TRAIN).backward()
    optimizer.step()
    torch.testing.assert_close(weight.grad, expected, atol=1e-4, rtol=1e-2)
    assert "The rest of the penalty waits" in handle.report()


@pytest.mark.parametrize(
    ("factor", "reduction", "expected"), [(1e-3, "mean", 1e-3), (1e3, "mean", 1e3), (1, "sum", 32)]
)
def test_it_follows_the_scale_of_the_loss(factor, reduction, expected):
    def scaled(model, batch):
        return factor * F.cross_entropy(model(batch[0]), batch[1], reduction=reduction)

    strengths = []
    for own in (loss, scaled):
        optimizer, handle = line(model := network(), own)
        fit(model, optimizer, 40, own)
        strengths.append(strength(handle))
    assert strengths[1] == pytest.approx(expected * strengths[0], rel=0.03)


@pytest.mark.parametrize("stop", [0, 50])
def test_a_validation_loss_that_sums_steers_as_the_mean_that_training_takes(stop):
    def summed(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    metrics = []
    for own in (loss, summed):
        optimizer, handle = line(model := network(), own, lr=0.02)
        fit(model, optimizer, stop)
        handle.load_state_dict(saved_and_loaded(handle.state_dict()))
        fit(model, optimizer, range(stop, 260))
        metrics.append(handle.metrics())
    assert metrics[1] == pytest.approx(metrics[0], rel=0.02) and metrics[0]["L2/strength"] > 0


def test_it_backs_off_where_the_model_underfits():
    def separable(count, seed):
        x = data(count, seed)[0] / 20
        return x, x[:, :4].argmax(1)

    optimizer, handle = line(model := network(), validation=separable(400, 1), lr=0.003)
    fit(model, optimizer, 90, examples=separable(20_000, 0))
    assert strength(handle) > 0
    fit(model, optimizer, range(90, 600), examples=separable(20_000, 0))
    assert strength(handle) < 1e-3


def digits(seed):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    return [(x[rows].float() / 16, y[rows]) for rows in order.split([300, 300, 1197])]


def mlp(depth, width):
    torch.manual_seed(0)
    hidden = [each for _ in range(depth - 2) for each in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 10))


def test_a_deep_plain_network_still_leaves_its_first_plateau():
    train, validation, test = digits(0)
    fit(plain := mlp(8, 64), optim.Adam(plain.parameters()), 400, examples=train)
    fit(model := mlp(8, 64), line(model, validation=validation, lr=1e-3)[0], 400, examples=train)
    assert accuracy(model, test) > accuracy(plain, test) - 0.03


def frozen():
    (model := nn.Sequential(nn.Linear(12, 12), network()))[0].requires_grad_(False)
    return model


def pretrained():
    (model := network())[0].weight.data += torch.randn(32, 1) * torch.randn(12)
    return model


def per_token(model, batch):
    return F.cross_entropy(model(batch[0].view(-1, 2, 12)).flatten(0, 1), batch[1])


@pytest.mark.parametrize(
    ("build", "own"),
    [
        (frozen, loss),
        (pretrained, loss),
        (lambda: nn.Linear(12, 4), loss),
        (network, lambda model, batch: F.mse_loss(model(batch[0]), batch[0][:, :4])),
        (network, lambda model, batch: per_token(model, (batch[0].repeat(2, 1), batch[1].repeat(2)))),
    ],
    ids=["frozen", "pretrained", "linear", "regression", "tokens"],
)
def test_other_models_get_none(build, own):
    assert "SpectralNorm" not in repr(line(build(), own)[1])


def test_a_resume_goes_on_bit_for_bit():
    runs = [(model := network(), *line(model, keep_best=True)) for _ in range(2)]
    fit(*runs[0][:2], 50)
    for source, target in zip(*runs, strict=True):
        target.load_state_dict(saved_and_loaded(source.state_dict()))
    for model, optimizer, _ in runs:
        fit(model, optimizer, range(50, 150))
    assert runs[0][0][0].weight.equal(runs[1][0][0].weight) and runs[0][2].report() == runs[1][2].report()


def pasted(handle):
    return next((each.strip() for each in handle.report().splitlines() if "torchreg.attach(" in each), None)


def test_the_call_has_the_mean_strength_up_to_the_kept_step():
    optimizer, handle = line(model := network(), keep_best=True)
    strengths = []
    for step in range(200):
        strengths.append(strength(handle))
        fit(model, optimizer, [step])
    kept = handle.state_dict()["best"]["kept"]["step"]
    assert f"SpectralNorm({sum(strengths[:kept]) / kept:.4g}," in pasted(handle)


def test_a_spectral_term_alone_fades_in_the_call_and_other_terms_do_not():
    optimizer, handle = line(model := network(), keep_best=True)
    fit(model, optimizer, 40)
    handle.load_best()
    optimizer = optim.Adam((model := network()).parameters())
    repeated = eval(pasted(handle), {"torchreg": torchreg, "model": model, "optimizer": optimizer})
    first = repeated.strength
    fit(model, optimizer, 40)
    assert first > 0 and repeated.strength == 0
    optimizer = optim.Adam((model := ridge.network()).parameters(), 0.01)
    handle = torchreg.regularize(model, optimizer, [ridge.VAL], ridge.loss)
    ridge.fit(model, optimizer, 200)
    assert "L2(" in pasted(handle) and "schedule" not in pasted(handle)


def test_there_is_no_call_if_the_kept_step_came_before_any_penalty():
    optimizer = optim.Adam((model := ridge.network()).parameters(), 0.01)
    handle = torchreg.regularize(
        model, optimizer, [(ridge.VAL[0], 0 * ridge.VAL[1])], ridge.loss, keep_best=True
    )
    ridge.fit(model, optimizer, 200)
    state = handle.state_dict()
    assert state["best"]["kept"]["step"] < state["controller"]["overfit_at"] and pasted(handle) is None


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["a constant rate", "keep_best", "a falling rate"])
def test_the_call_beats_no_penalty_in_accuracy(ending):
    def trained(call):
        optimizer = optim.Adam((model := mlp(3, 128)).parameters(), 0.01)
        exec(call, globals(), {"model": model, "optimizer": optimizer})
        best = call and ending == "keep_best" and torchreg.keep_best(model, optimizer, [validation], loss)
        for step in range(600):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 600 if ending == "a falling rate" else 1)
            fit(model, optimizer, [step], examples=train)
        if best:
            best.load_best()
        return accuracy(model, test)

    gains = []
    for seed in range(3):
        train, validation, test = digits(seed)
        optimizer, handle = line(model := mlp(3, 128), validation=validation, keep_best=True)
        fit(model, optimizer, 600, examples=train)
        gains.append(trained(pasted(handle)) - trained(""))
    assert sum(gains) > 0, gains


@pytest.mark.parametrize("conv", ["operator", "reshape"])
@pytest.mark.parametrize("squared", [True, False])
def test_each_layer_s_norm_is_in_the_metrics(conv, squared):
    model = nn.Sequential(nn.Conv2d(1, 1, 3), nn.Linear(30, 20))
    nn.init.ones_(model[0].weight)
    expected = [9 if conv == "operator" else 3, torch.linalg.matrix_norm(model[1].weight, 2).item()]
    penalty = torchreg.SpectralNorm(0.1, conv=conv, squared=squared)
    metrics = torchreg.attach(penalty, model, optim.SGD(model.parameters())).metrics()
    assert [metrics[f"SpectralNorm/norm/{i}.weight"] for i in (0, 1)] == pytest.approx(expected, rel=1e-3)
    assert [each["sigma"] for each in torchreg.summary(model, conv=conv)] == pytest.approx(expected, rel=1e-3)


def test_a_stack_s_norm_is_its_largest():
    model = nn.ParameterDict({"experts": torch.stack([torch.eye(3), 5 * torch.eye(3)])})
    handle = torchreg.attach(torchreg.SpectralNorm(stacked="experts"), model, optim.SGD(model.parameters()))
    assert handle.metrics()["SpectralNorm/norm/experts"] == pytest.approx(5)


@pytest.mark.parametrize(
    ("ballast", "start", "steps"), [(0, None, 20), (0, 0, 20), (10**6, None, 40), (10**6, 0, 80)]
)
def test_a_large_model_is_probed_less_often_and_least_once_it_is_steered(ballast, start, steps):
    (model := network()).ballast = nn.Parameter(torch.zeros(ballast), requires_grad=False)
    optimizer, handle = line(model, validation=data(192, 1))  # in probes of 32
    fit(model, optimizer, 1)
    state = handle.state_dict() | {"step": 320}
    state["controller"]["overfit_at"] = start
    handle.load_state_dict(state)
    fit(model, optimizer, 1)
    assert handle.state_dict()["controller"]["next_probe"] == 320 + steps
