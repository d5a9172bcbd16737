"""A convolution as a linear map: its geometry, and its symbol in the frequency domain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

_FORWARD = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


@dataclass(frozen=True)
class Convolution:
    """Everything about a convolution but its weights. `size` is the input's, or None for an unbounded one."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    groups: int = 1
    padding_mode: str = "zeros"
    transposed: bool = False
    size: tuple[int, ...] | None = None
    output_size: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls,
        kernel: Sequence[int],
        stride: Sequence[int] = (1,),
        dilation: Sequence[int] = (1,),
        padding: Sequence[int] | str = (0,),
        **rest: Any,
    ) -> Self:
        """From arguments as `F.conv2d` takes them."""

        def per_axis(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(values) * (len(kernel) // len(values))

        if isinstance(padding, str):
            axes = zip(kernel, per_axis(dilation), strict=True)
            reach = [d * (k - 1) if padding == "same" else 0 for k, d in axes]
            sides = tuple((total // 2, total - total // 2) for total in reach)
        else:
            sides = tuple((p, p) for p in per_axis(padding))
        return cls(tuple(kernel), per_axis(stride), per_axis(dilation), sides, **rest)

    @classmethod
    def of_layer(cls, layer: Any) -> Self:
        options = {name: getattr(layer, name) for name in ("groups", "padding_mode", "transposed")}
        return cls.of(layer.kernel_size, layer.stride, layer.dilation, layer.padding, **options)

    def between(self, input_shape: Sequence[int], output_shape: Sequence[int]) -> Self:
        axes = len(self.kernel)
        return replace(self, size=tuple(input_shape[-axes:]), output_size=tuple(output_shape[-axes:]))

    @property
    def spans(self) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]

    @property
    def phases(self) -> list[int]:
        """The stride that is left once the lattice which dilation also skips is taken out."""
        return [s // math.gcd(s, d) for s, d in zip(self.stride, self.dilation, strict=True)]

    @property
    def taps(self) -> list[int]:
        """The kernel's size within one stride phase."""
        return [math.ceil(k / s) for k, s in zip(self.kernel, self.phases, strict=True)]

    def input_shape(self, weight: Tensor) -> tuple[int, ...]:
        assert self.size is not None
        return (weight.shape[0] if self.transposed else weight.shape[1] * self.groups, *self.size)

    def pad(self, x: Tensor) -> Tensor:
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.pad(x, [side for sides in reversed(self.padding) for side in sides], mode=mode)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        axes = len(self.kernel)
        if not self.transposed:
            return _FORWARD[axes](self.pad(x), weight, None, self.stride, 0, self.dilation, self.groups)
        assert self.output_size is not None
        full = _TRANSPOSED[axes](x, weight, None, self.stride, 0, 0, self.groups, self.dilation)
        crop = [
            (-before, wanted + before - have)
            for (before, _), wanted, have in zip(self.padding, self.output_size, full.shape[2:], strict=True)
        ]
        return F.pad(full, [side for sides in reversed(crop) for side in sides])

    def polyphase(self, weight: Tensor) -> Tensor:
        """The stride-1 kernel of the same norm, as (groups, rows, columns, taps) with rows ≤ columns.

        Each stride phase becomes an input channel of its own. Transposing a convolution keeps its norm,
        and dilation only rescales the frequencies.
        """
        if weight.is_complex():
            raise ValueError(
                'The operator norm of a complex convolution is not supported. Use conv="reshape".'
            )
        axes = len(self.kernel)
        if max(self.phases) > 1:
            pairs = list(zip(self.taps, self.phases, strict=True))
            missing = [taps * phases - k for (taps, phases), k in zip(pairs, self.kernel, strict=True)]
            weight = F.pad(weight, [side for count in reversed(missing) for side in (0, count)])
            weight = weight.reshape(*weight.shape[:2], *(n for pair in pairs for n in pair))
            weight = weight.permute(0, 1, *range(3, 2 + 2 * axes, 2), *range(2, 2 + 2 * axes, 2))
        kernel = weight.reshape(self.groups, weight.shape[0] // self.groups, -1, math.prod(self.taps))
        return kernel if kernel.shape[1] <= kernel.shape[2] else kernel.transpose(1, 2).contiguous()

    def from_polyphase(self, kernel: Tensor, shape: torch.Size) -> Tensor:
        """The adjoint of `polyphase`, as a view where it can be."""
        axes = len(self.kernel)
        is_flipped = shape[0] // self.groups > shape[1] * math.prod(self.phases)
        weight = kernel.transpose(1, 2) if is_flipped else kernel
        weight = weight.reshape(*shape[:2], *self.phases, *self.taps)
        weight = weight.permute(0, 1, *(2 + axis + offset for axis in range(axes) for offset in (axes, 0)))
        weight = weight.reshape(*shape[:2], *(t * p for t, p in zip(self.taps, self.phases, strict=True)))
        for axis, size in enumerate(self.kernel):
            weight = weight.narrow(2 + axis, 0, size)
        return weight


def lattice(axes: Sequence[Tensor]) -> Tensor:
    """Every combination of the axes' values, one per row."""
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))


def tap_positions(taps: Sequence[int]) -> Tensor:
    return lattice([torch.arange(count, dtype=torch.float64) - (count - 1) / 2 for count in taps])


def frequency_grid(counts: Sequence[int], offset: float = 0.0) -> Tensor:
    """The frequencies 2π(j + offset)/count. Of each pair ±ω, whose norms are equal, only one is kept."""
    index = lattice([torch.arange(count) for count in counts])
    sizes = torch.tensor(counts)
    place_values = sizes.flip(0).cumprod(0).flip(0) // sizes
    mirrored = ((-index - round(2 * offset)) % sizes * place_values).sum(1)
    kept = index[torch.arange(len(index)) <= mirrored]
    return 2 * math.pi * (kept.double() + offset) / sizes
