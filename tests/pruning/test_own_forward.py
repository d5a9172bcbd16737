"""`compact` and `load_compact` on models whose own code reads sizes, or takes other branches."""

import pytest
import safetensors.torch
import torch
import torchvision
import transformers
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from tests import transformers_support
from tests.lipschitz.test_bound import Function
from torchreg import compact, load_compact
from torchreg.schedules import TargetSparsity

pytestmark = pytest.mark.filterwarnings("ignore:compact has kept")


def dead(layer, rows=slice(1)):
    layer.weight.data[rows] = layer.bias.data[rows] = 0
    return layer


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb_size, self.num_heads = 16, 4
        self.q, self.k, self.v = (dead(nn.Linear(16, 16), slice(8)) for _ in range(3))
        self.out = nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (self.num_heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(((q @ k.mT / self.emb_size**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))


def test_a_size_that_is_also_a_scale():
    model, x = Attention(), 3 * torch.randn(2, 5, 16)
    assert_close(compact(model, example_inputs=(torch.zeros(1, 5, 16),))(x), model(x))


def test_an_attribute_that_only_equals_a_size_stays():
    (model := nn.Sequential(dead(nn.Linear(3, 12), slice(6)), nn.ReLU(), nn.Linear(12, 12))).h = 12
    assert (smaller := compact(model, (3,))).h == 12 and smaller[0].out_features == 6


def padded_if_odd(x, first, second):
    hidden = first(x)
    return second(nn.functional.pad(hidden, (0, 1, 0, 1)) if x.shape[-1] % 2 else hidden)


def second_head(x, first, second, other):
    return second(hidden := first(x)) + (other(hidden) if x.shape[-1] > 8 else 0)


def by_value(x, first, second, other):
    return (other if x.sum() > 500 else second)(first(x))


@pytest.mark.parametrize("forward", [padded_if_odd, second_head, by_value])
def test_a_branch_that_the_example_does_not_take(forward):
    (first := dead(nn.Conv2d(1, 3, 1))).bias.data[0] = 2
    heads = [nn.Conv2d(3, 2, 3) for _ in range(forward.__code__.co_argcount - 2)]
    model, x = Function(forward, first, *heads), 10 + torch.randn(1, 1, 9, 9)
    assert_close(compact(model, (1, 4, 4))(x), model(x))


def test_a_layer_that_is_called_twice():
    first, shared, last = dead(nn.Linear(3, 3)), nn.Linear(3, 3), nn.Linear(3, 1)
    first.bias.data[0] = 2
    model = Function(lambda x, a, b, c: c(b(a(x)).tanh() + b(x)), first, shared, last)
    assert_close(compact(model, (3,))(x := torch.randn(4, 3)), model(x))


def test_a_model_that_the_trainer_left_in_bfloat16(tmp_path):
    model = transformers_support.gpt2()
    transformers_support.trainer(tmp_path, model=model, bf16=True, max_steps=1, save_strategy="no").train()
    widen = model.transformer.h[0].mlp.c_fc
    widen.weight.data[:, :10] = widen.bias.data[:10] = 0
    smaller = compact(model, example_inputs={"input_ids": torch.arange(8)[None]})
    assert smaller.transformer.h[0].mlp.c_fc.weight.shape[1] == 4 * 24 - 10


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_macs_of_a_bert_layer(attention, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=9, **sizes, attn_implementation=attention)
    model = transformers.BertModel(config, add_pooling_layer=False)
    compact(model, example_inputs={"input_ids": torch.ones(1, 197, dtype=torch.long)})
    assert f"MACs: {197 * (4 * 32 * 32 + 2 * 32 * 128 + 2 * 197 * 32):,}" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers_count(kind, gates, capsys):
    model = Function(
        lambda x, rnn, head: head(rnn(x)[0][:, -1]), kind(8, 32, batch_first=True), nn.Linear(32, 2)
    )
    compact(model, (10, 8))
    assert f"MACs: {10 * gates * 32 * (8 + 32) + 64:,}" in capsys.readouterr().out


def test_a_state_s_metadata_is_passed_on():
    state = torchvision.models.MNASNet(0.1, 2).state_dict()
    assert_close(load_compact(torchvision.models.MNASNet(0.1, 2), state).state_dict(), state)


def test_a_state_with_fewer_classes_is_refused():
    def build(classes):
        return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, classes))

    with pytest.raises(ValueError, match="output"):
        load_compact(build(10), build(2).state_dict())


def test_keys_that_save_pretrained_renamed_are_named(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="save_original_format=False"):
        load_compact(model, safetensors.torch.load_file(tmp_path / "model.safetensors"))


def test_two_of_four_holds_at_each_kernel_position_and_in_a_tied_output_layer():
    model = nn.ModuleList([nn.Conv2d(8, 3, 3), nn.Embedding(6, 8), nn.Linear(8, 6)])
    model[2].weight = model[1].weight
    optimizer, schedule = optim.SGD(model.parameters(), 0.1), TargetSparsity(0.5, steps=5, hold=True)
    torchreg.attach(torchreg.NMSparsity(), model, optimizer, mode="proximal", schedule=schedule)
    for _ in range(8):
        optimizer.step()
    for weight in (model[0].weight.movedim(1, -1), model[2].weight):
        assert ((weight.reshape(-1, 4) != 0).sum(1) == 2).all()
