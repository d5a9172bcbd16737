"""Whole bfloat16 training steps of large models, with and without each hook."""

import statistics
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn

import torchreg

from .cases import STRENGTH
from .timing import ROUNDS, seconds

_STEPS = 8  # as many as hold one refresh or probe


class Setup(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[], Tensor]


def _bert() -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig())


def _decoder() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_key_value_heads": 4,
    }
    return LlamaForCausalLM(LlamaConfig.from_dict(sizes))


LARGE = {
    "resnet50_bf16": Setup(torchvision.models.resnet50, lambda: torch.randn(128, 3, 224, 224)),
    "bert_bf16": Setup(_bert, lambda: torch.randint(30_000, (64, 256))),
    "decoder_bf16": Setup(_decoder, lambda: torch.randint(30_000, (8, 1024))),
}


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16):
        return (
            model(batch).logsumexp(-1).mean()
            if batch.is_floating_point()
            else model(batch, labels=batch).loss
        )


def _hooks(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor
) -> dict[str, Callable[[], AbstractContextManager[object]]]:
    def hook(penalty: torchreg.Penalty, mode: str = "gradient") -> Callable[[], torchreg.Handle]:
        return partial(torchreg.attach, penalty, model, optimizer, mode=mode)

    auto = torchreg.schedules.Auto([batch], _loss)
    return {
        "none": nullcontext,
        "L2": hook(torchreg.L2(STRENGTH)),
        "decoupled L2": hook(torchreg.L2(STRENGTH), "decoupled"),
        "proximal L1": hook(torchreg.L1(STRENGTH**2), "proximal"),
        "L2SP": hook(torchreg.L2SP(STRENGTH, reference=model.state_dict())),
        "GroupLasso": hook(torchreg.GroupLasso(STRENGTH)),
        "SpectralNorm": hook(torchreg.SpectralNorm(STRENGTH)),
        f"SpectralNorm(every={_STEPS})": hook(torchreg.SpectralNorm(STRENGTH, every=_STEPS)),
        "L2 with Auto": partial(torchreg.attach, torchreg.L2(), model, optimizer, schedule=auto),
    }


def large_table(name: str, setup: Setup, device: torch.device) -> None:
    with device:
        model, batch = setup.model(), setup.batch()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def steps() -> None:
        for _ in range(_STEPS):
            optimizer.zero_grad()
            _loss(model, batch).backward()
            optimizer.step()

    print(
        f"\n{name}: AdamW steps on {tuple(batch.shape)}\n\n| Hook | ms per step | Over none |\n|---|---|---|"
    )
    times = {}
    for label, attached in _hooks(model, optimizer, batch).items():
        with warnings.catch_warnings(action="ignore"), attached():
            steps()
            times[label] = statistics.median(seconds(steps, device) for _ in range(ROUNDS)) / _STEPS
        print(f"| {label} | {1e3 * times[label]:.1f} | {times[label] / times['none']:.3f} |", flush=True)
