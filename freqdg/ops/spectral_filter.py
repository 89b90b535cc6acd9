"""FFT, complex mask, inverse FFT."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import COMPLEX, REAL, as_integer, check_matches, check_same_device, check_tensor
from freqdg.ops.flops import fft_flops
from freqdg.ops.record import Layouts, Op
from freqdg.ops.reference import in_working_dtype, working_dtype
from freqdg.ops.registration import register

# Fewer trailing channels than this would leave most lanes idle, so they are moved to the front instead.
_FEWEST_CHANNELS = 8


def _describe(x: Tensor, mask: Tensor) -> Layouts:
    check_tensor("x", x, REAL)
    if x.ndim != 5:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [batch, groups, height, width, channels]")
    _, groups, height, width, channels = x.shape
    check_matches("mask", mask, (groups, height, width // 2 + 1, channels, 2), working_dtype(x.dtype), x.device)
    return [(x.shape, x.dtype)]


def _axes(x: Tensor, dim: Sequence[int]) -> tuple[int, int]:
    """`dim` as negative axes."""
    if not isinstance(dim, (tuple, list)) or len(dim) != 2:
        raise ValueError(f"dim is {dim!r}; it must be a pair of axes")
    first, second = as_integer("dim", dim[0]), as_integer("dim", dim[1])
    if not (-x.ndim <= first < x.ndim and -x.ndim <= second < x.ndim) or (first - second) % x.ndim == 0:
        raise ValueError(f"dim is {dim!r}; it must be two different axes of x, which has shape {list(x.shape)}")
    if x.shape[first] == 0 or x.shape[second] == 0:
        raise ValueError(f"x has shape {list(x.shape)}; its lengths on dim {dim!r} must be at least 1")
    return first % x.ndim - x.ndim, second % x.ndim - x.ndim


def _broadcast(x: Tensor, mask: Tensor, axes: tuple[int, int]) -> tuple[Tensor, list[int]]:
    """x, expanded where the (real-form) mask is larger, and the mask's shape on the same axes."""
    rank = max(x.ndim, mask.ndim - 1)
    shape = [1] * (rank - x.ndim) + list(x.shape)
    mask_shape = [1] * (rank + 1 - mask.ndim) + list(mask.shape)
    for axis in range(-rank, 0):
        size, own = shape[axis] // 2 + 1 if axis == axes[1] else shape[axis], mask_shape[axis - 1]
        if own == size or own == 1:
            continue
        if size != 1 or axis in axes:
            spectrum = [n // 2 + 1 if i - x.ndim == axes[1] else n for i, n in enumerate(x.shape)]
            raise ValueError(
                f"mask has complex shape {list(mask.shape[:-1])}; it must broadcast against {spectrum}, "
                f"the half spectrum of x {list(x.shape)}"
            )
        shape[axis] = own
    return (x if shape == list(x.shape) else x.expand(shape)), mask_shape


def _filter_adjacent(x: Tensor, mask: Tensor, mask_shape: Sequence[int], axis: int) -> Tensor:
    """Filters axes `axis` and `axis + 1`. Leading axes are the batch until the mask starts to vary along them."""
    shared, shape = 0, list(x.shape)
    while shared < axis and mask_shape[shared] == 1:
        shared += 1
    height, width = shape[axis], shape[axis + 1]
    groups, channels = math.prod(shape[shared:axis]), math.prod(shape[axis + 2 :])
    full = [1] * shared + [*shape[shared:axis], height, width // 2 + 1, *shape[axis + 2 :], 2]
    if list(mask_shape) != full:
        mask = mask.expand(full)
    out = _op(
        x.reshape(math.prod(shape[:shared]), groups, height, width, channels),
        mask.reshape(groups, height, width // 2 + 1, channels, 2),
        dispatch.requested(),
    )
    return out.view(*shape)


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1] >= _FEWEST_CHANNELS and x.stride(1) == 1 and x.stride(3) == x.shape[1]


def spectral_filter(x: Tensor, mask: Tensor, dim: Sequence[int] = (-2, -1)) -> Tensor:
    """`irfft2(rfft2(x, dim=dim) * mask, s=<x's sizes on dim>, dim=dim)`, fused, in `x`'s dtype.

    Args:
        x: real, with at least two axes.
        mask: complex, or real with a last axis of 2; it broadcasts against the half spectrum.
        dim: the two axes to transform. The second is the halved one.
    """
    check_tensor("x", x, REAL, least_dims=2)
    check_tensor("mask", mask, REAL + COMPLEX)
    check_same_device("mask", mask, "x", x)
    first, second = _axes(x, dim)
    if mask.is_complex():
        mask = torch.view_as_real(mask.resolve_conj())
    elif mask.ndim == 0 or mask.shape[-1] != 2:
        raise ValueError(f"mask is real with shape {list(mask.shape)}; it must be complex or have a last axis of 2")
    mask = in_working_dtype(mask, x)
    x, mask_shape = _broadcast(x, mask, (first, second))
    if (first, second) == (-2, -1) and _is_channels_last(x):
        mask = mask.reshape(mask_shape).movedim(1, 3).contiguous()
        return _filter_adjacent(x.movedim(1, 3), mask, mask.shape, 1).movedim(3, 1)
    if second == first + 1 and (second == -1 or math.prod(x.shape[second + 1 :]) >= _FEWEST_CHANNELS):
        return _filter_adjacent(x, mask, mask_shape, x.ndim + first)
    x, mask = x.movedim((first, second), (-2, -1)), mask.reshape(mask_shape).movedim((first - 1, second - 1), (-3, -2))
    return _filter_adjacent(x, mask, mask.shape, x.ndim - 2).movedim((-2, -1), (first, second)).contiguous()


def plain(x: Tensor, mask: Tensor, dim: Sequence[int] = (-2, -1)) -> Tensor:
    spectrum = torch.fft.rfft2(x.to(mask.dtype), dim=dim) * torch.view_as_complex(mask)
    return torch.fft.irfft2(spectrum, s=[x.shape[d] for d in dim], dim=dim).to(x.dtype)


def filter_flops(elements: int, plane: int) -> tuple[float, float]:
    return (2 * fft_flops(elements, plane),) * 2


_op = register(
    Op(
        name="spectral_filter",
        module="spectral_filter",
        inputs=("x", "mask"),
        shared=("mask",),
        describe=_describe,
        flops=lambda x, _: filter_flops(x.numel(), x.shape[2] * x.shape[3]),
        function=spectral_filter,
        plain=plain,
        examples=(
            (((16, 196, 384), (196, 193, 2)), {}),
            (((16, 14, 14, 384), (14, 8, 384, 2)), {"dim": (1, 2)}),
            (((8, 3, 224, 224), (224, 113, 2)), {}),
        ),
        follows_tf32=True,
        stand_ins=lambda _: {"dim": (2, 3)},
    )
)
