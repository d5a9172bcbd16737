"""A classifier is judged at its best temperature, and nothing else is touched."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from tests.auto.ridge import batches
from tests.validation.classes import TRAIN, VAL, fit, kept, loss, network, whole


def on_logits(function):
    return lambda model, batch: function(model(batch[0]), batch[1])


def is_odd(y):
    return (y % 2).float()[:, None]


CLASSIFIERS = {
    "softmax": (4, F.cross_entropy),
    "log-softmax": (4, lambda z, y: F.nll_loss(z.log_softmax(1), y)),
    "by hand": (4, lambda z, y: 1000 + 7 * (z.logsumexp(1) - z[range(len(y)), y]).mean()),
    "weighted": (4, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]), label_smoothing=0.1)),
    "summed": (4, nn.CrossEntropyLoss(reduction="sum")),
    "one logit": (
        1,
        lambda z, y: F.binary_cross_entropy_with_logits(z, is_odd(y), pos_weight=torch.tensor(2.0)),
    ),
    "sigmoid": (1, lambda z, y: F.binary_cross_entropy(z.sigmoid(), is_odd(y))),
    "many labels": (4, lambda z, y: F.binary_cross_entropy_with_logits(z, F.one_hot(y, 4).float())),
}
OTHERS = {
    "regression": (1, lambda z, y: F.mse_loss(z, is_odd(y))),
    "regression on classes": (4, lambda z, y: F.mse_loss(z, F.one_hot(y, 4).float())),
    "huber": (1, lambda z, y: F.huber_loss(z, is_odd(y))),
    "poisson": (1, lambda z, y: F.poisson_nll_loss(z, is_odd(y))),
    "adjusted logits": (4, lambda z, y: F.cross_entropy(z + torch.tensor([0.0, 1, 0, -1]), y)),
    "an offset": (1, lambda z, y: F.binary_cross_entropy_with_logits(z + 1, is_odd(y))),
    "softmax twice": (4, lambda z, y: F.cross_entropy(z.softmax(1), y)),
}


def trained(model, own, attach=lambda model, optimizer: None):
    attach(model, optimizer := optim.Adam(model.parameters(), 0.02))
    best = torchreg.keep_best(model, optimizer, batches(VAL, 200), own)
    fit(model, optimizer, 80, own)
    best.load_best()
    return best


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_no_other_factor_gives_a_lower_loss(kind):
    outputs, function = CLASSIFIERS[kind]
    best = trained(model := network(outputs), on_logits(function))
    logits = model(VAL[0]).detach()
    found = minimize_scalar(lambda f: function(f * logits, VAL[1]).item(), bounds=(0.2, 5), method="bounded")
    assert found.x == pytest.approx(1, abs=0.1)
    state = kept(best)
    assert_close(model[2].weight, state["factor"] * state["weights"]["2.weight"])
    assert_close(model[2].bias, state["factor"] * state["weights"]["2.bias"])
    assert f"times {state['factor']:.3g}" in best.report()
    assert state["loss"] * (200 if kind == "summed" else 1) == pytest.approx(function(logits, VAL[1]).item())


@pytest.mark.parametrize("kind", OTHERS)
def test_outputs_that_are_no_logits_stay(kind):
    outputs, function = OTHERS[kind]
    assert "factor" not in kept(trained(network(outputs), on_logits(function)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.skip, self.net = nn.Linear(12, 4), network()

    def forward(self, x):
        return self.skip(x) + self.net(x)


def tied():
    model = nn.Sequential(nn.Linear(12, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[3].weight = model[1].weight
    return model


def normed():
    nn.utils.parametrizations.spectral_norm((model := network())[2])
    return model


@pytest.mark.parametrize("build", [Residual, tied, normed, lambda: network().append(nn.LayerNorm(4))])
def test_a_last_layer_that_is_not_the_logits_alone_stays(build):
    assert "factor" not in kept(trained(build(), loss))


@pytest.mark.parametrize(
    "attach",
    [
        lambda *args: torchreg.constrain(torchreg.L2(), *args, bound=5.0),
        lambda *args: torchreg.attach(torchreg.Lipschitz(input_shape=(12,), target=50.0), *args),
    ],
)
def test_a_layer_under_a_limit_stays(attach):
    assert "factor" not in kept(trained(network(), loss, attach))


def test_the_choice_itself_sees_the_factor():
    """The raw loss is lowest early, and the same weights only grow more confident from then on."""
    model, optimizer = nn.Linear(12, 4), None
    fit(model, optim.Adam(model.parameters(), 0.05), 60, examples=VAL)
    good, noise = model.weight.detach().clone(), torch.randn(4, 12)
    best = torchreg.keep_best(model, optimizer := optim.SGD(model.parameters(), 0.0), [VAL], loss)
    raw = []
    for step in range(1, 41):
        model.weight.data = (1 + step / 8) * (good + 0.3 * (1 - step / 40) * noise)
        raw.append(whole(model))
        optimizer.step()
    best.load_best()
    assert raw.index(min(raw)) < 20 and kept(best)["step"] > 30 and whole(model) < min(raw)


@settings(max_examples=8)
@given(scale=st.floats(0.3, 30), dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
def test_any_overconfidence_is_taken_back(scale, dtype):
    def own(model, batch):
        return F.cross_entropy(model(batch[0].to(dtype)).float(), batch[1])

    fit(model := nn.Linear(12, 4), optim.Adam(model.parameters(), 0.05), 90, examples=VAL)
    calibrated = whole(model)
    for parameter in model.to(dtype).parameters():
        parameter.data *= scale
    torchreg.keep_best(model, optim.SGD(model.parameters()), [VAL], own).load_best()
    assert whole(model, loss=own) < 1.01 * calibrated


def test_data_that_is_all_classified_right_gets_a_bounded_factor():
    fit(model := network(), optimizer := optim.Adam(model.parameters(), 0.02), 300)
    (best := torchreg.keep_best(model, optimizer, [TRAIN], loss)).load_best()
    assert 1 <= kept(best).get("factor", 1) <= 4


def test_a_hugging_face_model_s_head():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=30, num_labels=3, **sizes)
    )
    ids = torch.randint(30, (96, 4))
    rows = ids, torch.where(torch.rand(96) < 0.7, ids[:, 0] % 3, 0)

    def own(model, batch):
        return model(batch[0], labels=batch[1]).loss

    best = torchreg.keep_best(
        model, optimizer := optim.Adam(model.parameters(), 0.02), batches(rows, 32)[2:], own
    )
    fit(model, optimizer, 40, own, [part[:64] for part in rows])
    best.load_best()
    assert_close(model.classifier.weight, kept(best)["factor"] * kept(best)["weights"]["classifier.weight"])


@pytest.mark.parametrize("stepped", [slice(0, 2), slice(0, 3), slice(None)], ids=["body", "no bias", "all"])
def test_loading_twice_applies_the_factor_once(stepped):
    optimizer = optim.Adam(list((model := network()).parameters())[stepped], 0.02)
    best = torchreg.keep_best(model, optimizer, [VAL], loss)
    fit(model, optimizer, 150)
    for _ in range(2):
        best.load_best()
        assert whole(model) == pytest.approx(kept(best)["loss"]) and kept(best)["factor"] != 1
