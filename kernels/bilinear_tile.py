"""The bilinear ops' kernels: packing the operands, tiles of the feature, and its norm.

Operands are packed to [samples, channels, positions], padded with zeros to whole tiles, so the main loop loads aligned
rows without masks. Each sample is scaled as freqdg/ops/reference/bilinear.py describes. `stats` is [5, samples]: the
scales of a and b, whether each has a negative entry, and <grad, out>.
"""

import triton
import triton.language as tl

from .common import divide, dot, store
from .launching import Launcher

STATS = 5


@triton.jit
def _pack_sample(
    source: tl.tensor, packed: tl.tensor, scale_at: tl.tensor, sign_at: tl.tensor,
    C: tl.constexpr, P: tl.constexpr, PADDED_C: tl.constexpr, PADDED_P: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    top, lowest = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, C * P, BLOCK):
        index = start + tl.arange(0, BLOCK)
        x = tl.load(source + index, index < C * P, 0.0).to(tl.float32)
        top, lowest = tl.maximum(top, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF), tl.minimum(lowest, x)
    scale = ((254 - tl.minimum(tl.maximum(tl.max(top) >> 23, 1), 253)) << 23).to(tl.float32, bitcast=True)
    tl.store(scale_at, scale)
    tl.store(sign_at, (tl.min(lowest) < 0).to(tl.float32))
    for start in range(0, PADDED_C * PADDED_P, BLOCK):
        index = start + tl.arange(0, BLOCK)
        c, p = divide(index, PADDED_P)
        x = tl.load(source + c * P + p, (c < C) & (p < P), 0.0).to(tl.float32)
        store(packed + tl.max_contiguous(index, 1), x * scale, c < PADDED_C)  # a thread loads what it stores


@Launcher
@triton.jit(do_not_specialize=["batch"])
def pack(
    a: tl.tensor, b: tl.tensor, grad: tl.tensor, out: tl.tensor, packed_a: tl.tensor, packed_b: tl.tensor,
    stats: tl.tensor, batch: tl.tensor, CA: tl.constexpr, CB: tl.constexpr, P: tl.constexpr, OUTPUTS: tl.constexpr,
    PADDED_A: tl.constexpr, PADDED_B: tl.constexpr, PADDED_P: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Three programs per sample: one packs a, one packs b, and one sums grad * out if there is a `grad`."""
    sample, role = (tl.program_id(0) % batch).to(tl.int64), tl.program_id(0) // batch
    stats += sample
    if role == 0:
        to = packed_a + sample * (PADDED_A * PADDED_P)
        _pack_sample(a + sample * (CA * P), to, stats, stats + 2 * batch, CA, P, PADDED_A, PADDED_P, BLOCK)
    elif role == 1:
        to = packed_b + sample * (PADDED_B * PADDED_P)
        _pack_sample(b + sample * (CB * P), to, stats + batch, stats + 3 * batch, CB, P, PADDED_B, PADDED_P, BLOCK)
    elif grad is not None:
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, OUTPUTS, BLOCK):
            index = start + tl.arange(0, BLOCK)
            at, inside = sample * OUTPUTS + index, index < OUTPUTS
            total += tl.load(grad + at, inside, 0.0).to(tl.float32) * tl.load(out + at, inside, 0.0).to(tl.float32)
        tl.store(stats + 4 * batch, tl.sum(total))


@triton.jit
def _signed_root(m: tl.tensor, eps: tl.tensor, SIGN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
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
def _coarse_and_fine(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Below 2 in magnitude, a multiple of 2^-8 and the rest."""
    coarse = (x.to(tl.float32) + 49152.0) - 49152.0
    return coarse, x.to(tl.float32) - coarse


@triton.jit
def _outer_product(
    left: tl.tensor, right: tl.tensor, PADDED_P: tl.constexpr, BLOCK_P: tl.constexpr, PRECISION: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """m, from pointers to each channel's first position, [rows, 1] and [1, columns].

    The root's slope is steepest at zero, just where a float32 sum of signed terms has no correct digits, and those few
    entries dominate the gradient. EXACT has more digits, still on tensor cores.
    """
    p = tl.arange(0, BLOCK_P)
    m = tl.zeros((left.shape[0], right.shape[1]), tl.float64 if EXACT and PRECISION != "bf16" else tl.float32)
    rest = tl.zeros_like(m)
    for start in range(0, PADDED_P, BLOCK_P):
        x, y = tl.load(left + start + p[None, :]), tl.load(right + start + p[:, None])
        if not EXACT:
            m = dot(x, y, m, PRECISION)
        elif PRECISION == "bf16":  # the coarse parts' sum is exact, and the rest too small for its rounding to matter
            x_coarse, x_fine = _coarse_and_fine(x)
            y_coarse, y_fine = _coarse_and_fine(y)
            m = dot(x_coarse, y_coarse, m, PRECISION)
            rest = dot(x_fine, y, dot(x_coarse, y_fine, rest, PRECISION), PRECISION)
        else:
            m = tl.dot(x.to(tl.float64), y.to(tl.float64), m, input_precision="ieee", out_dtype=tl.float64)
    return (m + rest if EXACT and PRECISION == "bf16" else m).to(tl.float32)


@triton.jit
def _run_of_tiles(
    left: tl.tensor, b: tl.tensor, at: tl.tensor, exists: tl.tensor, first: tl.tensor, end: tl.tensor,
    eps: tl.tensor, norm: tl.tensor, along: tl.tensor, z_grad: tl.tensor, y_out: tl.tensor, m_out: tl.tensor,
    CB: tl.constexpr, PADDED_P: tl.constexpr, BLOCK_P: tl.constexpr, COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr, SIGN: tl.constexpr, EXACT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The columns from `first` to `end` of the rows at `at`. Returns each row's sum of squares."""
    squares = tl.zeros((left.shape[0], COLUMNS), tl.float32)
    HOLDS: tl.constexpr = PADDED_P == BLOCK_P and not EXACT
    if HOLDS:
        held = tl.load(left + tl.arange(0, BLOCK_P)[None, :])
    for start in range(first, end, COLUMNS):
        j = start + tl.arange(0, COLUMNS)[None, :]
        if HOLDS:
            m = dot(held, tl.load(b + j * PADDED_P + tl.arange(0, BLOCK_P)[:, None]), None, PRECISION)
        else:
            m = _outer_product(left, b + j * PADDED_P, PADDED_P, BLOCK_P, PRECISION, EXACT)
        y, slope = _signed_root(m, eps, SIGN)
        inside = exists & (j < CB)
        squares += y * y
        if z_grad is not None:
            m = (tl.load(z_grad + at + j, inside, 0.0).to(tl.float32) - y * along) * norm * slope
        if y_out is not None:
            store(y_out + at + j, y * norm, inside)
        if m_out is not None:
            store(m_out + at + j, m, inside)
    return tl.sum(squares, 1)


@Launcher
@triton.jit(do_not_specialize=["batch", "top", "rows", "steps"])
def feature_tiles(
    a: tl.tensor, b: tl.tensor, stats: tl.tensor, inverse_norm: tl.tensor, z_grad: tl.tensor, y_out: tl.tensor,
    m_out: tl.tensor, squares: tl.tensor, batch: tl.tensor, top: tl.tensor, rows: tl.tensor, steps: tl.tensor,
    eps: tl.tensor, CB: tl.constexpr, PADDED_A: tl.constexpr, PADDED_B: tl.constexpr, PADDED_P: tl.constexpr,
    PRECISION: tl.constexpr, SIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes `steps` tiles side by side of one sample's slab, [rows, CB], which starts at row `top`.

    It writes whichever are given of y, times any `inverse_norm`; m, or with `z_grad` its gradient; and the sum of y's
    squares, into [tiles down a, runs across b, samples].
    """
    runs, down, program = tl.cdiv(PADDED_B // COLUMNS, steps), tl.cdiv(rows, ROWS), tl.program_id(0)
    run, band, sample = program % runs, program // runs % down, (program // runs // down).to(tl.int64)
    i = band * ROWS + tl.arange(0, ROWS)[:, None]
    left, b = a + (sample * PADDED_A + top + i) * PADDED_P, b + sample * (PADDED_B * PADDED_P)
    at, first = (sample * rows + i) * CB, run * steps * COLUMNS
    end = tl.minimum(first + steps * COLUMNS, PADDED_B)
    stats += sample
    wide = tl.load(stats).to(tl.float64) * tl.load(stats + batch).to(tl.float64) * eps
    scaled = tl.minimum(tl.maximum(wide, 4.70197740328915e-38), 70368744177664.0).to(tl.float32)  # 2^-124 and 2^46
    norm = 1.0 if inverse_norm is None else tl.load(inverse_norm + sample)
    along = 0.0 if z_grad is None else tl.load(stats + 4 * batch) * norm
    if m_out is not None and tl.load(stats + 2 * batch) + tl.load(stats + 3 * batch) > 0:
        _run_of_tiles(
            left, b, at, i < rows, first, end, scaled, norm, along, z_grad, y_out, m_out,
            CB, PADDED_P, 16, min(COLUMNS, 32), PRECISION, SIGN, True,
        )  # fmt: skip
    else:
        sums = _run_of_tiles(
            left, b, at, i < rows, first, end, scaled, norm, along, z_grad, y_out, m_out,
            CB, PADDED_P, BLOCK_P, COLUMNS, PRECISION, SIGN, False,
        )  # fmt: skip
        if squares is not None:
            tl.store(squares + ((top // ROWS + band) * runs + run).to(tl.int64) * batch + sample, tl.sum(sums))


@triton.jit
def _sum_parts(at: tl.tensor, inside: tl.tensor, parts: tl.tensor, stride: tl.tensor) -> tl.tensor:
    total = tl.zeros((128, at.shape[0]), tl.float32)
    for start in range(0, parts, 128):
        part = (start + tl.arange(0, 128))[:, None].to(tl.int64)
        total += tl.load(at[None, :] + part * stride, (part < parts) & inside[None, :], 0.0)
    return tl.sum(total, 0)


@Launcher
@triton.jit(do_not_specialize=["batch", "parts", "pieces"])
def normalise(
    squares: tl.tensor, sums: tl.tensor, logits: tl.tensor, inverse_norm: tl.tensor,
    batch: tl.tensor, parts: tl.tensor, pieces: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    """One program finishes one sample, from its `parts` of squares and `pieces` of unnormalised logits."""
    sample, one = tl.program_id(0).to(tl.int64), tl.arange(0, 1)
    total = tl.sum(_sum_parts(squares + sample + one, one == 0, parts, batch))
    scale = tl.where(total == 0, 0.0, 1 / tl.sqrt_rn(tl.where(total == 0, 1.0, total)))
    tl.store(inverse_norm + sample, scale)
    if logits is not None:
        for start in range(0, K, 16):
            k = start + tl.arange(0, 16)
            found = _sum_parts(sums + sample * K + k, k < K, pieces, batch.to(tl.int64) * K)
            tl.store(logits + sample * K + k, found * scale, k < K)
