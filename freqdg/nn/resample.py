"""Carrying a learned mask to another signal size, as the same convolution: each tap keeps its offset."""

import math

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


def resample_grid(mask: Tensor, axis: int, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
    """`mask` has the half spectrum of a signal of size `old` on `axis` and the next."""
    if old == new:
        return mask
    spectrum = hermitian_(_spectrum(mask).movedim((axis, axis + 1), (-2, -1)), old[1])
    kernel = torch.fft.irfft2(spectrum, old).movedim((-2, -1), (axis, axis + 1))
    kernel = _move_taps(_move_taps(kernel, axis, new[0]), axis + 1, new[1])
    return torch.view_as_real(torch.fft.rfft2(kernel, dim=(axis, axis + 1)))


def resample_tokens(mask: Tensor, tokens: int) -> Tensor:
    """`mask` has token frequencies on axis 0. Two square counts are taken for grids."""
    if tokens == len(mask):
        return mask
    sides = math.isqrt(len(mask)), math.isqrt(tokens)
    grids = sides[0] ** 2 == len(mask) and sides[1] ** 2 == tokens
    kernel = _move_taps(torch.fft.ifft(_spectrum(mask), dim=0), 0, tokens, sides if grids else None)
    return torch.view_as_real(torch.fft.fft(kernel, dim=0))
