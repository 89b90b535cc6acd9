"""Packing the bilinear operands, and one tile of the feature for a chunk of samples.

Operands are packed to [samples, channels, positions], each axis padded with zeros to whole tiles, so the main loops
load aligned rows without masks. Each sample is scaled as freqdg/ops/reference/bilinear.py describes. `stats` is
[samples, 5]: the scales of a and b, whether each has a negative entry, and <grad, out>.
"""

import triton
import triton.language as tl

from .common import divide, dot, store

STATS = tl.constexpr(5)


@triton.jit
def _pack_sample(
    source: tl.tensor, packed: tl.tensor, stats: tl.tensor, present: tl.tensor,
    C: tl.constexpr, P: tl.constexpr, PADDED_C: tl.constexpr, PADDED_P: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK: tl.constexpr = 4096
    top, lowest = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, C * P, BLOCK):
        index = start + tl.arange(0, BLOCK)
        x = tl.load(source + index, present & (index < C * P), 0.0).to(tl.float32)
        top, lowest = tl.maximum(top, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF), tl.minimum(lowest, x)
    scale = ((254 - tl.minimum(tl.maximum(tl.max(top) >> 23, 1), 253)) << 23).to(tl.float32, bitcast=True)
    tl.store(stats, scale)
    tl.store(stats + 2, (tl.min(lowest) < 0).to(tl.float32))
    for start in range(0, PADDED_C * PADDED_P, BLOCK):
        index = start + tl.arange(0, BLOCK)
        c, p = divide(index, PADDED_P)
        x = tl.load(source + c * P + p, present & (c < C) & (p < P), 0.0).to(tl.float32)
        store(packed + index, x * scale, c < PADDED_C)


@triton.jit(do_not_specialize=["batch"])
def pack(
    a: tl.tensor, b: tl.tensor, grad: tl.tensor, out: tl.tensor, packed_a: tl.tensor, packed_b: tl.tensor,
    stats: tl.tensor, batch: tl.tensor, CA: tl.constexpr, CB: tl.constexpr, P: tl.constexpr, OUTPUTS: tl.constexpr,
    PADDED_A: tl.constexpr, PADDED_B: tl.constexpr, PADDED_P: tl.constexpr,
) -> None:  # fmt: skip
    """Three programs per sample: one packs a, one packs b, and one sums grad * out if there is a `grad`."""
    sample, role = (tl.program_id(0) // 3).to(tl.int64), tl.program_id(0) % 3
    stats += sample * STATS
    if role == 0:
        to = packed_a + sample * (PADDED_A * PADDED_P)
        _pack_sample(a + sample * (CA * P), to, stats, sample < batch, CA, P, PADDED_A, PADDED_P)
    elif role == 1:
        to = packed_b + sample * (PADDED_B * PADDED_P)
        _pack_sample(b + sample * (CB * P), to, stats + 1, sample < batch, CB, P, PADDED_B, PADDED_P)
    elif grad is not None:
        total = tl.zeros((4096,), tl.float32)
        for start in range(0, OUTPUTS, 4096):
            index = start + tl.arange(0, 4096)
            at, inside = sample * OUTPUTS + index, (sample < batch) & (index < OUTPUTS)
            total += tl.load(grad + at, inside, 0.0).to(tl.float32) * tl.load(out + at, inside, 0.0).to(tl.float32)
        tl.store(stats + 4, tl.sum(total))


@triton.jit
def scaled_eps(stats: tl.tensor, samples: tl.tensor, eps: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """[samples, 1, 1], kept between 2^-124 and 2^46"""
    scales = tl.load(stats + samples * STATS).to(tl.float64) * tl.load(stats + samples * STATS + 1).to(tl.float64)
    bounded = tl.minimum(tl.maximum(scales * eps * P, 4.70197740328915e-38), 70368744177664.0)
    return bounded.to(tl.float32)[:, None, None]


@triton.jit
def signed_root(m: tl.tensor, eps: tl.tensor, SIGN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """y, and its slope. It is sign(m) sqrt(|m| + eps) with SIGN, and otherwise m / sqrt(|m| + eps)."""
    root = tl.rsqrt(tl.abs(m) + eps)
    if SIGN:
        root = tl.where(m == 0, 0.0, root)
        y, slope = (m + tl.where(m < 0, -eps, eps)) * root, 0.5 * root
    else:
        y = m * root
        slope = root - 0.5 * root * (tl.abs(y) * root)
    return y, slope


@triton.jit
def rows_of(
    packed: tl.tensor, samples: tl.tensor, channels: tl.tensor, PADDED_C: tl.constexpr, PADDED_P: tl.constexpr
) -> tl.tensor:
    """Pointers [samples, channels] to the first position."""
    return packed + samples[:, None] * (PADDED_C * PADDED_P) + channels[None, :] * PADDED_P


@triton.jit
def positions_of(rows: tl.tensor, start: tl.tensor, BLOCK_P: tl.constexpr) -> tl.tensor:
    """[samples, channels, BLOCK_P] from a result of `rows_of`."""
    return tl.load(rows[:, :, None] + start + tl.arange(0, BLOCK_P)[None, None, :])


@triton.jit
def times(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return dot(left, tl.permute(right, 0, 2, 1), total, PRECISION)


@triton.jit
def outer_product(
    left: tl.tensor, right: tl.tensor, PADDED_P: tl.constexpr, BLOCK_P: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """m, [samples, left channels, right channels], from two results of `rows_of`."""
    m = tl.zeros((left.shape[0], left.shape[1], right.shape[1]), tl.float32)
    for start in range(0, PADDED_P, BLOCK_P):
        m = times(positions_of(left, start, BLOCK_P), positions_of(right, start, BLOCK_P), m, PRECISION)
    return m


@triton.jit
def _coarse_and_fine(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Below 2 in magnitude, a multiple of 2^-8 and the rest."""
    coarse = (x.to(tl.float32) + 49152.0) - 49152.0
    return coarse, x.to(tl.float32) - coarse


@triton.jit
def exact_outer_product(
    left: tl.tensor, right: tl.tensor, PADDED_P: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """The same with more digits, still on tensor cores. The root's slope is steepest at zero, just where a float32 sum
    of signed terms has no correct digits, and those few entries dominate the gradient."""
    if PRECISION == "bf16":  # the coarse parts' sum is exact, and the rest is too small for its rounding to matter
        m = tl.zeros((left.shape[0], left.shape[1], right.shape[1]), tl.float32)
        rest = tl.zeros_like(m)
        for start in range(0, PADDED_P, 16):
            y = positions_of(right, start, 16)
            x_coarse, x_fine = _coarse_and_fine(positions_of(left, start, 16))
            y_coarse, y_fine = _coarse_and_fine(y)
            m = times(x_coarse, y_coarse, m, PRECISION)
            rest = times(x_fine, y, times(x_coarse, y_fine, rest, PRECISION), PRECISION)
        m += rest
    else:
        wide = tl.zeros((left.shape[0], left.shape[1], right.shape[1]), tl.float64)
        for start in range(0, PADDED_P, 16):
            x, y = positions_of(left, start, 16).to(tl.float64), positions_of(right, start, 16).to(tl.float64)
            wide = tl.dot(x, tl.permute(y, 0, 2, 1), wide, input_precision="ieee", out_dtype=tl.float64)
        m = wide.to(tl.float32)
    return m
