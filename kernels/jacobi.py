"""Singular values and right singular vectors from a Gram matrix: the method of csrc/cuda/jacobi.h, in Triton.

One program solves one matrix. The Cholesky factor is built in float64 in the output buffer. Its columns then live
in registers as the rows of two [BLOCK / 2, BLOCK] tiles, which are paired row by row. In the odd-even ordering, where
each rotation also swaps its pair, only one of the tiles has to shift between steps.
"""

import triton
import triton.language as tl
from torch import Tensor

from .common import power_of_two
from .launching import Launcher

_RIDGE = tl.constexpr(1e-14)
_LAST_COSINE = tl.constexpr(4e-7)
_MOST_SWEEPS = tl.constexpr(30)


@triton.jit
def _gram_entries(
    gram: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.constexpr, PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = gram + PARTS * (i * (N * PARTS) + j)
    re = tl.load(at, i < N, 0.0)
    im = tl.zeros_like(re)
    if PARTS == 2:
        re += tl.load(at + 2 * N + 1, i < N, 0.0)
        im = tl.load(at + 1, i < N, 0.0) - tl.load(at + 2 * N, i < N, 0.0)
    return re, im


@triton.jit
def _load(at: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    re = tl.load(at, inside, 0.0)
    im = tl.load(at + 1, inside, 0.0) if PARTS == 2 else tl.zeros_like(re)
    return re, im


@triton.jit
def _store(at: tl.tensor, re: tl.tensor, im: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr) -> None:
    tl.store(at, re, inside)
    if PARTS == 2:
        tl.store(at + 1, im, inside)


@triton.jit
def _factorise(
    gram: tl.tensor, factor: tl.tensor, diagonal: tl.tensor, scale: tl.tensor,
    N: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Pivoted and left-looking. Row k of `factor` is column k of L. A used pivot's diagonal is -1."""
    i = tl.arange(0, BLOCK)
    for k in range(N):
        largest, pivot = tl.max(diagonal, 0, return_indices=True)
        sum_re, sum_im = tl.zeros((16, BLOCK), tl.float64), tl.zeros((16, BLOCK), tl.float64)
        for start in range(0, k, 16):
            j = (start + tl.arange(0, 16))[:, None]
            x_re, x_im = _load(factor + (j * N + i[None, :]) * PARTS, (j < k) & (i[None, :] < N), PARTS)
            y_re, y_im = _load(factor + (j * N + pivot) * PARTS, j < k, PARTS)
            sum_re += x_re * y_re
            if PARTS == 2:
                sum_re += x_im * y_im
                sum_im += x_im * y_re - x_re * y_im
        re, im = _gram_entries(gram, i, pivot, N, PARTS)
        root, is_open = tl.sqrt(largest), (diagonal > 0) & (i != pivot)
        re = tl.where(is_open, (tl.where(scale > 0, re * scale, 0.0) - tl.sum(sum_re, 0)) / root, 0.0)
        if PARTS == 2:
            im = tl.where(is_open, (tl.where(scale > 0, im * scale, 0.0) - tl.sum(sum_im, 0)) / root, 0.0)
        _store(factor + (k * N + i) * PARTS, tl.where(i == pivot, root, re), im, i < N, PARTS)
        diagonal = tl.where(is_open, tl.maximum(diagonal - re * re - im * im, _RIDGE), -1.0)
        tl.debug_barrier()


@triton.jit
def _rotate_and_swap(
    x_re: tl.tensor, x_im: tl.tensor, y_re: tl.tensor, y_im: tl.tensor, paired: tl.tensor, PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Makes each paired row of x and y orthogonal, and swaps them. Also: which were far from orthogonal."""
    if PARTS == 2:
        xx, yy = tl.sum(x_re * x_re + x_im * x_im, 1), tl.sum(y_re * y_re + y_im * y_im, 1)
        re, im = tl.sum(x_re * y_re + x_im * y_im, 1), tl.sum(x_re * y_im - x_im * y_re, 1)
    else:
        xx, yy, re = tl.sum(x_re * x_re, 1), tl.sum(y_re * y_re, 1), tl.sum(x_re * y_re, 1)
        im = tl.zeros_like(re)
    unit = 1 / tl.maximum(tl.maximum(xx, yy), 1e-30)  # in units of the larger row, so that no square underflows
    xx, yy, re, im = xx * unit, yy * unit, re * unit, im * unit
    overlap, half = re * re + im * im, 0.5 * (yy - xx)
    turns = paired & (overlap > 1e-15 * xx * yy)
    root = tl.sqrt(half * half + overlap)
    t = tl.where(turns, 1 / tl.where(turns, half + tl.where(half < 0, -root, root), 1.0), 0.0)
    secant = tl.sqrt(1 + t * t * overlap)
    shrink = (t * t * overlap / (secant * (1 + secant)))[:, None]  # 1 - cosine, as in the CUDA solver
    s_re, s_im = (t * re / secant)[:, None], (t * im / secant)[:, None]
    u_re, v_re = -shrink * x_re - s_re * y_re, s_re * x_re - shrink * y_re
    swaps = paired[:, None]
    if PARTS == 2:
        u_re, v_re = u_re - s_im * y_im, v_re - s_im * x_im
        u_im = x_im + (s_im * y_re - shrink * x_im - s_re * y_im)
        v_im = y_im + (s_im * x_re + s_re * x_im - shrink * y_im)
        x_im, y_im = tl.where(swaps, v_im, u_im), tl.where(swaps, u_im, v_im)
    u_re, v_re = x_re + u_re, y_re + v_re
    unsettled = paired & (overlap > xx * yy * _LAST_COSINE * _LAST_COSINE)
    return tl.where(swaps, v_re, u_re), x_im, tl.where(swaps, u_re, v_re), y_im, unsettled


@triton.jit
def _shifted(re: tl.tensor, im: tl.tensor, BY: tl.constexpr, PARTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    source = tl.broadcast_to(((tl.arange(0, re.shape[0]) + BY) % re.shape[0])[:, None], re.shape)
    return tl.gather(re, source, 0), tl.gather(im, source, 0) if PARTS == 2 else im


@triton.jit
def _store_sorted(
    vectors: tl.tensor, values: tl.tensor, re: tl.tensor, im: tl.tensor, own: tl.tensor, other: tl.tensor,
    trace: tl.tensor, WINS_TIES: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one tile's rows, given the squared lengths of its own and of the other tile's. Padding sorts last."""
    row, i = tl.arange(0, re.shape[0]), tl.arange(0, re.shape[1])[None, :]
    mine = own[:, None]
    ahead = tl.where(row[None, :] < row[:, None], own[None, :] >= mine, own[None, :] > mine).to(tl.int32)
    place = tl.sum(ahead + (other[None, :] > mine if WINS_TIES else other[None, :] >= mine).to(tl.int32), 1)
    poison = trace - trace  # NaN unless the matrix is finite
    inverse = (1 / tl.sqrt(tl.maximum(own, 1e-30).to(tl.float64)) + poison)[:, None]
    at = vectors + (i * N + place[:, None]) * PARTS
    _store(at, re * inverse, im * inverse, (place[:, None] < N) & (i < N), PARTS)
    tl.store(values + place, tl.sqrt(tl.maximum(own.to(tl.float64) - _RIDGE, 0.0) * trace) + poison, place < N)


@Launcher
@triton.jit
def _solve(
    gram: tl.tensor, vectors: tl.tensor, values: tl.tensor, N: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    matrix = tl.program_id(0).to(tl.int64)
    gram += matrix * (N * N * PARTS * PARTS)
    vectors += matrix * (N * N * PARTS)
    i = tl.arange(0, BLOCK)
    diagonal, _ = _gram_entries(gram, i, i, N, PARTS)
    trace = tl.sum(diagonal)
    usable = (trace > 0) & (trace - trace == 0)  # anything else is solved as the zero matrix
    scale = tl.where(usable, 1 / tl.where(usable, trace, 1.0), 0.0)
    diagonal = tl.where(i < N, tl.where(usable, diagonal * scale, 0.0) + _RIDGE, -1.0)
    _factorise(gram, vectors, diagonal, scale, N, PARTS, BLOCK)

    row = tl.arange(0, BLOCK // 2)
    at, k = vectors + (2 * row[:, None] * N + i[None, :]) * PARTS, 2 * row[:, None]
    x_re, x_im = _load(at, (k < N) & (i[None, :] < N), PARTS)
    y_re, y_im = _load(at + N * PARTS, (k + 1 < N) & (i[None, :] < N), PARTS)
    x_re, x_im, y_re, y_im = x_re.to(tl.float32), x_im.to(tl.float32), y_re.to(tl.float32), y_im.to(tl.float32)
    sweeps_left = tl.full((), _MOST_SWEEPS, tl.int32)
    while sweeps_left > 0:
        unsettled = row < 0
        for _step in range(BLOCK // 2):
            x_re, x_im, y_re, y_im, even = _rotate_and_swap(x_re, x_im, y_re, y_im, row >= 0, PARTS)
            x_re, x_im = _shifted(x_re, x_im, 1, PARTS)
            y_re, y_im, x_re, x_im, odd = _rotate_and_swap(y_re, y_im, x_re, x_im, row < BLOCK // 2 - 1, PARTS)
            x_re, x_im = _shifted(x_re, x_im, BLOCK // 2 - 1, PARTS)
            unsettled = unsettled | even | odd
        sweeps_left = tl.where(tl.max(unsettled.to(tl.int32)) > 0, sweeps_left - 1, 0)

    tl.debug_barrier()  # every thread has read the factor that the vectors now replace
    xx, yy = tl.sum(x_re * x_re + x_im * x_im, 1), tl.sum(y_re * y_re + y_im * y_im, 1)
    _store_sorted(vectors, values + matrix * N, x_re, x_im, xx, yy, trace, True, N, PARTS)
    _store_sorted(vectors, values + matrix * N, y_re, y_im, yy, xx, trace, False, N, PARTS)


def solve(gram: Tensor, vectors: Tensor, values: Tensor) -> None:
    """`gram` is X^T X for X read as a real matrix. Fills `vectors`, real [batch, n, n, parts], and `values`."""
    batch, n = values.shape
    block = power_of_two(n, least=16)
    _solve[(batch,)](gram, vectors, values, n, gram.shape[1] // n, block, num_warps=max(block // 8, 4), num_stages=1)
