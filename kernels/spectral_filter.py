"""The fused filter on tensor cores. x is [batch, groups, height, width, channels].

The real transform runs down the height, so the spectrum is [height // 2 + 1, width] and the mask is extended by
symmetry as it is read. A program keeps its part of the mask, and of the mask's gradient, in registers while it
loops over samples.

A grid of up to 15 x 16 is one kernel. Anything larger is three passes: a dense real transform of the height, then
transform, mask and inverse along the width in two factors of at most 32, then the first pass transposed.
"""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, dot, on_device_of, operand_dtype, power_of_two, precision_for, split, store
from .dft import complex_table, conjugate, cosine, multiply, real_table, transform

_LARGEST_FACTOR = 32
_LARGEST_HEIGHT = 1024


@triton.jit
def _mask_at(
    mask: tl.tensor, h: tl.tensor, w: tl.tensor, c: tl.tensor, inside: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, GAIN: tl.constexpr, CONJUGATE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The mask at frequency (h, w), with what the tables leave out of the inverse transform's weight."""
    HALF: tl.constexpr = W // 2 + 1
    mirror = (W - w) % W
    direct, mirrored = inside & (w < HALF), inside & (mirror < HALF)  # both hold for DC and Nyquist
    at = mask + ((h * HALF + w) * C + c) * 2
    opposite = mask + (((H - h) % H * HALF + mirror) * C + c) * 2
    weight = tl.where(direct & mirrored, 0.5 * GAIN, GAIN) * tl.where(2 * h % H == 0, 1.0, 2.0)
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


@triton.jit(do_not_specialize=["batch", "steps"])
def _filter_grid(
    source: tl.tensor, x: tl.tensor, mask: tl.tensor, out: tl.tensor, sums: tl.tensor,
    batch: tl.tensor, groups: tl.tensor, steps: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
    CONJUGATE: tl.constexpr, PRECISION: tl.constexpr,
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
        start = (sample * groups + group) * (H * W * C)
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


@triton.jit
def _height_tables(tables: tl.tensor, H: tl.constexpr, SIDE: tl.constexpr, SCALE: tl.constexpr) -> None:
    """One program writes a row of the transform's table and of the inverse's, each [SIDE, SIDE]."""
    row, column = tl.program_id(0), tl.arange(0, 2 * SCALE)
    store(tables + row * SIDE + column, real_table(column, row, H, SCALE), column < SIDE)
    store(tables + (SIDE + row) * SIDE + column, real_table(row, column, H, 1), column < SIDE)


@triton.jit
def _height_pass(
    tables: tl.tensor, source: tl.tensor, out: tl.tensor, INVERSE: tl.constexpr, SIDE: tl.constexpr,
    M: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes a tile of out[plane] = table[M, K] source[plane][K, N]. Neighbours share the source."""
    ROWS: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    COLUMNS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0)
    plane = (program // (ROWS * COLUMNS)).to(tl.int64)
    m = (program % ROWS * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    n = (program // ROWS % COLUMNS * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    source += plane * (K * N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        table = tl.load(tables + (INVERSE * SIDE + m) * SIDE + k[None, :])
        total = dot(table, tl.load(source + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0), total, PRECISION)
    store(out + plane * (M * N) + m * N + n, total, (m < M) & (n < N))


@triton.jit
def _line_spectrum(
    pointers: tl.tensor, inside: tl.tensor, first_table: tl.tensor, second_table: tl.tensor,
    twiddle_re: tl.tensor, twiddle_im: tl.tensor, PART: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[lines, n2, n1] to [lines, k1, k2, 2], where position n1 N2 + n2 and frequency k1 + N1 k2."""
    x = transform(
        tl.join(tl.load(pointers, inside, 0.0), tl.load(pointers + PART, inside, 0.0)), first_table, PRECISION
    )
    if x.shape[1] > 1:
        x = transform(tl.permute(multiply(x, twiddle_re, twiddle_im), 0, 2, 1, 3), second_table, PRECISION)
    return x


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
    h, c = line // C, line % C
    n2, n1 = tl.arange(0, BLOCK_2)[None, :, None], tl.arange(0, BLOCK_1)[None, None, :]
    offsets, inside = (2 * h * W + n1 * N2 + n2) * C + c, (h <= H // 2) & (n1 < N1) & (n2 < N2)
    if N2 > 1:
        k1, k2 = tl.arange(0, BLOCK_1)[None, :, None], tl.arange(0, BLOCK_2)[None, None, :]
        w, in_spectrum = k1 + N1 * k2, (h <= H // 2) & (k1 < N1) & (k2 < N2)
    else:
        w, in_spectrum = n1, inside

    first_table, second_table = complex_table(N1, BLOCK_1), complex_table(N2, BLOCK_2)
    twiddle_re, twiddle_im = cosine(n1 * n2, 0, W), cosine(n1 * n2, 1, W)
    if mask is not None:
        mask += group * (H * (W // 2 + 1) * C * 2)
        mask_re, mask_im = _mask_at(mask, h, w, c, in_spectrum, H, W, C, GAIN, CONJUGATE)
    total = tl.zeros((LINES, w.shape[1], w.shape[2], 2), tl.float32)
    for sample in range(piece * steps, tl.minimum(piece * steps + steps, batch)):
        start = (sample * groups + group) * PLANE
        at = source + start + offsets
        spectrum = _line_spectrum(at, inside, first_table, second_table, twiddle_re, twiddle_im, W * C, PRECISION)
        if sums is not None:
            at_x = x + start + offsets
            other = _line_spectrum(at_x, inside, first_table, second_table, twiddle_re, twiddle_im, W * C, PRECISION)
            total = _correlate(total, spectrum, other)
        if mask is not None:
            result = conjugate(multiply(spectrum, mask_re, mask_im))
            if N2 > 1:
                halfway = tl.permute(transform(result, second_table, PRECISION), 0, 2, 1, 3)
                result = multiply(halfway * BLOCK_2, twiddle_re, twiddle_im)
            re, im = tl.split(transform(result, first_table, PRECISION) * BLOCK_1)
            store(at, re, inside)
            store(at + W * C, -im, inside)
    if sums is not None:
        _store_sums(sums + (piece * groups + group) * PLANE, (h * W + w) * C + c, total, in_spectrum)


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
    h, w, rest = index // (HALF * C * 2), index // (C * 2) % HALF, index % (C * 2)
    mirrored = h > H // 2
    at = tl.where(mirrored, (H - h) * W + (W - w) % W, h * W + w) * (C * 2) + rest
    total = tl.zeros((BLOCK,), tl.float32)
    for piece in range(pieces):
        total += tl.load(sums + (piece * groups + group) * ((H // 2 + 1) * W * C * 2) + at, index < SIZE, 0.0)
    weight = tl.where(2 * w % W == 0, GAIN, 2 * GAIN) * tl.where(mirrored & (rest % 2 == 1), -1.0, 1.0)
    tl.store(mask_grad + group * SIZE + index, total * weight, index < SIZE)


def _block(factor: int) -> int:
    return power_of_two(factor, least=8)  # 16 interleaved values, the least depth of a product


@cache
def _factors(width: int) -> tuple[int, int] | None:
    """The split with the least padding; then the widest second factor, which is the contiguous one."""
    if width <= _LARGEST_FACTOR:
        return width, 1
    pairs = [(width // n, n) for n in range(2, _LARGEST_FACTOR + 1) if width % n == 0 and width <= n * _LARGEST_FACTOR]
    return min(pairs, key=lambda p: (_block(p[0]) * _block(p[1]), max(map(_block, p)), -p[1]), default=None)


def declines(x: Tensor, mask: Tensor) -> str | None:
    height, width, channels = x.shape[2:]
    if height > _LARGEST_HEIGHT:
        return f"the first transformed length is {height}, and the limit is {_LARGEST_HEIGHT}"
    if _factors(width) is None:
        return f"the second transformed length, {width}, is not a product of two factors of at most {_LARGEST_FACTOR}"
    if (height + 2) * (width + 2) * channels >= 2**30:
        return "one sample has 2^30 elements or more"
    return None


def _one_kernel(source: Tensor, x: Tensor | None, mask: Tensor | None, conjugate: bool) -> tuple[Tensor | None, ...]:
    batch, groups, height, width, channels = source.shape
    block_w, block_c = _block(width), 16
    programs = groups * cdiv(channels, block_c)
    pieces, steps = split(batch, programs)
    out = None if mask is None else torch.empty_like(source)
    sums = _new_sums(x, pieces)
    _filter_grid[(programs * pieces,)](
        source, x, mask, out, sums, batch, groups, steps, height, width, channels, block_w, block_c,
        conjugate, precision_for(source.dtype), num_warps=8 if block_w == 16 else 4, num_stages=2,
    )  # fmt: skip
    return out, _mask_grad(sums, height, 16 * block_w)


def _three_passes(source: Tensor, x: Tensor | None, mask: Tensor | None, conjugate: bool) -> tuple[Tensor | None, ...]:
    batch, groups, height, width, channels = source.shape
    precision, dtype = precision_for(source.dtype), operand_dtype(source.dtype)
    rows, columns = 2 * (height // 2 + 1), width * channels
    side, height_scale = 64 * cdiv(rows, 64), power_of_two(height, least=32)
    tables = source.new_empty(2, side, side, dtype=dtype)
    _height_tables[(side,)](tables, height, side, height_scale)

    def height_pass(planes: Tensor, inverse: bool) -> Tensor:
        m, k = (height, rows) if inverse else (rows, height)
        out = torch.empty_like(source) if inverse else source.new_empty(batch * groups, rows, columns, dtype=dtype)
        block_m, block_n = min(power_of_two(m, least=16), 64), min(power_of_two(columns, least=32), 128)
        _height_pass[(batch * groups * cdiv(m, block_m) * cdiv(columns, block_n),)](
            tables, planes, out, int(inverse), side, m, k, columns, block_m, block_n, 32, precision,
            num_warps=4 if precision == "bf16" else 8, num_stages=3 if precision == "bf16" else 2,
        )  # fmt: skip
        return out

    n1, n2 = _factors(width) or (0, 0)
    block_1, block_2 = _block(n1), _block(n2) if n2 > 1 else 1
    lines = (2048 if precision == "bf16" else 1024) // (block_1 * block_2)  # the most that does not spill
    scale = height_scale * block_1 * block_2
    programs = groups * cdiv(rows // 2 * channels, lines)
    pieces, steps = split(batch, programs)
    planes, sums = height_pass(source, False), _new_sums(x, pieces)
    _width_pass[(programs * pieces,)](
        planes, None if x is None else height_pass(x, False), mask, sums, batch, groups, steps, height, channels,
        n1, n2, block_1, block_2, lines, scale / (height * width), conjugate, precision, num_warps=8, num_stages=1,
    )  # fmt: skip
    return None if mask is None else height_pass(planes, True), _mask_grad(sums, height, scale)


def _new_sums(x: Tensor | None, pieces: int) -> Tensor | None:
    if x is None:
        return None
    _, groups, height, width, channels = x.shape
    return x.new_empty(pieces, groups, height // 2 + 1, width, channels, 2, dtype=torch.float32)


def _mask_grad(sums: Tensor | None, height: int, scale: int) -> Tensor | None:
    """`scale` is what the tables divided each spectrum by."""
    if sums is None:
        return None
    pieces, groups, _, width, channels, _ = sums.shape
    mask_grad = sums.new_empty(groups, height, width // 2 + 1, channels, 2)
    _fold_mask_grad[(groups * cdiv(mask_grad.numel() // groups, 512),)](
        sums, mask_grad, groups, pieces, height, width, channels, scale**2 / (height * width), 512
    )
    return mask_grad


def _run(source: Tensor, x: Tensor | None, mask: Tensor | None, conjugate: bool) -> tuple[Tensor | None, ...]:
    """`source` filtered, if there is a mask. The mask's gradient, if there is an `x`; `source` is then a gradient."""
    height, width, channels = source.shape[2:]
    with on_device_of(source):
        small = height <= 15 and width <= 16 and channels > 1
        return (_one_kernel if small else _three_passes)(source, x, mask, conjugate)


def forward(x: Tensor, mask: Tensor) -> Tensor | None:
    return _run(x, None, mask, conjugate=False)[0]


def backward(grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return _run(grad, x if needs[1] else None, mask if needs[0] else None, conjugate=True)
