"""A 2-D transform, an edit of the spectrum and the inverse, in three passes over [planes, height, width, channels].

The first is a dense real transform of the height, into planes of [height // 2 + 1, 2, width, channels]. A line is one
height frequency of one channel. The second belongs to the op: it transforms lines along the width in two factors of at
most 32, edits them, and transforms them back in place. The third is the first, transposed.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, dot, on_device_of, power_of_two, store
from .dft import complex_table, conjugate, cosine, multiply, real_table, transform
from .launching import Launcher

_LARGEST_FACTOR = 32
_LARGEST_HEIGHT = 1024

_kept_tables: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}


@Launcher
@triton.jit
def _height_tables(tables: tl.tensor, H: tl.constexpr, SIDE: tl.constexpr, SCALE: tl.constexpr) -> None:
    """One program writes a row of the transform's table and of the inverse's, each [SIDE, SIDE]."""
    row, column = tl.program_id(0), tl.arange(0, 2 * SCALE)
    store(tables + row * SIDE + column, real_table(column, row, H, SCALE), column < SIDE)
    store(tables + (SIDE + row) * SIDE + column, real_table(row, column, H, 1), column < SIDE)


@Launcher
@triton.jit
def _height_pass(
    tables: tl.tensor, source: tl.tensor, out: tl.tensor, ends: tl.tensor, INVERSE: tl.constexpr, SIDE: tl.constexpr,
    M: tl.constexpr, K: tl.constexpr, N: tl.constexpr, STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes a tile of out[plane] = table[M, K] source[plane][K, N]. Neighbours share the source.
    The user's planes lie STRIDE apart."""
    ROWS: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    COLUMNS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0)
    plane = (program // (ROWS * COLUMNS)).to(tl.int64)
    m = (program % ROWS * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    n = (program // ROWS % COLUMNS * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    source += plane * (K * N if INVERSE else STRIDE)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        table = tl.load(tables + (INVERSE * SIDE + m) * SIDE + k[None, :])
        total = dot(table, tl.load(source + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0), total, PRECISION)
    if ends is not None:
        low, high = tl.load(ends + 2 * plane).to(tl.float32), tl.load(ends + 2 * plane + 1).to(tl.float32)
        total = tl.where(total < low, low, tl.where(total > high, high, total))  # NaN stays
    store(out + plane * (STRIDE if INVERSE else M * N) + m * N + n, total, (m < M) & (n < N))


@triton.jit
def line_layout(
    h: tl.tensor, c: tl.tensor, H: tl.constexpr, C: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    BLOCK_1: tl.constexpr, BLOCK_2: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The offsets of some lines' real parts in a plane, and which exist; their width frequencies, and which exist."""
    n2, n1 = tl.arange(0, BLOCK_2)[None, :, None], tl.arange(0, BLOCK_1)[None, None, :]
    offsets, inside = (2 * h * (N1 * N2) + n1 * N2 + n2) * C + c, (h <= H // 2) & (n1 < N1) & (n2 < N2)
    if N2 > 1:
        k1, k2 = tl.arange(0, BLOCK_1)[None, :, None], tl.arange(0, BLOCK_2)[None, None, :]
        w, in_spectrum = k1 + N1 * k2, (h <= H // 2) & (k1 < N1) & (k2 < N2)
    else:
        w, in_spectrum = n1, inside
    return offsets, inside, w, in_spectrum


@triton.jit
def line_tables(
    N1: tl.constexpr, N2: tl.constexpr, BLOCK_1: tl.constexpr, BLOCK_2: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each factor's transform, and the twiddles between them."""
    turns = tl.arange(0, BLOCK_1)[None, None, :] * tl.arange(0, BLOCK_2)[None, :, None]
    return complex_table(N1, BLOCK_1), complex_table(N2, BLOCK_2), cosine(turns, 0, N1 * N2), cosine(turns, 1, N1 * N2)


@triton.jit
def line_spectrum(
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


@triton.jit
def store_line(
    pointers: tl.tensor, spectrum: tl.tensor, inside: tl.tensor, first_table: tl.tensor, second_table: tl.tensor,
    twiddle_re: tl.tensor, twiddle_im: tl.tensor, PART: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The way back from `line_spectrum`, unnormalised."""
    x = conjugate(spectrum)
    if pointers.shape[1] > 1:
        halfway = tl.permute(transform(x, second_table, PRECISION), 0, 2, 1, 3)
        x = multiply(halfway * pointers.shape[1], twiddle_re, twiddle_im)
    re, im = tl.split(transform(x, first_table, PRECISION) * pointers.shape[2])
    store(pointers, re, inside)
    store(pointers + PART, -im, inside)


def factor_block(factor: int) -> int:
    return power_of_two(factor, least=8)  # 16 interleaved values, the least depth of a product


@cache
def _factors(width: int) -> tuple[int, int] | None:
    """The split with the least padding; then the widest second factor, which is the contiguous one."""
    if width <= _LARGEST_FACTOR:
        return width, 1
    pairs = [(width // n, n) for n in range(2, _LARGEST_FACTOR + 1) if width % n == 0 and width <= n * _LARGEST_FACTOR]
    return min(
        pairs, key=lambda p: (factor_block(p[0]) * factor_block(p[1]), max(map(factor_block, p)), -p[1]), default=None
    )


def beyond_limits(height: int, width: int, channels: int) -> str | None:
    if height > _LARGEST_HEIGHT:
        return f"the first transformed length is {height}, and the limit is {_LARGEST_HEIGHT}"
    if _factors(width) is None:
        return f"the second transformed length, {width}, is not a product of two factors of at most {_LARGEST_FACTOR}"
    if (height + 2) * (width + 2) * channels >= 2**30:
        return "one sample has 2^30 elements or more"
    return None


def _height_scale(height: int) -> int:
    return power_of_two(height, least=32)


def _new_tables(height: int, dtype: torch.dtype, device: torch.device, wait: bool) -> Tensor:
    side = 64 * cdiv(2 * (height // 2 + 1), 64)
    tables = torch.empty(2, side, side, dtype=dtype, device=device)
    with on_device_of(tables):
        _height_tables[(side,)](tables, height, side, _height_scale(height))
        if wait and tables.is_cuda:
            torch.cuda.current_stream().synchronize()
    return tables


def _tables(height: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once, finished before any stream reads them, and never freed, since a CUDA graph may hold their address."""
    if (key := (height, dtype, device)) not in _kept_tables:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return _new_tables(*key, wait=False)
        with ThreadPoolExecutor(1) as apart:  # from any memory pool that compiled code has set for this thread
            _kept_tables.setdefault(key, apart.submit(_new_tables, *key, wait=True).result())
    return _kept_tables[key]


def plane_stride(x: Tensor, size: int) -> int:
    """Samples of one plane each may lie any distance apart."""
    return size if x.is_contiguous() else x.stride(0)


class Passes:
    """The two height passes for tensors shaped as `like`, and the tile that suits the pass between them."""

    def __init__(self, like: Tensor, height: int, width: int, channels: int, precision: str) -> None:
        self.precision, self.height, self.stride = precision, height, plane_stride(like, height * width * channels)
        self.rows, self.columns = 2 * (height // 2 + 1), width * channels
        self.planes = like.numel() // (height * self.columns)
        self.tables = _tables(height, torch.bfloat16 if precision == "bf16" else torch.float32, like.device)
        n1, n2 = _factors(width) or (0, 0)
        block_1, block_2 = factor_block(n1), factor_block(n2) if n2 > 1 else 1
        lines = 1024 // (block_1 * block_2)
        # More warps would repeat each other's products, but fewer would spill the largest tables in float32.
        self.warps = 8 if precision != "bf16" and lines == 1 else 4
        self.tile = n1, n2, block_1, block_2, lines
        self.line_blocks = cdiv(self.rows // 2 * channels, lines)  # in a plane
        self.scale = _height_scale(height) * block_1 * block_2  # what the tables divide a spectrum by

    def down(self, x: Tensor) -> Tensor:
        return self._launch(x, self.tables.new_empty(self.planes, self.rows, self.columns), False, None)

    def up(self, planes: Tensor, out: Tensor, ends: Tensor | None = None) -> Tensor:
        """`ends`, [planes, 2], are what each plane is clipped to."""
        return self._launch(planes, out, True, ends)

    def _launch(self, source: Tensor, out: Tensor, inverse: bool, ends: Tensor | None) -> Tensor:
        m, k = (self.height, self.rows) if inverse else (self.rows, self.height)
        narrow = self.precision == "bf16"
        block_m = min(power_of_two(m, least=16), 64)
        block_n = min(power_of_two(self.columns, least=32), 128 if narrow else 64)
        _height_pass[(self.planes * cdiv(m, block_m) * cdiv(self.columns, block_n),)](
            self.tables, source, out, ends, int(inverse), self.tables.shape[1], m, k, self.columns, self.stride,
            block_m, block_n, 32, self.precision, num_stages=3 if narrow else 2,
        )  # fmt: skip
        return out
