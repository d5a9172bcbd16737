"""Terms on outputs equal the hand-written ones."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchreg
from tests import transformers_support
from tests.support import assert_same_weights
from torchreg import L1, L2, Activity, NegativeEntropy, ZLoss
from torchreg.penalties import logits

BY_HAND = {
    L1: lambda z: z.abs().sum(-1),
    L2: lambda z: z.square().sum(-1),
    ZLoss: lambda z: z.exp().sum(-1).log().square(),
    NegativeEntropy: lambda z: -torch.distributions.Categorical(logits=z).entropy(),
}


def network(inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace), nn.Linear(6, 5))


def assert_same_term(ours, expected, model):
    gradients = [torch.autograd.grad(v, model[0].weight, retain_graph=True) for v in (ours, expected)]
    assert_close([ours, gradients[0]], [expected, gradients[1]])


@given(
    st.sampled_from(list(BY_HAND)), st.sampled_from(["example", "token"]), st.integers(0, 99), st.booleans()
)
def test_values_and_gradients(kind, per, seed, is_masked):
    term = Activity(kind(0.3), model := network().double(), "2", per=per)
    x = torch.randn(3, 7, 4, generator=torch.Generator().manual_seed(seed)).double()
    mask = torch.arange(7) < torch.tensor([7, 1 + seed % 7, 2] if is_masked else [7] * 3)[:, None]
    expected = 0.3 * BY_HAND[kind](model(x))[mask].sum() / (3 if per == "example" else mask.sum())
    assert_same_term(term(mask.long() if is_masked else None), expected, model)


def test_the_z_loss_of_large_logits_is_taken_in_pieces(monkeypatch):
    monkeypatch.setattr(logits, "_PIECE", 8)
    z = torch.randn(3, 4, 5, dtype=torch.float64, requires_grad=True)
    assert_close(ZLoss()(z), BY_HAND[ZLoss](z).sum())
    assert torch.autograd.gradcheck(ZLoss(), z) and torch.autograd.gradgradcheck(ZLoss(), z)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: Checkpointed(*m), lambda m: torch.compile(m, backend="aot_eager")]
)
def test_a_later_in_place_layer_checkpointing_and_compilation(wrap):
    model, x = network(inplace=True), torch.randn(3, 4)
    reference, term = copy.deepcopy(model), Activity(L1(), runner := wrap(model), "0")
    for _ in range(3):
        (runner(x).sum() + term()).backward()
        (reference(x).sum() + reference[0](x).abs().sum() / 3).backward()
    assert_close(model[0].weight.grad, reference[0].weight.grad)


def test_autocast_sums_in_float32():
    term = Activity(ZLoss(), model := network(), "2")
    with torch.autocast("cpu"):
        output = model(torch.randn(3, 4))
        assert_same_term(term(), BY_HAND[ZLoss](output.float()).mean(), model)


def test_a_tuple_counts_by_its_first_tensor_and_a_layer_once_per_call():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 4, batch_first=True)

        def forward(self, x):
            return (first := self.gru(x)[0]), self.gru(first)[0]

    term = Activity(L1(), model := Twice(), "gru")
    model(torch.randn(9, 2, 4))  # an earlier pass does not count
    outputs = model(torch.randn(3, 2, 4))
    assert_close(term(), sum(output.abs().sum() for output in outputs) / 3)


def test_it_holds_no_graph_and_the_model_can_be_copied():
    term = Activity(L1(), model := network(), ["0", nn.ReLU])
    keys, seen = list(model.state_dict()), []
    with model[1].register_forward_hook(lambda *call: seen.append(weakref.ref(call[2]))):
        model(x := torch.randn(3, 4))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(twin.state_dict()) == keys and twin(2 * x).shape == (3, 5)
    assert_close(term(), (model[0](x).abs().sum() + model[0](x).relu().sum()) / 3)
    term.remove()
    gc.collect()
    assert seen[0]() is None and not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


X = torch.ones(2, 4)


def test_what_cannot_work_is_named():
    with pytest.raises(ValueError, match="matches no module"):
        Activity(L1(), model := network(), "head")
    with pytest.raises(ValueError, match="reads a model"):
        Activity(torchreg.Lipschitz(input_shape=(4,)), model, "0")
    with pytest.raises(ValueError, match="Call the model first"):
        (term := Activity(L1(), model, "0"))()
    with pytest.raises(ValueError, match=r"mask has the shape \(3,\)"):
        model(X), term(torch.ones(3))
    (runner := Checkpointed(*network())).reentrant = True
    term = Activity(L1(), runner, "0")
    with pytest.raises(ValueError, match="use_reentrant=False"):
        runner(X.clone().requires_grad_()), term()


PADDED = [
    {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    for index, ids in enumerate(text["input_ids"] for text in transformers_support.TEXTS[:8])
    for mask in [torch.arange(8) < 2 + index % 6]
]


def without_dropout():
    model = transformers_support.gpt2()
    for layer in model.modules():
        layer.p = 0.0
    return model


def trainer_step(folder, size, accumulated, per="token"):
    callback = torchreg.transformers.Regularize(ZLoss(0.1), outputs="lm_head", per=per)
    options = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulated,
        "optim": "sgd",
    }
    options |= {"max_steps": 1, "max_grad_norm": 0, "save_strategy": "no", "ddp_backend": None}
    fitter = transformers_support.trainer(folder, callback, model=without_dropout(), **options)
    fitter.train_dataset = PADDED
    fitter.train()
    return fitter.model


def step_by_hand(per="token"):
    batch, model = torch.utils.data.default_collate(PADDED), without_dropout()
    mask = batch["attention_mask"].bool()
    output = model(**batch, num_items_in_batch=mask.sum())  # as the Trainer counts them
    term = BY_HAND[ZLoss](output.logits)[mask].sum() / (mask.sum() if per == "token" else 8)
    (output.loss + 0.1 * term).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    return model


@pytest.mark.parametrize(
    ("size", "accumulated", "per"), [(8, 1, "token"), (3, 3, "token"), (2, 4, "example")]
)
def test_a_trainer_s_step_is_the_hand_written_one_for_any_split(size, accumulated, per, tmp_path):
    assert_same_weights(trainer_step(tmp_path, size, accumulated, per), step_by_hand(per), 1e-6)
