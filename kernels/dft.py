"""Discrete Fourier transforms as real tensor-core products.

Complex data has its parts interleaved along the last axis, and multiplies a table from the left, so one product
is a whole complex transform and the data can stay in registers. Tables are computed, not loaded. Each is divided by
a power of two no smaller than its length, so a spectrum never exceeds its signal. An inverse is the same
transform between two conjugations, which halves the tables held in shared memory.
"""

import triton
import triton.language as tl

from .common import divide, dot


@triton.jit
def mirror(frequency: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The negative of a frequency below N."""
    return tl.where(frequency == 0, 0, N - frequency)


@triton.jit
def is_own_mirror(frequency: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """DC or Nyquist."""
    return (frequency == 0) | (2 * frequency == N)


@triton.jit
def cosine(turns: tl.tensor, quarters: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """cos(2 pi turns / N + quarters pi / 2) for quarters -1, 0 or 1. The reduction is in integers, so it is exact."""
    phase = tl.abs(4 * divide(turns, N)[1] + quarters * N)
    phase = tl.where(phase < 4 * N, phase, phase - 4 * N)
    x = (N - tl.minimum(phase, 4 * N - phase)).to(tl.float32) * (1.5707963267948966 / N)
    x2 = x * x  # sin(x) on [-pi / 2, pi / 2]
    series = 1 / 362880 + x2 * (-1 / 39916800 + x2 * (1 / 6227020800))
    return x + x * x2 * (-1 / 6 + x2 * (1 / 120 + x2 * (-1 / 5040 + x2 * series)))


@triton.jit
def real_table(position: tl.tensor, column: tl.tensor, N: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    """From N real values to N // 2 + 1 complex ones; zero outside."""
    inside = (position < N) & (column // 2 <= N // 2)
    return tl.where(inside, cosine(position * (column // 2), column % 2, N) * (1 / SCALE), 0.0)


@triton.jit
def complex_table(N: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[2 BLOCK, 2 BLOCK], from N complex values to N; zero outside."""
    row, column = tl.arange(0, 2 * BLOCK)[:, None], tl.arange(0, 2 * BLOCK)[None, :]
    entry = cosine((row // 2) * (column // 2), column % 2 - row % 2, N) * (1 / BLOCK)
    return tl.where((row < 2 * N) & (column < 2 * N), entry, 0.0)


@triton.jit
def transform(x: tl.tensor, table: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Transforms axis 2 of x, [A, B, n, 2]."""
    rows = tl.reshape(x, (x.shape[0] * x.shape[1], 2 * x.shape[2]))
    return tl.reshape(dot(rows, table, None, PRECISION), x.shape)


@triton.jit
def conjugate(x: tl.tensor) -> tl.tensor:
    re, im = tl.split(x)
    return tl.join(re, -im)


@triton.jit
def multiply(x: tl.tensor, re: tl.tensor, im: tl.tensor) -> tl.tensor:
    """x, [..., 2], times re + i im."""
    x_re, x_im = tl.split(x)
    return tl.join(x_re * re - x_im * im, x_re * im + x_im * re)
