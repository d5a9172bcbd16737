"""A penalty, an optimizer and a controller from outside, with public names only."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from tests.support import assert_same_weights, assert_values, mlp, pair, parameter, saved_and_loaded, train
from torchreg import L1, L2, Sum, attach


def descend(weight, optimizer, steps=300):
    for _ in range(steps):
        optimizer.zero_grad()
        (0.5 * (weight - 2).square()).sum().backward()
        optimizer.step()


class Ridge(torchreg.WeightPenalty):
    smooth = True

    def value(self, weight):
        return weight.square().sum()

    def prox(self, weight, step):
        return weight / (1 + 2 * step)


def test_a_smooth_penalty_shares_weights_with_l1_in_proximal_mode():
    weight = parameter([1.0])
    attach(L1(1.0) + Ridge(0.5), weight, optimizer := optim.SGD([weight], 0.1), mode="proximal")
    descend(weight, optimizer)
    assert_values(weight, 0.5)


def test_one_that_does_not_say_so_is_refused():
    class Kinked(Ridge):
        smooth = False

    weight = parameter([1.0])
    with pytest.raises(ValueError, match="L1 and Kinked are both non-smooth"):
        attach(L1() + Kinked(), weight, optim.SGD([weight]), mode="proximal")


@pytest.mark.parametrize("method", ["omega", "forward"])
@pytest.mark.parametrize("mode", ["gradient", "decoupled"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_sum_with_its_own_formula_is_attached_as_that(method, mode, nested):
    root = type("Root", (Sum,), {method: lambda self, model: getattr(Sum, method)(self, model).sqrt()})(
        [L2()]
    )
    weight = parameter([3.0, 4.0])
    penalty = root + L1(0.0) if nested else root
    assert penalty(weight) == 5
    handle = attach(penalty, weight, optimizer := optim.SGD([weight], 1.0), mode=mode)
    optimizer.step()
    assert_values(weight, [2.4, 3.2])
    assert handle.metrics()["Root/value"] == pytest.approx(4)


def test_a_spectral_penalty_inside_a_users_own_keeps_its_state_in_the_handle():
    class Wrapped(torchreg.Penalty):
        def __init__(self):
            super().__init__(0.1)
            self.inner = torchreg.SpectralNorm()

        def omega(self, model):
            return self.inner(model).log()

    models = pair(mlp(6, 40, 40, 3))
    for model, is_resumed in zip(models, (False, True), strict=True):
        handle = attach(Wrapped(), model, optimizer := optim.SGD(model.parameters(), 0.1))
        train(model, optimizer, 3)
        if is_resumed:
            state = saved_and_loaded(handle.state_dict())
            assert "2.weight" in state["estimates"]["inner"]
            handle.remove()
            attach(Wrapped(), model, optimizer).load_state_dict(state)
        train(model, optimizer, range(3, 6))
    assert_same_weights(*models, 0)


class Scaled(optim.Optimizer):
    """Moves each weight by −lr·gain·gradient."""

    def __init__(self, params, lr, gain):
        super().__init__(params, {"lr": lr, "gain": gain})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["gain"] = group["gain"]
                weight -= group["lr"] * group["gain"] * weight.grad


@pytest.mark.parametrize("gain", [10.0, torch.tensor(10.0), torch.tensor([5.0, 20.0])])
@pytest.mark.parametrize(
    ("penalty", "expected"), [(L1(1.0), 1), (Ridge(0.5), 1), (torchreg.GroupLasso(0.5), 1.5)]
)
def test_a_registered_step_size_gives_the_true_optimum(gain, penalty, expected):
    class Mine(Scaled): ...

    weight = parameter([[1.0, 3.0], [3.0, 1.0]])
    with pytest.raises(ValueError, match=r"Mine.*register_step_size"):
        attach(penalty, weight, Mine([weight], 0.02, gain), mode="proximal")
    torchreg.register_step_size(Mine, lambda group, state: group["lr"] * state["gain"])
    attach(penalty, weight, optimizer := Mine([weight], 0.02, gain), mode="proximal")
    descend(weight, optimizer)
    assert_values(weight, expected)


def test_a_registered_rule_replaces_an_inherited_one():
    class Bold(optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.grad *= 10
            super().step()

    torchreg.register_step_size(Bold, lambda group, state: 10 * group["lr"])
    weight = parameter([1.0])
    attach(L1(1.0), weight, optimizer := Bold([weight], 0.01), mode="proximal")
    descend(weight, optimizer)
    assert_values(weight, 1)


@pytest.mark.parametrize(("size", "message"), [(-1.0, "non-negative"), (torch.ones(3), r"shape \(3,\)")])
def test_a_bad_step_size_is_named(size, message):
    class Mine(Scaled): ...

    torchreg.register_step_size(Mine, lambda group, state: size)
    weight = parameter([1.0, 1.0])
    attach(L1(), weight, optimizer := Mine([weight], 0.1, 1.0), mode="proximal")
    with pytest.raises(ValueError, match=f"step size of Mine.*{message}"):
        descend(weight, optimizer, 1)


def test_a_controller_steers_and_resumes():
    class UntilSparse(torchreg.schedules.Controller):
        def start(self, context):
            self.stopped_at = 0
            return 1.0

        def update(self, context):
            self.stopped_at = self.stopped_at or (context.step if context.sparsity() else 0)
            return 0.0 if self.stopped_at else 1.0

        def state_dict(self):
            return {"stopped_at": self.stopped_at}

        def load_state_dict(self, state):
            self.stopped_at = state["stopped_at"]

    weight = parameter([0.25, 1.0])
    optimizer = optim.SGD([weight], 0.125)
    with attach(L1(), weight, optimizer, mode="proximal", schedule=UntilSparse()) as handle:
        for _ in range(4):
            optimizer.step()
    assert_values(weight, [0, 0.75])
    resumed = attach(L1(), weight, optimizer, mode="proximal", schedule=(controller := UntilSparse()))
    resumed.load_state_dict(saved_and_loaded(handle.state_dict()))
    assert (controller.stopped_at, resumed.strength) == (2, 0)


def test_metrics_name_each_term():
    weight = parameter([3.0, 0.0, -4.0, 0.0])
    handle = attach(L1(0.1) + L2(0.2) + L2(0.4), weight, optim.SGD([weight]), schedule=lambda step: 0.5)
    strengths = {"L1/strength": 0.05, "L2/strength": 0.1, "L2-2/strength": 0.2}
    values = {"sparsity": 0.5, "L1/value": 0.35, "L2/value": 2.5, "L2-2/value": 5.0}
    assert handle.metrics() == pytest.approx(strengths | values)
    assert {type(value) for value in handle.metrics().values()} == {float}


def test_what_select_and_summary_return_is_exported():
    layer = nn.Linear(2, 2)
    assert isinstance(L2().select(layer)[0], torchreg.Weight)
    assert isinstance(torchreg.summary(layer), torchreg.Summary)


@pytest.mark.parametrize("mode", ["loss", "gradient", "decoupled", "proximal"])
@given(strengths=st.lists(st.sampled_from([0.0, 0.01, 0.3]), min_size=3, max_size=3))
def test_each_layer_keeps_its_own_strength(mode, strengths, device):
    model = mlp(device=device)
    weights = [layer.weight for layer in model[::2]]
    before = [weight.detach().clone() for weight in weights]
    penalty = Sum([L1(strength, include=f"{2 * i}.weight") for i, strength in enumerate(strengths)])
    optimizer = optim.SGD(weights, 0.1)
    if mode == "loss":
        (value := penalty(model)).backward()
        assert_close(value, sum(s * w.abs().sum() for s, w in zip(strengths, before, strict=True)))
    else:
        attach(penalty, model, optimizer, mode=mode)
    optimizer.step()
    for weight, old, strength in zip(weights, before, strengths, strict=True):
        moved = old.abs() - 0.1 * strength
        assert_close(weight, old.sign() * (moved.relu() if mode == "proximal" else moved))
