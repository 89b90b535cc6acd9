"""Carrying a learned mask to another signal size, as the same convolution: each tap keeps its offset."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops.reference import working_dtype
from freqdg.ops.reference.spectrum import hermitian_


def _centred(index: Tensor, length: int, upward: bool) -> Tensor:
    """The offset nearest zero that `index` stands for. One at exactly half the length goes either way."""
    half = (length - upward) // 2
    return (index + half) % length - half


def _move_taps(kernel: Tensor, axis: int, length: int, sides: tuple[int, int] | None = None) -> Tensor:
    """`sides` are the old and new side if the axis is a flattened square grid."""
    index = torch.arange(kernel.shape[axis], device=kernel.device)
    moved = kernel.new_zeros(*kernel.shape[:axis], length, *kernel.shape[axis + 1 :])
    for upward in (False, True):
        if sides:
            across = _centred(index, sides[0], upward)
            offset = _centred((index - across) // sides[0], sides[0], upward) * sides[1] + across
        else:
            offset = _centred(index, len(index), upward)
        moved = moved.index_add(axis, offset % length, kernel / 2)
    return moved


def _spectrum(mask: Tensor) -> Tensor:
    return torch.complex(*mask.to(working_dtype(mask.dtype)).unbind(-1))


def resample_grid(mask: Tensor, axis: int, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """`mask` has the half spectrum of a signal of size `old`, from `axis` on."""
    if tuple(old) == tuple(new):
        return mask
    axes, last = tuple(range(axis, axis + len(old))), tuple(range(-len(old), 0))
    spectrum = hermitian_(_spectrum(mask).movedim(axes, last), old[-1], len(old))
    kernel = torch.fft.irfftn(spectrum, old, last).movedim(last, axes)
    for along, length in zip(axes, new, strict=True):
        kernel = _move_taps(kernel, along, length)
    return torch.view_as_real(torch.fft.rfftn(kernel, dim=axes))


def resample_tokens(mask: Tensor, tokens: int) -> Tensor:
    """`mask` has token frequencies on axis 0. Two square counts are taken for grids."""
    if tokens == len(mask):
        return mask
    sides = math.isqrt(len(mask)), math.isqrt(tokens)
    grids = sides[0] ** 2 == len(mask) and sides[1] ** 2 == tokens
    kernel = _move_taps(torch.fft.ifft(_spectrum(mask), dim=0), 0, tokens, sides if grids else None)
    return torch.view_as_real(torch.fft.fft(kernel, dim=0))
