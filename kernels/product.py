"""A batch of matrix products on parts of larger arrays. No size is compiled in, so one kernel serves every batch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, dot, store
from .launching import Launcher


class Operand(NamedTuple):
    """A batch of matrices in `array`. `unit` divides the three offsets, and a row holds whole units."""

    array: Tensor
    start: int
    row: int
    matrix: int
    unit: int
    transposed: bool = False


@triton.jit
def _tile(
    first: tl.tensor, row: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    UNIT: tl.constexpr, TRANSPOSED: tl.constexpr, SMALL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers [i, j], and which exist. Counting in units shows the compiler that it may load whole vectors."""
    row = row if SMALL else row.to(tl.int64)
    if TRANSPOSED:
        at = j[None, :] * row * UNIT + i[:, None]
        inside = (i[:, None] < tl.cdiv(rows, UNIT) * UNIT) & (j[None, :] < columns)
    else:
        at = i[:, None] * row * UNIT + j[None, :]
        inside = (i[:, None] < rows) & (j[None, :] < tl.cdiv(columns, UNIT) * UNIT)
    return first + at, inside


_SIZES = [
    "m",
    "n",
    "k",
    "piece",
    "scales_start",
    "adds",
    *(f"{x}_{y}" for x in ("a", "b", "c") for y in ("start", "row", "matrix")),
]


@Launcher
@triton.jit(do_not_specialize=_SIZES)
def _product(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, scales: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    piece: tl.tensor, scales_start: tl.tensor, adds: tl.tensor, a_start: tl.tensor, a_row: tl.tensor,
    a_matrix: tl.tensor, b_start: tl.tensor, b_row: tl.tensor, b_matrix: tl.tensor, c_start: tl.tensor,
    c_row: tl.tensor, c_matrix: tl.tensor, A_UNIT: tl.constexpr, B_UNIT: tl.constexpr, C_UNIT: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, SMALL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes a tile of one matrix of c. Offsets are in units."""
    program, down, across = tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    matrix = (program // (down * across)).to(tl.int64)
    i, j = program % down * BLOCK_M + tl.arange(0, BLOCK_M), program // down % across * BLOCK_N + tl.arange(0, BLOCK_N)
    a += (a_start + matrix * a_matrix) * A_UNIT
    b += (b_start + matrix * b_matrix) * B_UNIT
    depth = tl.where(piece > 0, tl.minimum(piece, k - matrix.to(tl.int32) * piece), k)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, depth, BLOCK_K):
        p = start + tl.arange(0, BLOCK_K)
        left, in_left = _tile(a, a_row, i, p, m, depth, A_UNIT, A_TRANSPOSED, SMALL)
        right, in_right = _tile(b, b_row, p, j, depth, n, B_UNIT, B_TRANSPOSED, SMALL)
        total = dot(tl.load(left, in_left, 0.0), tl.load(right, in_right, 0.0), total, PRECISION)
    out, inside = _tile(c + (c_start + matrix * c_matrix) * C_UNIT, c_row, i, j, m, n, C_UNIT, False, SMALL)
    if scales is not None:
        total *= tl.load(scales + scales_start + matrix)
        if c.dtype.element_ty == tl.float32 and adds != 0:
            total += tl.load(out, inside)
    store(out, total, inside)


def product(
    a: Operand, b: Operand, c: Operand, sizes: tuple[int, int, int, int], precision: str, tile: tuple[int, ...],
    scales: Tensor | None = None, adds: bool = False, scales_start: int = 0, piece: int = 0, small: bool = False,
) -> None:  # fmt: skip
    """c = a b. With `scales` each matrix is times its own, and with `adds` too it is added to a float32 c.

    Args:
        sizes: the batch, m, n and k.
        tile: of m, n and k, then the warps and the stages.
        small: no matrix spans 2^31 elements, which saves registers.
        piece: the batch is runs of k that are this long.
    """
    batch, m, n, k = sizes
    _product[(batch * cdiv(m, tile[0]) * cdiv(n, tile[1]),)](
        a.array, b.array, c.array, scales, m, n, k, piece, scales_start, int(adds),
        *[offset // x.unit for x in (a, b, c) for offset in x[1:4]], a.unit, b.unit, c.unit, a.transposed, b.transposed,
        small, precision, *tile[:3], num_warps=tile[3], num_stages=tile[4],
    )  # fmt: skip
