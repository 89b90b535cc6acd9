"""The fused filter on tensor cores. x is [batch, groups, height, width, channels].

The real transform runs down the height, so the spectrum is [height // 2 + 1, width] and the mask is extended by
symmetry as it is read. A program keeps its part of the mask, and of the mask's gradient, in registers while it
loops over samples.

A grid of up to 15 x 16 is one kernel. Anything larger takes the three passes of passes.py.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, divide, dot, on_device_of, split, store
from .definitions import precision_for
from .dft import complex_table, conjugate, is_own_mirror, mirror, multiply, real_table, transform
from .launching import Launcher
from .passes import (
    Passes,
    beyond_limits,
    factor_block,
    line_layout,
    line_spectrum,
    line_tables,
    plane_stride,
    store_line,
)

Shape = Sequence[int]  # x's
Sums = tuple[
    Tensor | None, int, int
]  # for the mask's gradient, their pieces, and what the tables divided a spectrum by


@triton.jit
def _mask_at(
    mask: tl.tensor, h: tl.tensor, w: tl.tensor, c: tl.tensor, inside: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, GAIN: tl.constexpr, CONJUGATE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The mask at frequency (h, w), with what the tables leave out of the inverse transform's weight."""
    HALF: tl.constexpr = W // 2 + 1
    direct, mirrored = inside & (w < HALF), inside & (mirror(w, W) < HALF)  # both hold for DC and Nyquist
    at = mask + ((h * HALF + w) * C + c) * 2
    opposite = mask + ((mirror(h, H) * HALF + mirror(w, W)) * C + c) * 2
    weight = tl.where(direct & mirrored, 0.5 * GAIN, GAIN) * tl.where(is_own_mirror(h, H), 1.0, 2.0)
    re = tl.load(at, direct, 0.0) + tl.load(opposite, mirrored, 0.0)
    im = tl.load(at + 1, direct, 0.0) - tl.load(opposite + 1, mirrored, 0.0)
    return re * weight, im * (-weight if CONJUGATE else weight)


@triton.jit
def _correlate(total: tl.tensor, grad_spectrum: tl.tensor, spectrum: tl.tensor) -> tl.tensor:
    re, im = tl.split(spectrum)
    return total + multiply(grad_spectrum, re, -im)


@triton.jit
def _store_sums(sums: tl.tensor, at: tl.tensor, total: tl.tensor, inside: tl.tensor) -> None:
    re, im = tl.split(total)
    tl.store(sums + 2 * at, re, inside)
    tl.store(sums + 2 * at + 1, im, inside)


@triton.jit
def _grid_spectrum(
    pointers: tl.tensor, inside: tl.tensor, height_table: tl.tensor, width_table: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """[channels, width, 16] to [channels, 8, width, 2]"""
    x = tl.load(pointers, inside, 0.0)
    columns = dot(tl.reshape(x, (x.shape[0] * x.shape[1], 16)), height_table, None, PRECISION)
    return transform(
        tl.permute(tl.reshape(columns, (x.shape[0], x.shape[1], 8, 2)), 0, 2, 1, 3), width_table, PRECISION
    )


@Launcher
@triton.jit(do_not_specialize=["batch", "steps"])
def _filter_grid(
    source: tl.tensor, x: tl.tensor, mask: tl.tensor, out: tl.tensor, sums: tl.tensor,
    batch: tl.tensor, groups: tl.tensor, steps: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, STRIDE: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr, CONJUGATE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program filters BLOCK_C channels of `steps` samples. The height is padded to 16, the least depth of a
    product, and its 8 frequencies fill 16 columns again. `out` or `sums` may be None."""
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    program = tl.program_id(0)
    group, piece = (program // BLOCKS % groups).to(tl.int64), (program // BLOCKS // groups).to(tl.int64)
    c = (program % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C))[:, None, None]
    row, column = tl.arange(0, 16)[None, None, :], tl.arange(0, BLOCK_W)[None, :, None]
    offsets, inside = (row * W + column) * C + c, (row < H) & (column < W) & (c < C)
    h, w = tl.arange(0, 8)[None, :, None], tl.arange(0, BLOCK_W)[None, None, :]
    in_spectrum = (h <= H // 2) & (w < W) & (c < C)

    height_table = real_table(tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :], H, 16)
    width_table = complex_table(W, BLOCK_W)
    if out is not None:
        mask += group * (H * (W // 2 + 1) * C * 2)
        mask_re, mask_im = _mask_at(mask, h, w, c, in_spectrum, H, W, C, 16 * BLOCK_W / (H * W), CONJUGATE)
    total = tl.zeros((BLOCK_C, 8, BLOCK_W, 2), tl.float32)
    for sample in range(piece * steps, tl.minimum(piece * steps + steps, batch)):
        start = (sample * groups + group) * STRIDE
        spectrum = _grid_spectrum(source + start + offsets, inside, height_table, width_table, PRECISION)
        if sums is not None:
            other = _grid_spectrum(x + start + offsets, inside, height_table, width_table, PRECISION)
            total = _correlate(total, spectrum, other)
        if out is not None:
            rows = conjugate(transform(conjugate(multiply(spectrum, mask_re, mask_im)), width_table, PRECISION))
            columns = tl.reshape(tl.permute(rows, 0, 2, 1, 3), (BLOCK_C * BLOCK_W, 16))
            result = dot(columns, tl.trans(height_table), None, PRECISION) * (16 * BLOCK_W)
            store(out + start + offsets, tl.reshape(result, (BLOCK_C, BLOCK_W, 16)), inside)
    if sums is not None:
        _store_sums(
            sums + (piece * groups + group) * ((H // 2 + 1) * W * C * 2), (h * W + w) * C + c, total, in_spectrum
        )


@Launcher
@triton.jit(do_not_specialize=["batch", "steps"])
def _width_pass(
    source: tl.tensor, x: tl.tensor, mask: tl.tensor, sums: tl.tensor,
    batch: tl.tensor, groups: tl.tensor, steps: tl.tensor,
    H: tl.constexpr, C: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    BLOCK_1: tl.constexpr, BLOCK_2: tl.constexpr, LINES: tl.constexpr,
    GAIN: tl.constexpr, CONJUGATE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program filters LINES lines of `steps` samples, in place. A line is one height frequency of one channel,
    in planes of [H // 2 + 1, 2, N1 N2, C]. `mask` or `sums` may be None."""
    W: tl.constexpr = N1 * N2
    PLANE: tl.constexpr = (H // 2 + 1) * 2 * W * C
    BLOCKS: tl.constexpr = ((H // 2 + 1) * C + LINES - 1) // LINES
    program = tl.program_id(0)
    group, piece = (program // BLOCKS % groups).to(tl.int64), (program // BLOCKS // groups).to(tl.int64)
    line = (program % BLOCKS * LINES + tl.arange(0, LINES))[:, None, None]
    h, c = divide(line, C)
    offsets, inside, w, in_spectrum = line_layout(h, c, H, C, N1, N2, BLOCK_1, BLOCK_2)
    first_table, second_table, twiddle_re, twiddle_im = line_tables(N1, N2, BLOCK_1, BLOCK_2)
    if mask is not None:
        mask += group * (H * (W // 2 + 1) * C * 2)
        mask_re, mask_im = _mask_at(mask, h, w, c, in_spectrum, H, W, C, GAIN, CONJUGATE)
    total = tl.zeros((LINES, w.shape[1], w.shape[2], 2), tl.float32)
    for sample in range(piece * steps, tl.minimum(piece * steps + steps, batch)):
        start = (sample * groups + group) * PLANE
        at = source + start + offsets
        spectrum = line_spectrum(at, inside, first_table, second_table, twiddle_re, twiddle_im, W * C, PRECISION)
        if sums is not None:
            at_x = x + start + offsets
            other = line_spectrum(at_x, inside, first_table, second_table, twiddle_re, twiddle_im, W * C, PRECISION)
            total = _correlate(total, spectrum, other)
        if mask is not None:
            result = multiply(spectrum, mask_re, mask_im)
            store_line(at, result, inside, first_table, second_table, twiddle_re, twiddle_im, W * C, PRECISION)
    if sums is not None:
        _store_sums(sums + (piece * groups + group) * PLANE, (h * W + w) * C + c, total, in_spectrum)


@Launcher
@triton.jit(do_not_specialize=["pieces"])
def _fold_mask_grad(
    sums: tl.tensor, mask_grad: tl.tensor, groups: tl.tensor, pieces: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, GAIN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds up BLOCK entries of the mask's gradient, in a fixed order, from the pieces' half spectra."""
    HALF: tl.constexpr = W // 2 + 1
    SIZE: tl.constexpr = H * HALF * C * 2
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    group = (tl.program_id(0) // BLOCKS).to(tl.int64)
    index = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    frequency, rest = divide(index, C * 2)
    h, w = divide(frequency, HALF)
    mirrored = h > H // 2
    at = tl.where(mirrored, (H - h) * W + mirror(w, W), h * W + w) * (C * 2) + rest
    total = tl.zeros((BLOCK,), tl.float32)
    for piece in range(pieces):
        total += tl.load(sums + (piece * groups + group) * ((H // 2 + 1) * W * C * 2) + at, index < SIZE, 0.0)
    weight = tl.where(is_own_mirror(w, W), GAIN, 2 * GAIN) * tl.where(mirrored & (rest % 2 == 1), -1.0, 1.0)
    tl.store(mask_grad + group * SIZE + index, total * weight, index < SIZE)


def declines(x: Tensor, mask: Tensor) -> str | None:
    return beyond_limits(*x.shape[2:])


def _is_small(shape: Shape) -> bool:
    return shape[2] <= 15 and shape[3] <= 16 and shape[4] > 1


def may_win(x: Tensor, mask: Tensor) -> bool:
    """Where it is one kernel, and in half precision on a height that CUDA would sum: with a prime factor above 13."""
    height = x.shape[2]
    return _is_small(x.shape) or (x.dtype != torch.float32 and pow(2 * 3 * 5 * 7 * 11 * 13, 10, height) != 0)


def _one_kernel(
    shape: Shape, source: Tensor, x: Tensor | None, mask: Tensor | None, out: Tensor | None, conjugate: bool
) -> Sums:
    batch, groups, height, width, channels = shape
    block_w, block_c = factor_block(width), 32 // source.element_size()  # a sector of memory
    programs = groups * cdiv(channels, block_c)
    pieces, steps = split(batch, programs)
    sums, stride = _new_sums(shape, x, pieces), plane_stride(source, height * width * channels)
    _filter_grid[(programs * pieces,)](
        source, x, mask, out, sums, batch, groups, steps, height, width, channels, stride, block_w, block_c,
        conjugate, precision_for(source.dtype), num_stages=2,
    )  # fmt: skip
    return sums, pieces, 16 * block_w


def _three_passes(
    shape: Shape, source: Tensor, x: Tensor | None, mask: Tensor | None, out: Tensor | None, conjugate: bool
) -> Sums:
    batch, groups, height, width, channels = shape
    passes = Passes(source, height, width, channels, precision_for(source.dtype))
    programs = groups * passes.line_blocks
    pieces, steps = split(batch, programs)
    planes, sums = passes.down(source), _new_sums(shape, x, pieces)
    _width_pass[(programs * pieces,)](
        planes, None if x is None else passes.down(x), mask, sums, batch, groups, steps, height, channels,
        *passes.tile, passes.scale / (height * width), conjugate, passes.precision,
        num_warps=passes.warps, num_stages=1,
    )  # fmt: skip
    if out is not None:
        passes.up(planes, out)
    return sums, pieces, passes.scale


def _new_sums(shape: Shape, x: Tensor | None, pieces: int) -> Tensor | None:
    _, groups, height, width, channels = shape
    return (
        None
        if x is None
        else x.new_empty(pieces * groups * (height // 2 + 1) * width * channels * 2, dtype=torch.float32)
    )


def _forward(shape: Shape, x: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x) if out is None else out
    with on_device_of(x):
        (_one_kernel if _is_small(shape) else _three_passes)(shape, x, None, mask, out, False)
    return out


def _backward(
    shape: Shape, grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool], out: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    _, groups, height, width, channels = shape
    out = torch.empty_like(x) if needs[0] and out is None else out
    with on_device_of(x):
        kernels = _one_kernel if _is_small(shape) else _three_passes
        sums, pieces, scale = kernels(shape, grad, x if needs[1] else None, mask if needs[0] else None, out, True)
        if sums is None:
            return out, None
        mask_grad = torch.empty_like(mask)
        _fold_mask_grad[(groups * cdiv(mask.numel() // groups, 512),)](
            sums, mask_grad, groups, pieces, height, width, channels, scale**2 / (height * width), 512
        )
    return out, mask_grad


def bind(x: Tensor, mask: Tensor) -> tuple[Any, Any]:
    return partial(_forward, tuple(x.shape)), partial(_backward, tuple(x.shape))


def forward(x: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    """With `out`, samples of one group may lie any distance apart, the same in every tensor. So too in the backward."""
    return _forward(x.shape, x, mask, out)


def backward(
    grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool], out: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    return _backward(x.shape, grad, x, mask, needs, out)
