"""FFT, complex mask, inverse FFT. A sequence is a plane of one row, and a volume has an op of its own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import COMPLEX, REAL, check_matches, check_same_device, check_tensor
from freqdg.ops.flops import fft_flops
from freqdg.ops.masks import Axes, as_integers, as_pairs, broadcast, half_spectrum, negative_axes, on_all_modes
from freqdg.ops.plan import keeps_plans
from freqdg.ops.record import Case, Layouts, Op, Shapes
from freqdg.ops.reference import in_working_dtype, working_dtype
from freqdg.ops.registration import register
from freqdg.symbolic import fx_leaf

# Fewer trailing channels than this would leave most lanes idle, so they are moved to the front instead.
_FEWEST_CHANNELS = 8


def _describe(x: Tensor, mask: Tensor, names: tuple[str, ...] = ("height", "width")) -> Layouts:
    check_tensor("x", x, REAL)
    if x.ndim != 3 + len(names):
        raise ValueError(f"x has shape {list(x.shape)}; it must be [batch, groups, {', '.join(names)}, channels]")
    _, *others, width, channels = x.shape
    check_matches("mask", mask, (*others, width // 2 + 1, channels, 2), working_dtype(x.dtype), x.device)
    return [(x.shape, x.dtype)]


def _filter_adjacent(x: Tensor, mask: Tensor, mask_shape: Sequence[int], axis: int, count: int) -> Tensor:
    """Filters `count` axes from `axis` on. Leading axes are the batch until the mask starts to vary along them."""
    shared, shape = 0, list(x.shape)
    while shared < axis and mask_shape[shared] == 1:
        shared += 1
    sizes, trailing = shape[axis : axis + count], shape[axis + count :]
    groups, channels, half = math.prod(shape[shared:axis]), math.prod(trailing), half_spectrum(sizes)
    full, row = [1] * shared + [*shape[shared:axis], *half, *trailing, 2], [1] * (count == 1)
    if list(mask_shape) != full:
        mask = mask.expand(full).contiguous()
    shapes = (math.prod(shape[:shared]), groups, *row, *sizes, channels), (groups, *row, *half, channels, 2)
    return (_volumes if count == 3 else _planes)(x.contiguous(), mask, dispatch.requested(), shapes=shapes)


def _is_channels_last(x: Tensor, count: int) -> bool:
    return x.ndim == count + 2 and x.shape[1] >= _FEWEST_CHANNELS and x.stride(1) == 1 and x.stride(-1) == x.shape[1]


@fx_leaf
@keeps_plans
def spectral_filter(
    x: Tensor, mask: Tensor, dim: Axes = (-2, -1), *, gain: bool = False, modes: Axes | None = None
) -> Tensor:
    """`irfftn(rfftn(x, dim=dim) * mask, s=<x's sizes on dim>, dim=dim)`, fused, in `x`'s dtype.

    Args:
        x: real.
        mask: complex, or real with a last axis of 2; it broadcasts against the half spectrum.
        dim: one to three axes to transform. The last is the halved one.
        gain: the mask is a real factor for each frequency, with no last axis of 2.
        modes: the mask's length on each of `dim`. It then holds the lowest frequencies, and the others are removed.
    """
    check_tensor("x", x, REAL, least_dims=len(dim) if isinstance(dim, (tuple, list)) and len(dim) < 4 else 1)
    check_tensor("mask", mask, REAL + COMPLEX)
    check_same_device("mask", mask, "x", x)
    axes, mask = negative_axes(x, dim), in_working_dtype(as_pairs(mask, gain), x)
    mask = mask if modes is None else on_all_modes(mask, x, axes, modes)
    (x, mask_shape), count = broadcast(x, mask, axes), len(axes)
    last = tuple(range(-count, 0))
    if axes == last and _is_channels_last(x, count):
        mask = mask.reshape(mask_shape).movedim(1, -2).contiguous()
        return _filter_adjacent(x.movedim(1, -1), mask, mask.shape, 1, count).movedim(-1, 1)
    adjacent = axes == tuple(range(axes[0], axes[0] + count))
    if axes == last or (adjacent and math.prod(x.shape[axes[-1] + 1 :]) >= _FEWEST_CHANNELS):
        return _filter_adjacent(x, mask, mask_shape, x.ndim + axes[0], count)
    mask = mask.reshape(mask_shape).movedim([axis - 1 for axis in axes], [axis - 1 for axis in last])
    out = _filter_adjacent(x.movedim(axes, last), mask, mask.shape, x.ndim - count, count)
    return out.movedim(last, axes).contiguous()


def plain(x: Tensor, mask: Tensor, dim: Axes = (-2, -1), gain: bool = False, modes: Axes | None = None) -> Tensor:
    axes = negative_axes(x, dim)
    spectrum, factors = torch.fft.rfftn(x.to(mask.dtype), dim=axes), mask if gain else torch.view_as_complex(mask)
    if modes is None:
        spectrum = spectrum * factors
    else:  # as neural operators do: each corner is multiplied, into a spectrum of zeros
        corners: list[list[slice]] = [[slice(None)] * x.ndim]
        for axis, count in zip(axes, as_integers("modes", modes), strict=True):
            ends = [slice((count + 1) // 2), *[slice(-(count // 2), None)] * (count > 1)]
            runs = [slice(count)] if axis == axes[-1] else ends
            corners = [
                [*corner[: x.ndim + axis], run, *corner[x.ndim + axis + 1 :]] for corner in corners for run in runs
            ]
        spectrum, whole = torch.zeros_like(spectrum), spectrum
        for corner in map(tuple, corners):
            spectrum[corner] = whole[corner] * factors[corner[x.ndim - factors.ndim :]]
    return torch.fft.irfftn(spectrum, s=[x.shape[axis] for axis in axes], dim=axes).to(x.dtype)


def filter_flops(elements: int, plane: int) -> tuple[float, float]:
    return (2 * fft_flops(elements, plane),) * 2


def call_on(
    shape: tuple[int, ...], dim: Axes = (-2, -1), gain: bool = False, modes: Axes | None = None, shared: bool = False
) -> tuple[Shapes, dict[str, Any]]:
    """The mask varies along every axis but the batch, or if it is `shared`, along `dim` alone."""
    axes = negative_axes(torch.empty(shape, device="meta"), dim)
    mask = [1 if shared or index == 0 else size for index, size in enumerate(shape)]
    lengths = half_spectrum([shape[axis] for axis in axes]) if modes is None else as_integers("modes", modes)
    for axis, length in zip(axes, lengths, strict=False):
        mask[axis] = length
    first = min(len(shape) + min(axes), len(shape) if shared else 1)
    return (shape, (*mask[first:], *[2] * (not gain))), {"dim": dim, "gain": gain, "modes": modes}


def _note(case: Case) -> str:
    dim = as_integers("dim", case.options.get("dim", (-2, -1)))
    along = f", dim {' '.join(map(str, dim))}" * (len(dim) != 2)
    return along + "".join(f", {name}" for name in ("gain", "modes") if case.options.get(name))


_PLANES = Op(
    name="spectral_filter",
    module="spectral_filter",
    inputs=("x", "mask"),
    shared=("mask",),
    describe=_describe,
    flops=lambda x, _: filter_flops(x.numel(), math.prod(x.shape[2:-1])),
    function=spectral_filter,
    plain=plain,
    examples=(
        (((16, 196, 384), (196, 193, 2)), {}),
        (((16, 14, 14, 384), (14, 8, 384, 2)), {"dim": (1, 2)}),
        (((8, 3, 224, 224), (224, 113, 2)), {}),
        (((256, 50, 64), (26, 64, 2)), {"dim": 1}),
    ),
    call_on=call_on,
    follows_tf32=True,
    note=_note,
    stand_ins=lambda shapes: {"dim": tuple(range(2, len(shapes[0]) - 1))},
)
_planes = register(_PLANES)
_volumes = register(
    replace(
        _PLANES,
        name="volume_filter",
        module="volume_filter",
        describe=partial(_describe, names=("depth", "height", "width")),
        examples=((((2, 8, 16, 56, 56), (8, 16, 56, 29, 2)), {"dim": (2, 3, 4)}),),
        call_on=partial(call_on, dim=(-3, -2, -1)),
    )
)
