"""What holds for every penalty. A new exported class fails here until it has an entry in PENALTIES."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchreg
from tests.support import assert_same_weights, mlp, pair, train


class Quartic(torchreg.WeightPenalty):
    def value(self, weight):
        return weight.pow(4).sum()


class Spread(torchreg.Penalty):
    dtype = torch.float64

    def omega(self, model):
        return torch.cat([weight.tensor.to(self.dtype).flatten() for weight in self.select(model)]).var()


PENALTIES = {
    "L1": lambda model: torchreg.L1(0.3),
    "L2": lambda model: torchreg.L2(0.3),
    "ElasticNet": lambda model: torchreg.ElasticNet(0.3, l1_ratio=0.2),
    "SpectralNorm": lambda model: torchreg.SpectralNorm(0.3),
    "Lipschitz": lambda model: torchreg.Lipschitz(0.3, input_shape=(6,), target=0.01),
    "GroupLasso": lambda model: torchreg.GroupLasso(0.3, by="input"),
    "Box": lambda model: torchreg.Box(0.3, low=-0.1, high=0.2),
    "ChannelLasso": lambda model: torchreg.ChannelLasso(0.3, input_shape=(6,)),
    "NMSparsity": lambda model: torchreg.NMSparsity(0.3, n=1, m=2),
    "Nuclear": lambda model: torchreg.Nuclear(0.3),
    "Orthogonal": lambda model: torchreg.Orthogonal(0.3),
    "MCP": lambda model: torchreg.MCP(0.3, threshold=0.2),
    "L2SP": lambda model: torchreg.L2SP(0.3, reference={k: v + 1 for k, v in model.state_dict().items()}),
    "Prior": lambda model: torchreg.Prior(0.3, distribution=torch.distributions.StudentT(3.0)),
    "FeatureLasso": lambda model: torchreg.FeatureLasso(0.3),
    "ZLoss": lambda model: torchreg.ZLoss(0.3),
    "NegativeEntropy": lambda model: torchreg.NegativeEntropy(0.3),
    "Sum": lambda model: 0.3 * (torchreg.L1(0.1) + torchreg.SpectralNorm(0.2, squared=False)),
    "a user's WeightPenalty": lambda model: Quartic(0.3),
    "a user's Penalty": lambda model: Spread(0.3),
}
each_penalty = pytest.mark.parametrize("build", PENALTIES.values(), ids=PENALTIES)


@pytest.fixture
def model(device):
    return mlp(6, 4, 3, device=device)


def test_every_exported_penalty_is_listed():
    exported = [getattr(torchreg, name) for name in torchreg.__all__]
    classes = {
        cls.__name__ for cls in exported if isinstance(cls, type) and issubclass(cls, torchreg.Penalty)
    }
    assert classes - PENALTIES.keys() == {"Penalty", "WeightPenalty", "LoRANorm"}  # it needs adapters


@each_penalty
def test_is_strength_times_omega(build, model):
    penalty = build(model)
    assert penalty(model).shape == ()
    assert_close(penalty(model), 0.3 * penalty.omega(model))
    assert_close((2 * penalty)(model), 0.6 * penalty.omega(model))
    assert penalty.strength == 0.3


@each_penalty
def test_first_and_second_derivatives(build):
    model = mlp(6, 4, 3)
    penalty, weights = build(model), (model[0].weight, model[2].weight)
    if isinstance(penalty, torchreg.FeatureLasso):
        pytest.skip("its scale counts as a constant; test_regularize.py checks its gradient")
    assert torch.autograd.gradcheck(lambda *_: penalty(model), weights)
    assert torch.autograd.gradgradcheck(lambda *_: penalty(model), weights)


@each_penalty
@pytest.mark.parametrize("widths", [(6, 4, 3), (6, 40, 40, 3)])
def test_gradient_is_finite_at_zero(build, widths, device):
    model = mlp(*widths, device=device)
    nn.utils.vector_to_parameters(0 * nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    build(model)(model).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@each_penalty
def test_keeps_no_model_and_no_state(build, device):
    model = mlp(device=device)
    penalty = build(model)
    value = penalty(model).detach()
    assert not penalty.state_dict()
    for clone in (copy.deepcopy(penalty), pickle.loads(pickle.dumps(penalty))):
        assert_close(clone(model), value)
    alive = [weakref.ref(model), weakref.ref(model[0].weight)]
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@each_penalty
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_accumulates_in_float32_or_better(build, dtype, device):
    model = mlp(device=device, dtype=dtype)
    penalty = build(model)
    with torch.autocast(device.type, torch.bfloat16):
        value = penalty(model)
    value.backward()
    assert value.dtype in (torch.float32, torch.float64)
    assert model[0].weight.grad.dtype == dtype
    assert value.item() == pytest.approx(penalty(copy.deepcopy(model).double()).item(), rel=1e-5)


@each_penalty
@pytest.mark.slow
def test_compiles(build, model):
    torch.compiler.reset()
    penalty = build(model)
    compiled = torch.compile(lambda: penalty(model), backend="aot_eager")
    gradients = [torch.autograd.grad(value, model[0].weight) for value in (compiled(), penalty(model))]
    assert_close(*gradients)


@each_penalty
def test_works_under_torch_func(build, device):
    class Regularized(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = mlp(device=device)
            self.penalty = build(self.model)

        def forward(self):
            return self.penalty(self.model)

    module = Regularized()
    module().backward()
    found = torch.func.grad(lambda values: torch.func.functional_call(module, values))(
        dict(module.named_parameters())
    )
    assert_close(found["model.2.weight"], module.model[2].weight.grad)


@each_penalty
def test_inference_mode_and_the_random_stream_are_left_intact(build, device):
    model = mlp(device=device)
    penalty, seed = build(model), torch.get_rng_state()
    with torch.inference_mode():
        expected = penalty(model).item()
    value = penalty(model)
    value.backward()
    assert value.item() == pytest.approx(expected)
    assert torch.equal(seed, torch.get_rng_state())


@each_penalty
def test_gradient_mode_equals_the_loss_term(build, device):
    hooked, plain = pair(mlp(device=device))
    penalty, term = build(hooked), build(plain)
    torchreg.attach(penalty, hooked, optimizer := torch.optim.SGD(hooked.parameters(), 0.05, 0.9))
    train(hooked, optimizer)
    train(plain, torch.optim.SGD(plain.parameters(), 0.05, 0.9), term=term)
    assert_same_weights(hooked, plain, 1e-8)


@each_penalty
def test_decoupled_mode_descends_from_the_weights_before_the_step(build, device):
    hooked, plain = pair(mlp(device=device))
    build(plain)(plain).backward()
    moves = [0 if p.grad is None else 0.05 * p.grad for p in plain.parameters()]
    torchreg.attach(
        build(hooked), hooked, optimizer := torch.optim.Adam(hooked.parameters(), 0.05), mode="decoupled"
    )
    train(hooked, optimizer, 1)
    train(plain, torch.optim.Adam(plain.parameters(), 0.05), 1)
    for p, move in zip(plain.parameters(), moves, strict=True):
        p.data -= move
    assert_same_weights(hooked, plain, 1e-8)


@each_penalty
@pytest.mark.parametrize("strength", [-1, float("nan"), float("inf")])
def test_bad_strength(build, model, strength):
    with pytest.raises(ValueError, match=r"strength.*finite, non-negative"):
        build(model).strength = strength


@each_penalty
@pytest.mark.parametrize("mode", ["gradient", "decoupled"])
def test_a_step_inside_inference_mode_or_autocast_is_the_same_step(build, mode, device):
    models = [mlp(device=device, dtype=torch.float32)]
    models += [copy.deepcopy(models[0]) for _ in range(2)]
    contexts = torch.enable_grad(), torch.inference_mode(), torch.autocast(device.type)
    for model, context in zip(models, contexts, strict=True):
        torchreg.attach(build(model), model, optimizer := torch.optim.SGD(model.parameters(), 1), mode=mode)
        with context:
            optimizer.step()
        assert_same_weights(model, models[0], 1e-6)
