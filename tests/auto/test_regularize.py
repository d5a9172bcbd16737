"""What `regularize` chooses, stores and reports."""

import peft
import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.testing import assert_close

import torchreg
from tests.auto.ridge import VAL, fit, loss, network, regularized
from tests.support import assert_same_weights, saved_and_loaded
from torchreg.penalties.features import FeatureLasso


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(24, 1), nn.Linear(40, 24)

    def forward(self, x):
        return self.head(self.body(x).relu())


def convolutional():
    return nn.Sequential(nn.Unflatten(1, (4, 10)), nn.Conv1d(4, 8, 3), nn.Flatten(), nn.Linear(64, 1))


def pretrained():
    model = network()
    model[0].weight.data += 0.2 * torch.randn(24, 1) @ torch.randn(1, 40)
    return model


def adapted():
    return peft.get_peft_model(network(), peft.LoraConfig(target_modules=["0"], init_lora_weights="pissa"))


def pruned():
    prune.random_unstructured((model := network())[0], "weight", 0.2)
    return model


DENSE = {"L2": ["0.weight", "4.weight"], "FeatureLasso": ["0.weight"]}
LORA = [f"base_model.model.0.lora_{factor}.default.weight" for factor in "AB"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("build", "kind", "mode", "terms"),
    [
        (network, optim.Adam, "gradient", DENSE),
        (network, optim.Adadelta, "gradient", DENSE),
        (network, optim.LBFGS, "gradient", DENSE),
        (network, type("Own", (optim.Adam,), {"step": lambda self: None}), "gradient", DENSE),
        (network, optim.SGD, "decoupled", {"L2": ["4.weight"]}),
        (pruned, optim.Adam, "gradient", DENSE),
        (
            HeadFirst,
            optim.SGD,
            "decoupled",
            {"L2": ["head.weight", "body.weight"], "FeatureLasso": ["body.weight"]},
        ),
        (convolutional, optim.SGD, "decoupled", {"L2": ["1.weight", "3.weight"]}),
        (convolutional, optim.Adam, "decoupled", {"L2": ["1.weight", "3.weight"]}),
        (pretrained, optim.SGD, "decoupled", {"L2": ["4.weight"], "L2SP": ["0.weight"]}),
        (adapted, optim.SGD, "decoupled", {"L2SP": LORA}),
    ],
)
def test_the_choice(build, kind, mode, terms):
    choice = regularized(model := build(), kind(model.parameters())).state_dict()["choice"]
    assert (choice["mode"], choice["terms"]) == (mode, terms)


def test_every_fourth_step_has_four_times_the_loss_term_s_gradient():
    handle = regularized(model := nn.Linear(40, 1), optimizer := optim.Adam(model.parameters(), 0.01))
    fit(model, optimizer, 300)
    state = handle.state_dict()
    state["controller"]["next_probe"] = 400
    handle.load_state_dict(state)
    metrics = handle.metrics()
    penalty = torchreg.L2(metrics["L2/strength"]) + FeatureLasso(metrics["FeatureLasso/strength"])
    assert handle.strength > 0
    for factor in (4, 0, 0, 0, 4):
        (expected,) = torch.autograd.grad(loss(model, VAL) + factor * penalty(model), model.weight)
        optimizer.zero_grad()
        loss(model, VAL).backward()
        optimizer.step()
        assert_close(model.weight.grad, expected)


def test_the_feature_penalty_s_gradient_is_its_formula_s():
    weight = nn.Parameter(torch.randn(5, 4, dtype=torch.float64) * torch.tensor([0, 0.1, 1, 3]))
    (expected,) = torch.autograd.grad(FeatureLasso(0.3)(weight), weight)
    torchreg.attach(FeatureLasso(0.3), weight, optimizer := optim.SGD([weight], 0.0))
    optimizer.step()
    assert_close(weight.grad, expected)


@pytest.mark.parametrize("build", [network, pretrained])
def test_a_stored_run_goes_on_with_its_own_terms(build):
    def start(model):
        model[2].eval()
        return model, (optimizer := optim.Adam(model.parameters(), 0.01)), regularized(model, optimizer)

    unbroken, first = start(build()), start(build())
    second = start(pretrained() if build is network else network())
    fit(*unbroken[:2], 220)
    fit(*first[:2], 200)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(saved_and_loaded(source.state_dict()))
    fit(*second[:2], range(200, 220))
    assert second[2].strength > 0.01
    assert_same_weights(unbroken[0], second[0], 0)


def test_the_report_tells_a_short_run_a_healthy_one_and_an_overfit_one_apart():
    handle = regularized(model := network(), optimizer := optim.Adam(model.parameters(), 0.0))
    fit(model, optimizer, 50)
    assert "too short to tell" in handle.report()
    fit(model, optimizer, 100)
    assert "L2: off. FeatureLasso: off.\n" in handle.report() and "No overfitting was seen" in handle.report()
    optimizer.param_groups[0]["lr"] = 0.01
    fit(model, optimizer, 250)
    assert f"L2: strength {handle.metrics()['L2/strength']:.3g}." in handle.report()
    assert "The model overfitted" in handle.report()


def test_it_adds_only_what_the_optimizer_s_decay_leaves():
    found = []
    for decay in (0.0, 3.0):
        model = nn.Linear(40, 1)
        handle = regularized(model, optimizer := optim.AdamW(model.parameters(), 0.01, weight_decay=decay))
        fit(model, optimizer, 600)
        found.append(handle.strength)
    assert found[1] < 0.7 * found[0] and "weight_decay of 3" in handle.report()


def test_bad_input_changes_nothing():
    optimizer = optim.SGD((model := network()).parameters())
    with pytest.raises(TypeError, match=r"nn\.Module"):
        torchreg.regularize(list(model.parameters()), optimizer, [VAL], loss)
    with pytest.raises(ValueError, match="trains none"):
        regularized(network(), optimizer)
    with pytest.raises(ValueError, match="needs validation"):
        torchreg.regularize(model, optimizer, None, loss)
    assert not optimizer._optimizer_step_pre_hooks
    handle = regularized(model, optimizer)
    with pytest.raises(ValueError, match="lacks"):
        handle.load_state_dict(torchreg.attach(torchreg.L2(), model, optimizer).state_dict())
