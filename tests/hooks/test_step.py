"""One optimizer step in every set-up."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

import torchreg
from tests.hooks.one_step import each_mode, the_step
from tests.support import assert_same_weights, assert_values, by_hand, data_loss, mlp, pair, parameter, train
from torchreg import L1, L2, attach


@pytest.mark.parametrize("knob", ["strength", "factor"])
def test_strength_can_be_changed_and_removed(knob, device):
    weight, penalty = parameter([1.0], device), L2(0.25)
    with attach(penalty, weight, optimizer := optim.SGD([weight], 0.1)) as handle:
        optimizer.step()
        assert_values(weight, 0.95)
        setattr(*((penalty, "strength", 0.5) if knob == "strength" else (handle, "factor", 2)))
        optimizer.zero_grad()
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    handle.remove()
    assert_values(weight, 0.855)
    assert (handle.step, handle.strength) == (2, 0.5)
    assert not optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize(("mode", "expected"), [("gradient", 0.9), ("decoupled", 0.99)])
def test_coupled_is_not_decoupled(mode, expected, device):
    weight = parameter([1.0], device)
    attach(L2(0.05), weight, optimizer := optim.Adam([weight], 0.1), mode=mode)
    optimizer.step()
    assert_values(weight, expected)


@pytest.mark.parametrize(("mode", "reference"), [("gradient", optim.Adam), ("decoupled", optim.AdamW)])
def test_l2_is_weight_decay_of_twice_the_strength(mode, reference, device):
    hooked, plain = pair(mlp(device=device))
    attach(L2(0.05, biases=True), hooked, optimizer := optim.Adam(hooked.parameters(), 0.01), mode=mode)
    train(hooked, optimizer)
    train(plain, reference(plain.parameters(), 0.01, weight_decay=0.1))
    assert_same_weights(hooked, plain)


OPTIMIZERS = [optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax, optim.RMSprop]
OPTIMIZERS += [optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop, optim.Adafactor]


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("maximize", [False, True])
def test_gradient_mode_equals_the_hand_written_term(make, maximize, device):
    hooked, plain = pair(mlp(device=device))
    attach(L1(0.01) + L2(0.02), hooked, optimizer := make(hooked.parameters(), 0.01, maximize=maximize))
    train(hooked, optimizer)
    sign = -1 if maximize else 1
    train(
        plain, make(plain.parameters(), 0.01, maximize=maximize), term=lambda m: sign * by_hand(m, 0.01, 0.02)
    )
    assert_same_weights(hooked, plain, 1e-8)


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["decoupled", "proximal"])
def test_shrinking_by_the_learning_rate_works_with_any_optimizer(make, mode, device):
    weight = parameter([1.0], device)
    attach(
        L1(0.5),
        weight,
        optimizer := make([weight], 0.1, **({"weight_decay": 0} if make is optim.AdamW else {})),
        mode=mode,
        precondition=False,
    )
    optimizer.step()
    assert_values(weight, 0.95, 1e-4)  # ASGD decays by 1e-5 on its own


@each_mode
@pytest.mark.parametrize("keyword", [False, True])
def test_a_closure_that_zeroes_the_gradient_and_returns_none(mode, keyword, device):
    weight, optimizer, _ = the_step(device, mode)
    assert (
        optimizer.step(closure=optimizer.zero_grad) if keyword else optimizer.step(optimizer.zero_grad)
    ) is None
    assert_values(weight, 0.95)


def test_the_lbfgs_line_search_sees_the_penalty(device):
    def fit(model, hooked):
        optimizer = optim.LBFGS(model.parameters(), max_iter=10, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := data_loss(model, 0) + by_hand(model, l2=0 if hooked else 0.1)).backward()
            return loss

        if hooked:
            attach(L2(0.1), model, optimizer)
        optimizer.step(closure)
        return model

    assert_same_weights(*map(fit, pair(mlp(device=device)), (True, False)), 1e-8)


@each_mode
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_loss_scaling_and_skipped_steps(mode, fused, unscale, device):
    weight, optimizer, handle = the_step(device, mode, fused=fused)
    scaler = torch.amp.GradScaler(device.type, init_scale=2048)
    for slope, expected, steps in [(float("inf"), 1, 0), (0, 0.95, 1), (float("nan"), 0.95, 1)]:
        optimizer.zero_grad()
        scaler.scale(slope * weight.sum()).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_values(weight, expected)
        assert handle.step == steps


@each_mode
@pytest.mark.parametrize("penalty", [torchreg.ElasticNet(0.01), torchreg.GroupLasso(0.01)])
def test_fused_adam_under_a_scaler_equals_plain_adam(mode, penalty, device):
    scaled, plain = pair(mlp(device=device, dtype=torch.float32))
    optimizer, scaler = optim.Adam(scaled.parameters(), 0.01, fused=True), torch.amp.GradScaler(device.type)
    attach(penalty, scaled, optimizer, mode=mode, schedule=lambda step: 1 + step)
    for step, factor in [(0, float("inf")), (0, 1), (1, 1), (2, float("inf")), (2, 1)]:
        optimizer.zero_grad()
        scaler.scale(factor * data_loss(scaled, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    attach(
        penalty,
        plain,
        optimizer := optim.Adam(plain.parameters(), 0.01),
        mode=mode,
        schedule=lambda step: 1 + step,
    )
    train(plain, optimizer, 3)
    assert_same_weights(scaled, plain, 1e-5)


@each_mode
def test_a_subclass_that_calls_super_acts_once_and_survives_an_exception(mode, device):
    class Flaky(optim.SGD):
        fails = False

        def step(self, closure=None):
            if self.fails:
                raise KeyboardInterrupt
            return super().step(closure)

    optim.SGD([parameter([0.0])])  # only now does the parent's step fire hooks too
    weight, optimizer, handle = the_step(device, mode, Flaky)
    optimizer.fails = True
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(optimizer.zero_grad)
    optimizer.fails = False
    optimizer.step(optimizer.zero_grad)
    assert_values(weight, 0.95)
    assert handle.step == 1


@each_mode
@pytest.mark.parametrize("parts", [1, 2, 4, 8])
def test_the_penalty_acts_once_after_accumulation_and_clipping(mode, parts, device):
    weight, optimizer, _ = the_step(device, mode)
    for _ in range(parts):
        (3 * weight.sum() / parts).backward()
    assert nn.utils.clip_grad_norm_(weight, 2.0).item() == pytest.approx(3)
    optimizer.step()
    assert_values(weight, 1 - 0.1 * 2 - 0.05)  # 0.8 if the penalty were clipped with the data's gradient


def test_a_paused_hook_neither_acts_nor_counts():
    weight, optimizer, handle = the_step("cpu")
    for handle.paused, expected, steps in [(True, 1, 0), (False, 0.95, 1)]:
        optimizer.step()
        assert_values(weight, expected)
        assert handle.step == steps


@each_mode
def test_each_optimizer_and_group_touches_its_own_weights(mode, device):
    weights = [parameter([1.0], device) for _ in range(3)]
    first = optim.SGD(
        [{"params": weights[:1]}, {"params": weights[1:2], "lr": 0.2, "maximize": True}], lr=0.1
    )
    for optimizer in (first, optim.SGD(weights[2:], lr=0.1)):
        attach(L1(0.5), weights, optimizer, mode=mode)
    first.step()
    assert_values(torch.cat(weights), [0.95, 0.9, 1])


@each_mode
def test_schedulers_tensor_rates_and_reloaded_groups_are_read_afresh(mode, device):
    weight = parameter([1.0], device)
    optimizer = optim.SGD([weight], lr=torch.tensor(0.1))
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 2)
    attach(L1(0.5), weight, optimizer, mode=mode)
    optimizer.step(optimizer.zero_grad)
    scheduler.step()
    optimizer.step(optimizer.zero_grad)
    optimizer.load_state_dict(optim.SGD([weight], lr=0.4).state_dict())
    optimizer.step(optimizer.zero_grad)
    assert_values(weight, 1 - 0.05 - 0.1 - 0.2)


def test_a_copied_optimizer_has_no_hook():
    _, optimizer, _ = the_step("cpu")
    for clone in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        clone.step()
        assert_values(clone.param_groups[0]["params"][0], 1)


def test_several_hooks_act_in_a_fixed_order(device):
    weight = parameter([1.0], device)
    optimizer = optim.SGD([weight], 0.1)
    torchreg.constrain(L2(), weight, optimizer, bound=1)
    attach(L1(1), weight, optimizer, mode="proximal")
    attach(L2(0.5), weight, optimizer, mode="decoupled")
    attach(L2(0.25), weight, optimizer)
    optimizer.step()
    assert_values(weight, 1 - 0.05 - 0.1 - 0.1)
    weight.grad.fill_(-50)
    optimizer.step()
    assert_values(weight, 1)


@each_mode
def test_a_compiled_model_and_step_with_a_changing_strength(mode, device):
    torch.compiler.reset()
    models = pair(mlp(device=device))
    for model, compiled in zip(models, (True, False), strict=True):
        optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
        if compiled:
            model = torch.compile(model, backend="aot_eager")
            optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        attach(L1(0.001, include="2.*"), model, optimizer, mode=mode, schedule=lambda step: 1 + step)
        train(model, optimizer, 12)
    assert_same_weights(*models)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, o: attach(L1(), w, o, mode="prox"), ValueError, "Unknown mode 'prox'.*'proximal'"),
        (lambda w, o: attach(L1(), parameter([1.0]), o), ValueError, "SGD holds none of the weights"),
        (lambda w, o: attach(L1(), o, w), TypeError, "Pass the model"),
        (lambda w, o: attach(torchreg.GradientPenalty(), w, o), TypeError, "term of the loss"),
        (lambda w, o: attach(L1(), w, o, schedule=0.5), TypeError, "function of the step"),
        (lambda w, o: attach(L1(), w, o, schedule=lambda step: -1), ValueError, "factor at step 0"),
        (lambda w, o: attach(L1(), w, optim.LBFGS([w]), mode="decoupled"), ValueError, "LBFGS would undo"),
        (
            lambda w, o: attach(L1(), w, type("DeepSpeedZeroOptimizer", (), {"optimizer": o})()),
            ValueError,
            "DeepSpeed",
        ),
    ],
)
def test_what_cannot_work_raises_and_leaves_no_hook(call, error, message):
    weight = parameter([1.0])
    with pytest.raises(error, match=message):
        call(weight, optimizer := optim.SGD([weight]))
    assert not optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize(("mark", "engine"), [("ds_id", "DeepSpeed"), ("_fsdp_flattened", "FSDP1")])
def test_parameters_of_other_sharding_engines_are_refused(mark, engine):
    layer = nn.Linear(2, 2)
    setattr(layer.weight, mark, True)
    with pytest.raises(ValueError, match=f"{engine}.*fully_shard"):
        L2()(layer)
