"""Optimizers from other libraries, on ½(w − 2)² from w = 1."""

import copy
import pickle
from functools import partial

import dadaptation
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import torch
from torch import nn, optim

import torchreg
from tests.hooks import sweep
from tests.support import assert_same_weights, assert_values, mlp, pair, parameter, saved_and_loaded, train
from torchreg import L1, L2, attach, constrain

quiet = pytest.mark.filterwarnings("error:torchreg", "error:The weights are moving")
HOOKS = {
    "gradient": (partial(attach, L2(0.25)), 4 / 3),
    "decoupled": (partial(attach, L2(0.25), mode="decoupled"), 4 / 3),
    "proximal": (partial(attach, L1(0.5), mode="proximal"), 1.5),
    "constrain": (partial(constrain, L2(), bound=1.44), 1.2),
}


def bowl(make, hook=lambda *_: None, steps=400):
    weight = parameter([1.0])
    optimizer = make([weight])
    getattr(optimizer, "train", lambda: None)()
    hook(weight, optimizer)

    def closure():
        optimizer.zero_grad()
        (0.5 * (weight - 2).square().sum()).backward()

    for _ in range(steps):
        closure()
        if hasattr(optimizer, "first_step"):
            optimizer.first_step(zero_grad=True)
            closure()
            optimizer.second_step()
        else:
            optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    return weight


@quiet
@pytest.mark.parametrize("mode", HOOKS)
@pytest.mark.parametrize(
    "make",
    [
        partial(schedulefree.SGDScheduleFree, lr=0.1),
        partial(pytorch_optimizer.SAM, base_optimizer=optim.SGD, lr=0.1, rho=0.002),
        lambda p: pytorch_optimizer.Lookahead(optim.SGD(p, 0.1)),
        lambda p: timm.optim.Lookahead(optim.SGD(p, 0.1)),
        lambda p: schedulefree.ScheduleFreeWrapper(optim.SGD(p, 0.1)),
    ],
)
def test_the_known_answer(make, mode):
    hook, answer = HOOKS[mode]
    assert_values(bowl(make, hook), answer, 5e-3)


@quiet
def test_sam_equals_the_loss_term():
    make = partial(pytorch_optimizer.SAM, base_optimizer=optim.SGD, lr=0.1, rho=0.3)
    by_hand = bowl(make, lambda weight, _: weight.register_hook(lambda g: g + 0.5 * weight.detach()), 30)
    assert_values(bowl(make, HOOKS["gradient"][0], 30), by_hand.item(), 1e-9)


@quiet
@pytest.mark.parametrize(
    "make",
    [
        prodigyopt.Prodigy,
        partial(dadaptation.DAdaptAdam, decouple=True),
        dadaptation.DAdaptLion,
        pytorch_optimizer.Prodigy,
        partial(schedulefree.AdamWScheduleFree, lr=0.05),
    ],
)
def test_decoupled_l2_is_the_optimizers_own_weight_decay(make):
    hooked = bowl(make, partial(attach, L2(0.005), mode="decoupled"), 300)
    assert_values(hooked, bowl(partial(make, weight_decay=0.01), steps=300).item(), 0.01)


@quiet
@pytest.mark.parametrize("make", [prodigyopt.Prodigy, partial(schedulefree.AdamWScheduleFree, lr=0.05)])
def test_adaptive_families_reach_the_lasso(make):
    assert_values(bowl(make, HOOKS["proximal"][0], 800), 1.5, 5e-3)


@pytest.mark.parametrize("mode", ["decoupled", "proximal", "constrain"])
def test_a_subclass_with_its_own_step_is_named_once(mode):
    class Bold(optim.SGD):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            weight.data -= 10 * self.param_groups[0]["lr"] * weight.grad

    with pytest.warns(UserWarning, match="step of Bold. It assumes") as caught:
        bowl(partial(Bold, lr=0.01), HOOKS[mode][0], 5)
    assert len(caught) == 1


def test_weights_that_move_without_the_hook_are_reported():
    model = mlp()
    attach(L2(), model, optim.SGD(model.parameters()))
    with pytest.warns(UserWarning, match="weights are moving.*SGD") as caught:
        train(model, optim.Adam(model.parameters()), 9)
    assert len(caught) == 1


@quiet
def test_a_step_with_many_backward_passes_is_not_reported():
    model, x = mlp(), torch.randn(32, 6, dtype=torch.float64)
    optimizer = optim.LBFGS(model.parameters(), 0.01, max_iter=80, tolerance_grad=0, tolerance_change=0)
    attach(L2(1e-3), model, optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    optimizer.step(closure)
    assert optimizer.state[next(model.parameters())]["func_evals"] == 80


@pytest.mark.parametrize("mode", sweep.HOOKS)
@pytest.mark.slow
def test_no_optimizer_is_silently_wrong(mode):
    outcomes = {name: sweep.outcome(name, mode) for name in sweep.OPTIMIZERS}
    assert [name for name, found in outcomes.items() if found == "silently wrong"] == []
    assert list(outcomes.values()).count("right") >= 8


def test_a_layer_that_joins_the_model_later_is_penalised():
    model, late = nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1)
    attach(L2(0.25), model, optimizer := optim.SGD([*model.parameters(), *late.parameters()], 0.1))
    optimizer.step()
    nn.init.ones_(model.append(late)[1].weight)
    optimizer.step()
    assert_values(late.weight, 0.95)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_that_holds_its_handle_is_left_alone(duplicate):
    model, before = pair(mlp())
    model.handle = attach(L2(), model, optimizer := optim.SGD(model.parameters()))
    twin = duplicate(model)
    twin.handle.remove()
    optimizer.step()
    assert_same_weights(twin, before, 0)
    assert (model.handle.step, twin.handle.step) == (1, 0)


def test_logging_an_attached_penalty_changes_nothing():
    models = pair(mlp(6, 40, 40, 3))
    for model, logs in zip(models, (0, 1), strict=True):
        attach(penalty := torchreg.SpectralNorm(0.1), model, optimizer := optim.SGD(model.parameters(), 0.1))
        train(model, optimizer, term=lambda m, p=penalty, logs=logs: logs and 0 * p(m).item())
    assert_same_weights(*models, 0)


def test_the_state_of_another_width_is_refused():
    handles = []
    for width in (4, 5):
        model = mlp(6, width, 3, dtype=torch.bfloat16)
        handles.append(attach(L2(), model, optimizer := optim.SGD(model.parameters()), mode="decoupled"))
        train(model, optimizer, 1)
    with pytest.raises(ValueError, match=r"shape \(4, 6\), but the model has \(5, 6\)"):
        handles[1].load_state_dict(saved_and_loaded(handles[0].state_dict()))
