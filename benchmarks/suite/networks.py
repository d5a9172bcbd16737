"""The suite's models."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from .data import ALPHABET, CONTEXT, ENCODER, LIBRARIES


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def dense(features: int, outputs: int, width: int = 128, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    return mlp(features, width, width, outputs, activation=activation)


def batchnorm_cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), mlp(32 * 3 * 3, 128, 10))


def batchnorm_mlp(features: int, outputs: int, width: int = 48) -> nn.Module:
    layers = [(nn.Linear(size, width), nn.BatchNorm1d(width), nn.ReLU()) for size in (features, width)]
    return nn.Sequential(*layers[0], *layers[1], nn.Linear(width, outputs))


def plain_cnn() -> nn.Module:
    blocks = [(nn.Conv2d(*sizes, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()) for sizes in ((1, 8), (8, 16))]
    return nn.Sequential(*blocks[0], *blocks[1], mlp(16 * 7 * 7, 64, 10))


class CharacterModel(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(ALPHABET, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, ALPHABET))

    def forward(self, codes: Tensor) -> Tensor:
        hidden = self.characters(codes) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, codes.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


def pretrained() -> nn.Module:
    """The first two stages of timm's ResNet-18, trained on ImageNet, under a new head."""
    import timm

    with torch.random.fork_rng([]):
        resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1)
    stages = list(resnet.children())[:6]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class SentenceClassifier(nn.Module):
    """The first two layers of a pretrained MiniLM, over its frozen embeddings."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        with torch.random.fork_rng([]):
            self.encoder = AutoModel.from_pretrained(ENCODER, num_hidden_layers=2, add_pooling_layer=False)
        self.encoder.train().embeddings.requires_grad_(False)
        self.head = nn.Linear(self.encoder.config.hidden_size, len(LIBRARIES))

    def forward(self, ids: Tensor) -> Tensor:
        is_token = ids != 0
        hidden = self.encoder(ids, attention_mask=is_token).last_hidden_state
        return self.head((hidden * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True))
