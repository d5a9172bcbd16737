"""Random layers against the same layers written out as matrices."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support import sigma, written_out
from torchreg import SpectralNorm, lipschitz_bound
from torchreg._core.linalg import bounds
from torchreg._core.linalg.convolution import Convolution

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@st.composite
def layers(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))

    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(axes))

    channels = [groups * draw(st.integers(1, 3)) for _ in range(2)]
    options = {
        "stride": per_axis(1, 3),
        "dilation": per_axis(1, 3 if axes < 3 else 2),
        "padding": per_axis(0, 2),
    }
    kernel, size = per_axis(1, 6 - axes), per_axis(*{1: (6, 40), 2: (5, 11), 3: (3, 5)}[axes])
    if transposed := draw(st.booleans()):
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = tuple(draw(st.integers(0, limit - 1)) for limit in limits)
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
        if draw(st.integers(0, 3)) == 0:
            options |= {"stride": 1, "padding": "same"}
    torch.manual_seed(draw(st.integers(0, 999)))
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")(
        *channels, kernel, groups=groups, **options
    ).double()
    shape = (channels[0], *size)
    try:
        runs = layer(torch.zeros(1, *shape, dtype=torch.float64)).numel() > 0
    except RuntimeError:
        runs = False
    assume(runs)
    return layer, shape


@settings(max_examples=80)
@given(case=layers())
def test_estimate_and_bound_at_a_size(device, case):
    layer, shape = case[0].to(device), case[1]
    truth = sigma(written_out(layer, shape, layer.weight))
    assert truth <= lipschitz_bound(layer, shape) + 1e-14
    estimate = SpectralNorm(squared=False, input_shape=shape)(layer.float()).item()
    assert estimate == pytest.approx(truth, rel=0.01, abs=1e-7)


@settings(max_examples=200)
@given(case=layers())
def test_the_bound_for_large_inputs_is_never_below_the_matrix(device, case):
    layer, shape = case[0].to(device), case[1]
    output = layer(torch.zeros(1, *shape).to(layer.weight))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bounds, "_WRITTEN_OUT", 0)
        bound = bounds.convolution_norm(
            Convolution.of_layer(layer).between(shape, output.shape), layer.weight.detach()
        )
    assert sigma(written_out(layer, shape, layer.weight)) <= bound + 1e-12


def norm_by_aliasing(layer):
    """From the FFT of the dilated kernel. A stride folds frequencies together, so their Gram matrices add."""
    axes = len(layer.stride)
    kernel = layer.weight.detach().cpu().double()
    counts = [
        {1: 512, 2: 60, 3: 24}[axes] * dilation if k > 1 else 1
        for dilation, k in zip(layer.dilation, kernel.shape[2:], strict=True)
    ]
    dilated = torch.zeros(
        *kernel.shape[:2], *(d * (k - 1) + 1 for d, k in zip(layer.dilation, kernel.shape[2:], strict=True))
    )
    dilated[(..., *(slice(None, None, d) for d in layer.dilation))] = kernel
    sizes = [n * s for n, s in zip(counts, layer.stride, strict=True)]
    symbol = torch.fft.fftn(dilated, sizes, list(range(2, 2 + axes))).unflatten(0, (layer.groups, -1))
    symbol = symbol.reshape(
        *symbol.shape[:3], *(n for pair in zip(layer.stride, counts, strict=True) for n in pair)
    )
    symbol = symbol.permute(0, *range(4, 4 + 2 * axes, 2), 1, 2, *range(3, 3 + 2 * axes, 2)).flatten(axes + 2)
    return math.sqrt(torch.linalg.eigvalsh(symbol @ symbol.mH).max() / math.prod(layer.stride))


@settings(max_examples=60)
@given(case=layers())
def test_estimate_on_an_unbounded_input(device, case):
    layer = case[0].to(device, torch.float32)
    assert SpectralNorm(squared=False)(layer).item() == pytest.approx(norm_by_aliasing(layer), rel=0.01)


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"groups": 48}])
def test_wide_layers_on_an_unbounded_input(options, device):
    layer = nn.Conv2d(48, 48, 3, **options).to(device)
    assert SpectralNorm(squared=False)(layer).item() == pytest.approx(norm_by_aliasing(layer), rel=0.005)


def test_the_bound_is_tight_on_a_small_feature_map(device):
    layer = nn.Conv2d(24, 24, 3, padding=1).to(device)
    layer.weight.data += 0.02  # smooth kernels, like trained ones, lose the most at the border
    truth = sigma(written_out(layer, (24, 7, 7), layer.weight))
    assert truth <= lipschitz_bound(layer, (24, 7, 7)) <= 1.02 * truth


def circular_norm(layer, size):
    spectrum = torch.fft.fft2(layer.weight.detach().cpu().double(), (size, size)).permute(2, 3, 0, 1)
    return torch.linalg.matrix_norm(spectrum, 2).max().item()


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize(("noise", "scale"), [(1, 1), (0, 1), (1e-7, 1), (1e-4, 1), (1, 1e-30), (1, 1e30)])
@pytest.mark.parametrize("kernel", [3, 5])
def test_float32_rules_out_no_peak(kernel, noise, scale, precision, device, request):
    """Near the identity, the frequencies differ by less than float32 can tell."""
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    layer = nn.Conv2d(24, 24, kernel, padding="same", padding_mode="circular", bias=False).to(device).double()
    layer.weight.data = scale * (nn.init.dirac_(torch.empty_like(layer.weight)) + noise * layer.weight.data)
    assert lipschitz_bound(layer, (24, 9, 9)) == pytest.approx(circular_norm(layer, 9), rel=1e-11, abs=0)
    assert torch.get_float32_matmul_precision() == precision
