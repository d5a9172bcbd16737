"""A name or a shape that looks like something is no evidence."""

import math

import pytest
import torch
import transformers
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from tests import transformers_support
from tests.auto.ridge import regularized


def test_a_submodule_with_an_adapter_s_name_is_none():
    model = nn.Sequential()
    model.road_encoder, model.lora_head = nn.Linear(40, 8), nn.Linear(8, 1)
    terms = regularized(model, optim.SGD(model.parameters())).state_dict()["choice"]["terms"]
    assert terms["L2"] == ["road_encoder.weight", "lora_head.weight"] and "L2SP" not in terms


def test_a_norm_is_known_by_what_it_is():
    class LinearNorm(nn.Linear): ...

    class CosineNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.ones(3, 4)), 1e-6

    class Standardise(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias, self.eps = (
                nn.Parameter(torch.ones(1, 4)),
                nn.Parameter(torch.ones(4)),
                1e-6,
            )

    per_head = transformers.models.cohere.modeling_cohere.CohereLayerNorm((2, 4))
    model = nn.Sequential(LinearNorm(4, 4), CosineNorm(), Standardise(), per_head)
    assert [weight.name for weight in torchreg.L2(biases=True).select(model)] == [
        "0.weight",
        "0.bias",
        "1.weight",
    ]


def test_a_router_s_flat_output_is_a_mean_over_real_tokens(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=30, num_hidden_layers=1, num_local_experts=4, **sizes)
    )
    ids, mask, seen = (
        torch.randint(30, (4, 8)),
        (torch.arange(8) < torch.tensor([[2], [8], [1], [3]])).long(),
        [],
    )
    with model.model.layers[0].mlp.gate.register_forward_hook(
        lambda module, args, output: seen.append(output[0])
    ):
        model(ids, attention_mask=mask)
    expected = seen[0][mask.flatten().bool()].logsumexp(-1).square().mean().item()
    term = torchreg.Activity(torchreg.ZLoss(), model, "*.mlp.gate", per="token")
    model(ids, attention_mask=mask)
    assert term(mask).item() == pytest.approx(expected)
    term.remove()
    callback = torchreg.transformers.Regularize(torchreg.ZLoss(), outputs="*.mlp.gate", per="token")
    options = {"max_steps": 1, "logging_steps": 1, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    fitter = transformers_support.trainer(tmp_path, callback, model=model, **options)
    fitter.train_dataset = [
        {"input_ids": i, "labels": i, "attention_mask": m} for i, m in zip(ids, mask, strict=True)
    ]
    fitter.train()
    assert fitter.state.log_history[0]["penalty/ZLoss/value"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("form", ["time first", "masked", "packed", "encoder"])
def test_a_sequence_layer_s_activity_is_divided_by_the_examples(form):
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0) if form == "encoder" else nn.LSTM(4, 4)
    x, lengths = torch.randn(7, 3, 4), torch.tensor([7, 4, 2])
    mask = torch.arange(7)[:, None] < lengths
    full = layer(x) if form == "encoder" else layer(x)[0]
    term = torchreg.Activity(torchreg.L1(), layer, type(layer))
    layer(nn.utils.rnn.pack_padded_sequence(x, lengths) if form == "packed" else x)
    counted = full[mask] if form in ("masked", "packed") else full
    assert_close(term(mask if form == "masked" else None), counted.abs().sum() / 3)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb_size, self.num_heads, self.embedding = 16, 4, nn.Embedding(9, 16)
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        x = x if x.is_floating_point() else self.embedding(x)
        q, k, v = (
            f(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for f in (self.query, self.key, self.value)
        )
        return self.out(((q @ k.mT / math.sqrt(self.emb_size)).softmax(-1) @ v).transpose(1, 2).flatten(2))


@pytest.mark.filterwarnings("ignore:compact has kept")
@pytest.mark.parametrize("example", [torch.ones(1, 1, 16), *torch.tensor([0, 1, 5]).view(3, 1, 1)])
def test_one_token_does_not_hide_attention_s_scale_from_compact(example):
    model = Attention()
    model.out.weight.data[:, :8] = 0
    x = torch.randn(2, 6, 16)
    assert_close(torchreg.compact(model, example_inputs=example, verbose=False)(x), model(x))


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}, {"maximize": True}])
def test_cautious_decay_sees_a_step_that_rounds_away(options):
    ends = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.ones(20, 20, dtype=dtype))
        optimizer = optim.SGD([weight], 0.001, **options)
        torchreg.attach(torchreg.L2(1.0), weight, optimizer, mode="decoupled", cautious=True)
        for _ in range(350):
            weight.grad = (0.1 * torch.randn(20, 20) + 0.03).to(dtype)
            optimizer.step()
        ends.append(weight.float().mean().item())
    assert ends[1] == pytest.approx(ends[0], abs=0.03)
