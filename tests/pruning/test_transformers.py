"""Heads and feed-forward units go, and the smaller model is saved, loaded and used."""

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn
from torch.testing import assert_close

import torchreg
from tests.pruning.transformers_zoo import build, inputs
from torchreg import ChannelLasso, compact, load_compact
from torchreg.schedules import TargetSparsity

pytestmark = pytest.mark.filterwarnings("ignore:ChannelLasso can remove", "error:compact has kept")


def output(model, batch):
    return found if isinstance(found := model(**batch), torch.Tensor) else found[0]


def pruned(name, fraction, attention="sdpa", **options):
    model, batch = build(name, attention), inputs(name)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    penalty, target = (
        ChannelLasso(example_inputs=batch, **options),
        TargetSparsity(fraction, hold=True, steps=2),
    )
    handle = torchreg.attach(penalty, model, optimizer, mode="proximal", schedule=target)
    for _ in range(3):
        optimizer.zero_grad()
        output(model, batch).sin().mean().backward()
        optimizer.step()
    assert handle.strength == 0
    return model, compact(model, example_inputs=batch, verbose=False)


def block_weights(model):
    """A dense layer's MACs per token are its weights."""
    return sum(
        p.numel()
        for name, p in model.named_parameters()
        if p.ndim == 2 and any(map(str.isdigit, name.split(".")))
    )


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        *((name, "sdpa") for name in ("bert", "distilbert", "gpt2", "llama", "qwen3", "neox", "vit", "timm")),
        ("gpt2", "eager"),
        ("llama", "eager"),
    ],
)
def test_most_of_the_blocks_go_and_the_copy_loads(name, attention, tmp_path):
    model, smaller = pruned(name, {"qwen3": 0.6, "bert": 0.79}.get(name, 0.75), attention, count="macs")
    assert block_weights(smaller) <= (0.25 if name in ("bert", "gpt2", "llama") else 0.4) * block_weights(
        model
    )
    save_model(smaller, tmp_path / "model.safetensors")
    loaded, longer = (
        load_compact(build(name, attention), load_file(tmp_path / "model.safetensors")),
        inputs(name, 11),
    )
    assert_close(output(smaller, longer), output(model, longer), atol=1e-4, rtol=0)
    assert_close(output(loaded, longer), output(smaller, longer), atol=0, rtol=0)
    if model.can_generate() if hasattr(model, "can_generate") else False:
        prompt, options = longer["input_ids"][1:], {"max_new_tokens": 5, "pad_token_id": 0}
        assert loaded.generate(prompt, use_cache=True, **options).equal(
            model.generate(prompt, use_cache=False, **options)
        )


def test_a_head_is_dead_once_nothing_reads_it():
    model = build("gpt2")
    model.transformer.h[1].attn.c_proj.weight.data[8:16] = 0
    smaller = compact(model, example_inputs=inputs("gpt2"), verbose=False)
    assert [block.attn.num_heads for block in smaller.transformer.h] == [4, 3]


def test_widths_are_multiples():
    _, smaller = pruned("bert", 0.4, count="macs", multiple=16)
    widths = [layer.out_features for layer in smaller.modules() if isinstance(layer, nn.Linear)]
    assert all(width % 16 == 0 for width in widths) and 16 in widths


def test_what_cannot_be_narrowed_is_named_with_the_share_that_can():
    model = build("phi3")
    with pytest.warns(
        UserWarning, match=r"up to \d+% of the MACs.*qkv_proj' stay: Phi3Attention does not run"
    ):
        torchreg.attach(
            ChannelLasso(example_inputs=inputs("phi3")), model, torch.optim.SGD(model.parameters())
        )
    model, smaller = pruned("phi3", 0.5)
    assert sum(layer.mlp.gate_up_proj.out_features for layer in smaller.model.layers) == 96


def test_another_model_s_state_is_refused_before_anything_changes():
    _, smaller = pruned("bert", 0.5)
    state, model = smaller.state_dict(), build("bert")
    del state["pooler.dense.bias"]
    with pytest.raises(ValueError, match=r"lacks 'pooler\.dense\.bias'"):
        load_compact(model, state)
    assert_close(model.state_dict(), build("bert").state_dict())
    with pytest.raises(ValueError, match="either input_shape"):
        compact(model)
