"""Tiny transformers, as their libraries build them."""

import timm
import torch
import transformers

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": 0}
CONFIGS = {
    "bert": lambda: transformers.BertConfig(**SIZES, intermediate_size=48),
    "distilbert": lambda: transformers.DistilBertConfig(
        vocab_size=50, dim=32, n_layers=1, n_heads=4, hidden_dim=48
    ),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, n_positions=32),
    "llama": lambda: transformers.LlamaConfig(**GATED | {"num_attention_heads": 8, "num_key_value_heads": 4}),
    "qwen3": lambda: transformers.Qwen3Config(**GATED, head_dim=8),
    "neox": lambda: transformers.GPTNeoXConfig(**SIZES, intermediate_size=48),
    "phi3": lambda: transformers.Phi3Config(**GATED),
    "vit": lambda: transformers.ViTConfig(**SIZES, intermediate_size=48, image_size=8, patch_size=4),
}


def build(name, attention="sdpa"):
    torch.manual_seed(0)
    if name == "timm":
        return timm.models.VisionTransformer(8, 4, num_classes=3, embed_dim=32, depth=2, num_heads=4).eval()
    is_decoder = name not in ("bert", "distilbert", "vit")
    kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    model = kind.from_config(CONFIGS[name](), attn_implementation=attention)
    for parameter in model.parameters():  # or every layer would be nearly silent
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def inputs(name, length=6):
    if name in ("timm", "vit"):
        return {"x" if name == "timm" else "pixel_values": torch.randn(2, 3, 8, 8)}
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(1, 50, (2, length)), "attention_mask": mask}
