"""Penalties on activations and logits, beside the hand-written terms."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import torchreg

from .timing import extra_bytes, ratios

_STRENGTH = 1e-4
_LOGITS = (8, 512, 32_000)


def _autoencoder(device: torch.device) -> None:
    model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)).to(device)
    watched = nn.Sequential(model[0], nn.ReLU(), model[2])
    term, inputs = (
        torchreg.Activity(torchreg.L1(_STRENGTH), watched, "1"),
        torch.randn(256, 512, device=device),
    )

    def ours() -> None:
        (nn.functional.mse_loss(watched(inputs), inputs) + term()).backward()

    def by_hand() -> None:
        hidden = model[1](model[0](inputs))
        (nn.functional.mse_loss(model[2](hidden), inputs) + _STRENGTH * hidden.abs().sum(1).mean()).backward()

    ratio = ratios({"ours": ours}, by_hand, lambda: None, device, 5)[0]["ours"]
    inputs = inputs[:4]

    def steps(count: int) -> None:
        for _ in range(count):
            ours()

    peaks = [extra_bytes(partial(steps, count), device) / 1e6 for count in (10, 1000)]
    print(f"\nA step with Activity(L1) takes {ratio:.2f} times one with the hand-written term.")
    print(f"On 4 examples it peaks at {peaks[0]:.2f} MB over 10 steps, and at {peaks[1]:.2f} MB over 1,000.")


def _z_loss(device: torch.device) -> None:
    logits, head = torch.randn(_LOGITS, device=device, requires_grad=True), nn.Sequential(nn.Identity())
    term = torchreg.Activity(torchreg.ZLoss(_STRENGTH), head, "0", per="token")

    def ours() -> Tensor:
        head(logits)
        return term()

    def by_hand() -> Tensor:
        return _STRENGTH * logits.logsumexp(-1).square().mean()

    def with_gradient(way: Callable[[], Tensor]) -> None:
        torch.autograd.grad(way(), logits)

    peaks = [extra_bytes(partial(with_gradient, way), device) for way in (ours, by_hand)]
    print(f"ZLoss on {_LOGITS} peaks at {peaks[0] / 1e6:,.0f} MB, and by hand at {peaks[1] / 1e6:,.0f} MB.")


def outputs_table(device: torch.device) -> None:
    _autoencoder(device)
    _z_loss(device)
