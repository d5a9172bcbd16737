"""`certified_radius`, `CertifiedLoss` and sorting activations."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from tests.lightning_support import Task, trainer
from tests.lipschitz.test_bound import Function, blueprints, build, conv, steepest_pair
from tests.support import mlp
from torchreg import CertifiedLoss, certified_radius, lipschitz_bound
from torchreg_experiments.studies.attack import survives


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer


def test_a_linear_classifier_s_radius_is_exact():
    layer, point = linear((1, 0), (0, 1), (-10, -10)), torch.tensor([[3.0, 1.0]])
    for model in (layer, nn.Sequential(layer, nn.Dropout(), nn.LogSoftmax(1))):
        assert certified_radius(model, point).item() == pytest.approx(2**0.5, rel=1e-4)


def test_a_single_probability_changes_class_at_a_half():
    point = torch.tensor([[0.01]])
    assert 0.0099 < certified_radius(nn.Sequential(linear((1,)), nn.Sigmoid()), point) <= 0.01
    with pytest.raises(ValueError, match="passes softplus"):
        certified_radius(nn.Sequential(linear((1,)), nn.Softplus()), point)


ENDINGS = [
    nn.Identity,
    nn.ReLU,
    nn.Tanh,
    lambda: nn.Softmax(1),
    lambda: Function(lambda y: y * torch.tensor([1, -2, 3])),
]


@settings(max_examples=12)
@given(part=blueprints, ending=st.sampled_from(ENDINGS), seed=st.integers(0, 999))
def test_no_search_breaks_a_certificate_and_none_is_below_the_whole_bound_s(part, ending, seed):
    torch.manual_seed(seed)
    head = nn.Flatten(), nn.Linear(32, 6), nn.ReLU(), nn.Linear(6, 3), ending()
    model, x = nn.Sequential(conv(), build(part), *head).double().eval(), torch.randn(20, 2, 4, 4).double()
    radii, logits = certified_radius(model, x), model(x.clone()).detach()
    first, second = logits.topk(2).values.unbind(1)
    assert (
        radii >= (first - second) / (2**0.5 * lipschitz_bound(model, (2, 4, 4))) * (1 - 1e-6) - 1e-12
    ).all()
    assert survives(model, x, logits.argmax(1), radii.clamp(max=1e3)).all()


def halves(function):
    return lambda x: torch.cat(function(*x.chunk(2, 1)), 1)


SORTING = {
    "chunks": halves(lambda a, b: [torch.maximum(a, b), torch.minimum(a, b)]),
    "swapped": halves(lambda a, b: [a.min(b), b.max(a)]),
    "slices": lambda x: torch.stack(
        [x[:, ::2].maximum(x[:, 1::2]), x[:, ::2].minimum(x[:, 1::2])], 2
    ).flatten(1),
    "relu": halves(lambda a, b: [a + (b - a).relu(), b - (b - a).relu()]),
    "abs": halves(lambda a, b: [(a + b + (a - b).abs()) / 2, (a + b - (b - a).abs()) / 2]),
    "where": halves(lambda a, b: [torch.where(a > b, a, b), torch.where(a > b, b, a)]),
    "negated": halves(lambda a, b: [a.maximum(b), -(-a).maximum(-b)]),
    "reductions": lambda x: torch.cat([x.view(-1, 2, 2).amax(2), x.view(-1, 2, 2).min(2).values], 1),
    "sort": lambda x: x.view(-1, 2, 2).sort(2).values.flatten(1),
}
LOOKALIKES = {
    "twice the larger": halves(lambda a, b: [a.maximum(b), a.maximum(b)]),
    "other pairs": halves(lambda a, b: [a.maximum(b), a.minimum(b.flip(1))]),
    "overlapping": lambda x: torch.cat([x[:, :3].maximum(x[:, 1:]), x[:, :3].minimum(x[:, 1:])], 1),
    "scaled": halves(lambda a, b: [a.maximum(2 * b), a.minimum(2 * b)]),
    "itself": lambda x: torch.cat([x.maximum(x), x.minimum(x)], 1),
    "other axes": lambda x: torch.cat([x.view(-1, 2, 2).amax(2), x.view(-1, 2, 2).amin(1)], 1),
    "one entry": lambda x: torch.cat([x[..., None].amax(2), x[..., None].amin(2)], 1),
}


@pytest.mark.parametrize("name", SORTING)
def test_sorting_has_a_bound_of_one(name):
    assert lipschitz_bound(Function(SORTING[name]), (4,)) == pytest.approx(1)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_sorting_has_more(name):
    model = Function(LOOKALIKES[name])
    assert lipschitz_bound(model, (4,)) >= max(1.4, steepest_pair(model, (4,), torch.ones(()))[0])


def test_a_choice_by_another_comparison_is_refused():
    with pytest.raises(ValueError, match="jumps"):
        lipschitz_bound(Function(halves(lambda a, b: [torch.where(a > 2 * b, a, b)])), (4,))


def test_the_loss_of_a_linear_classifier_has_a_closed_form():
    layer, x, y = nn.Linear(5, 4).double(), torch.randn(9, 5).double(), torch.randint(4, (9,))
    slopes = (layer.weight[y, None] - layer.weight).square().sum(2).clamp_min(1e-30).sqrt()
    values = CertifiedLoss(0.7)(layer, x, y), F.cross_entropy(layer(x) + 0.7 * slopes, y)
    assert_close(*([value, *torch.autograd.grad(value, layer.weight)] for value in values))
    single = linear((3, 4))
    assert CertifiedLoss(1.0)(single, torch.tensor([[0.6, 0.8]]), torch.ones(1)).item() == pytest.approx(
        math.log(2)
    )


def residual():
    block = Function(lambda x, inner: x + inner(x).relu(), conv())
    return nn.Sequential(nn.Unflatten(1, (2, 4, 4)), block, nn.Flatten(), nn.Linear(32, 2))


@pytest.mark.parametrize(
    "make", [lambda: mlp(32, 40, 8, 2, activation=nn.ReLU), lambda: mlp(32, 8, 8, 8, 8, 2), residual]
)
def test_it_trains_on_the_bound_that_certifies(make, device):
    model, x = make().to(device, torch.float64), torch.randn(1, 32).to(device, torch.float64)
    loss = CertifiedLoss(certified_radius(model, x).item())
    lead = model(x).diff().abs().item()
    worst_lead = -loss(model, x, model(x).argmax(1)).expm1().log().item()
    assert abs(worst_lead) <= 0.02 * lead


def test_a_fresh_deep_network_learns(device):
    model, x = mlp(4, *[16] * 7, 2, activation=nn.ReLU, device=device), torch.randn(64, 4).double().to(device)
    x[:, 0], y = x[:, 0] + 2 * x[:, 0].sign(), (x[:, 0] > 0).long()
    loss, optimizer = CertifiedLoss(1.0), optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        loss(model, x, y).backward()
        optimizer.step()
    assert ((model(x).argmax(1) == y) & (certified_radius(model, x) > 1)).double().mean() > 0.9


def test_under_lightning_and_autocast():
    class Certified(Task):
        def __init__(self):
            super().__init__(lr=0.0)
            self.loss, self.batch = CertifiedLoss(0.5), (torch.randn(8, 6), torch.randint(3, (8,)))

        def training_step(self, batch, index):
            self.log("loss", value := self.loss(self.net, *self.batch))
            return value

    (fitter := trainer(precision="bf16-mixed", max_steps=2)).fit(task := Certified())
    assert_close(
        fitter.callback_metrics["loss"], CertifiedLoss(0.5)(task.net, *task.batch), rtol=0.01, atol=0
    )
    assert task.loss.state_dict() == {}


def test_a_target_out_of_the_penalty_s_reach_is_loud():
    optimizer = optim.SGD((layer := linear((9,))).parameters(), 0.05)
    torchreg.attach(torchreg.Lipschitz(input_shape=(1,), target=4), layer, optimizer)
    with pytest.warns(UserWarning, match="not reaching its target of 4"):
        for _ in range(160):
            layer.weight.grad = layer.weight.detach() - 9
            optimizer.step()


def test_a_model_that_treats_a_batch_otherwise_is_refused():
    (norm := nn.BatchNorm1d(2)).running_mean += 1
    model = Function(lambda x, norm: norm(x) if len(x) > 1 else x, norm).eval()
    with pytest.raises(ValueError, match="another output in a batch"):
        certified_radius(model, torch.randn(4, 2))


@pytest.mark.parametrize("ending", [lambda z: torch.ones(1) * z.sigmoid(), lambda z: (z + 0.5).clip(0, 1)])
def test_a_single_output_that_is_no_logit_is_refused(ending):
    with pytest.raises(ValueError, match="need not be its class"):
        certified_radius(nn.Sequential(linear((1,)), Function(ending)), torch.tensor([[0.01]]))


@settings(max_examples=6)
@given(seed=st.integers(0, 999), offset=st.sampled_from([1e2, 1e4, 1e6]))
def test_rounding_never_lifts_a_radius_over_the_exact_one(seed, offset):
    torch.manual_seed(seed)
    layer, x = nn.Linear(8, 2), offset + torch.randn(300, 8)
    layer.bias.data -= offset * layer.weight.detach().sum(1)
    weight, bias = layer.weight.double(), layer.bias.double()
    exact = (x.double() @ weight.T + bias).diff().abs()[:, 0] / weight.diff(dim=0).norm()
    assert (certified_radius(layer, x) <= exact).all()


def test_half_precision_is_refused():
    with pytest.raises(ValueError, match="half precision"):
        certified_radius(mlp(dtype=torch.bfloat16), torch.randn(2, 6).bfloat16())


def test_one_logit_needs_a_lead_on_its_label_s_side():
    value = CertifiedLoss(1.0)(linear((3, 4)), torch.tensor([[-1.2, -1.6]]), torch.zeros(1))
    assert value.item() == pytest.approx(math.log1p(math.exp(-10 + 5)), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (linear((3, 4)), [-1, 1], "labels from 0 to 1"),
        (linear((3, 4), (1, 2)), [0, 2], "labels from 0 to 1"),
        (linear((3, 4), (1, 2)), [[0, 1], [1, 0]], "class ind"),
        (nn.Sequential(linear((3, 4)), nn.Sigmoid()), [0, 1], "sigmoid"),
    ],
)
def test_the_loss_refuses_what_is_no_label_or_no_logit(model, labels, message):
    with pytest.raises(ValueError, match=message):
        CertifiedLoss(1.0)(model, torch.randn(2, 2), torch.tensor(labels))


def test_a_fresh_deep_network_is_pushed_to_use_all_of_its_directions():
    model, x = mlp(4, *[8] * 5, 2, activation=nn.ReLU), torch.randn(16, 4).double()
    model[2].bias.data -= 100  # the data gives the first layer no gradient, and the radius is out of reach
    model[0].weight.data = torch.eye(8, 4).double() * torch.tensor([3.0, 1, 1, 1])
    CertifiedLoss(1.0)(model, x, torch.randint(2, (16,))).backward()
    assert model[0].weight.grad[0, 0] > 0 > model[0].weight.grad[1, 1]


def test_inputs_that_are_divided_by_small_deviations():
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    x = x.float() / 16

    def trained(floor):
        mean, spread = x.mean(0), x.std(0) + floor
        torch.manual_seed(0)
        body = mlp(64, 64, 10, dtype=torch.float32, activation=nn.ReLU)
        model = nn.Sequential(Function(lambda pixels: (pixels - mean) / spread), *body)
        loss, optimizer = CertifiedLoss(0.5), optim.Adam(model.parameters(), 0.01)
        for rows in torch.randint(1200, (150, 64)):
            optimizer.zero_grad()
            loss(model, x[rows], y[rows]).backward()
            optimizer.step()
        return (model(x[1200:]).argmax(1) == y[1200:]).float().mean()

    assert trained(1e-3) > 0.8
    with pytest.raises(ValueError, match="tiny standard"):
        trained(1e-8)
