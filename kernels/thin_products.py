"""The low-rank enhancement's products between wide tensors, [batch, rows, channels], and thin ones (see layer.py).

A wide tensor's samples may lie any distance apart. In the spectral form a weight is first transformed along the
channels, into [channels, width, 2]. `narrow` and `widen` also give the weight's gradient, if they get the other side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, dot, on_device_of, power_of_two, store
from .definitions import precision_for
from .dft import cosine, is_own_mirror
from .launching import Launcher

_MOST_CHANNELS = 1 << 15  # the product of a channel and a frequency is 32-bit
_MOST_SUMS = 256  # of a weight's gradient, one for each sample of a run


@Launcher
@triton.jit
def _product(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    A_SAMPLE: tl.constexpr, A_ROW: tl.constexpr, A_STEP: tl.constexpr,
    B_SAMPLE: tl.constexpr, B_STEP: tl.constexpr, B_COLUMN: tl.constexpr, OUT_SAMPLE: tl.constexpr,
    ACCUMULATE: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes 64 x BLOCK_N of out[sample] = (or +=) a[sample] b[sample], for strided a and b."""
    ROWS: tl.constexpr = (M + 63) // 64
    COLUMNS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0)
    sample = (program // (ROWS * COLUMNS)).to(tl.int64)
    m = (program // COLUMNS % ROWS * 64 + tl.arange(0, 64))[:, None]
    n = (program % COLUMNS * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros((64, BLOCK_N), tl.float32)
    for start in range(0, K, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(a + sample * A_SAMPLE + m * A_ROW + k[None, :] * A_STEP, (m < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + sample * B_SAMPLE + k[:, None] * B_STEP + n * B_COLUMN, (k[:, None] < K) & (n < N), 0.0)
        total = dot(left, right, total, PRECISION)
    out += sample * OUT_SAMPLE + m * N + n
    if ACCUMULATE:
        total += tl.load(out, (m < M) & (n < N), 0.0).to(tl.float32)
    store(out, total, (m < M) & (n < N))


@Launcher
@triton.jit
def _fold(
    weight: tl.tensor, folded: tl.tensor, C: tl.constexpr, WIDTH: tl.constexpr, IS_UP: tl.constexpr,
    GAIN: tl.constexpr, BACK: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes 32 x 32 of the folded weight, whose row 2 c + p is part p of channel c.
    With BACK it is the transpose, from the folded weight's gradient to the weight's."""
    F: tl.constexpr = C // 2 + 1
    COLUMNS: tl.constexpr = (WIDTH + 31) // 32
    span = tl.arange(0, 32)
    i, j = (tl.program_id(0) // COLUMNS * 32 + span)[:, None], (tl.program_id(0) % COLUMNS * 32 + span)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, 2 * C if BACK else F, 32):
        k = (start + span)[:, None]
        if BACK:
            f, row = i, (start + span)[None, :]
            block = tl.load(folded + (k // 2 * WIDTH + j) * 2 + k % 2, (k < 2 * C) & (j < WIDTH), 0.0)
        else:
            f, row = (start + span)[None, :], i
            block = tl.load(weight + (j * F + k if IS_UP else k * WIDTH + j), (k < F) & (j < WIDTH), 0.0)
        table = cosine(f * (row // 2), row % 2, C) * GAIN
        if IS_UP:  # a frequency stands for its mirror image too
            table *= tl.where(is_own_mirror(f, C), 1.0, 2.0)
        total = dot(table, block, total, "tf32x3")
    if BACK:
        tl.store(weight + (j * F + i if IS_UP else i * WIDTH + j), total, (i < F) & (j < WIDTH))
    else:
        tl.store(folded + (i // 2 * WIDTH + j) * 2 + i % 2, total, (i < 2 * C) & (j < WIDTH))


def declines(wide: Tensor, down: Tensor) -> str | None:
    if wide.shape[2] > _MOST_CHANNELS:
        return f"there are {wide.shape[2]} channels, and the limit is {_MOST_CHANNELS}"
    return "one sample has 2^30 elements or more" if (wide.shape[1] + 64) * (wide.shape[2] + 64) >= 2**30 else None


def _multiply(a: Tensor, b: Tensor, out: Tensor, precision: str, accumulate: bool = False) -> Tensor:
    (batch, m, n), b_strides = out.shape, b.stride() if b.ndim == 3 else (0, *b.stride())
    block_n = min(power_of_two(n, least=16), 64)
    _product[(batch * cdiv(m, 64) * cdiv(n, block_n),)](
        a, b, out, m, n, a.shape[2], *a.stride(), *b_strides, out.stride(0), accumulate, block_n, precision,
        num_stages=2,
    )  # fmt: skip
    return out


def _launch_fold(weight: Tensor, folded: Tensor, is_up: bool, back: bool) -> Tensor:
    channels, width = folded.shape[0], folded.shape[1] // 2
    rows = channels // 2 + 1 if back else 2 * channels
    _fold[(cdiv(rows, 32) * cdiv(width, 32),)](
        weight, folded, channels, width, is_up, channels**-0.5, back, num_warps=2, num_stages=1
    )
    return weight if back else folded


def _folded(weight: Tensor, channels: int, spectral: bool, is_up: bool) -> Tensor:
    """[channels, width * parts]"""
    if not spectral:
        return weight.T if is_up else weight
    return _launch_fold(weight, weight.new_empty(channels, 2 * weight.shape[0 if is_up else 1]), is_up, back=False)


def _weight_grad(wide: Tensor, thin: Tensor, weight: Tensor, spectral: bool, is_up: bool) -> Tensor:
    sums = thin.new_empty(min(len(wide), _MOST_SUMS), wide.shape[2], thin.shape[2])
    for start in range(0, len(wide), _MOST_SUMS):
        left, right = wide[start : start + _MOST_SUMS], thin[start : start + _MOST_SUMS]
        _multiply(left.mT, right, sums[: len(left)], precision_for(wide.dtype), accumulate=start > 0)
    total = sums.sum(0)
    if not spectral:
        return total.T if is_up else total
    return _launch_fold(torch.empty_like(weight), total, is_up, back=True)


def narrow(
    wide: Tensor, weight: Tensor, spectral: bool, is_up: bool, thin: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    with on_device_of(wide):
        folded = _folded(weight, wide.shape[2], spectral, is_up)
        # The projection magnifies an error in its input by the inverse of the gap.
        precision = precision_for(wide.dtype) if is_up else "tf32x3"
        out = _multiply(wide, folded, weight.new_empty(*wide.shape[:2], folded.shape[1]), precision)
        weight_grad = None if thin is None else _weight_grad(wide, thin.flatten(2), weight, spectral, is_up)
    return out.unflatten(2, (-1, 1 + spectral)), weight_grad


def widen(
    thin: Tensor, weight: Tensor, spectral: bool, is_up: bool, out: Tensor | None, accumulate: bool,
    wide: Tensor | None = None,
) -> Tensor | None:  # fmt: skip
    with on_device_of(thin):
        thin = thin.flatten(2)
        if out is not None:
            _multiply(thin, _folded(weight, out.shape[2], spectral, is_up).T, out, precision_for(out.dtype), accumulate)
        return None if wide is None else _weight_grad(wide, thin, weight, spectral, is_up)
