"""The products around the eigensolver: the Gram matrix, the projection and its gradient. x is [batch, M, N].

A complex matrix is read as the real one [M, 2 N] that it is in memory, and a complex right-hand factor as its real
embedding, with 2 x 2 blocks (re, im; -im, re). So WIDTH = PARTS N and KEPT = PARTS rank. The Gram matrix is
float64, and the other products are three-pass TF32 for every dtype: they are thin, and the launches cost more.
Tiles are 32 x 32 throughout, which spreads a batch of 16 over the whole GPU.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import jacobi
from .common import cdiv, dot, on_device_of, store
from .definitions import NOISE, TIE, wide_dtype
from .launching import Launcher

_LARGEST_SIDE = 128
_TILE = 32
TILE = tl.constexpr(_TILE)


@triton.jit
def _tile_of(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, and its tile's rows and columns."""
    DOWN: tl.constexpr = (ROWS + TILE - 1) // TILE
    ACROSS: tl.constexpr = (COLUMNS + TILE - 1) // TILE
    program, span = tl.program_id(0), tl.arange(0, TILE)
    return (
        (program // (DOWN * ACROSS)).to(tl.int64),
        program // ACROSS % DOWN * TILE + span,
        program % ACROSS * TILE + span,
    )


@triton.jit
def _block(x: tl.tensor, rows: tl.tensor, columns: tl.tensor, M: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    inside = (rows[:, None] < M) & (columns[None, :] < WIDTH)
    return tl.load(x + rows[:, None] * WIDTH + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def _embedded(
    vectors: tl.tensor, i: tl.tensor, j: tl.tensor, END: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """Entries (i, j) of the vectors' embedding, zero from column END on."""
    if PARTS == 2:
        entry = tl.load(vectors + i // 2 * WIDTH + (j ^ (i % 2)), (i < WIDTH) & (j < END), 0.0).to(tl.float32)
        entry = tl.where(i % 2 > j % 2, -entry, entry)
    else:
        entry = tl.load(vectors + i * WIDTH + j, (i < WIDTH) & (j < END), 0.0).to(tl.float32)
    return entry


@triton.jit
def _scale_of(values: tl.tensor) -> tl.tensor:
    """About 1 / sigma_1, as a normal float32."""
    return (1 / tl.minimum(tl.maximum(tl.load(values), 1e-37), 1e37)).to(tl.float32)


@Launcher
@triton.jit
def _gram(x: tl.tensor, gram: tl.tensor, M: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """One program computes a tile of X^T X. float32's squares fit float64, so there is no scale."""
    matrix, i, j = _tile_of(WIDTH, WIDTH)
    x += matrix * (M * WIDTH)
    total = tl.zeros((TILE, TILE), tl.float64)
    for start in range(0, M, TILE):
        rows = start + tl.arange(0, TILE)
        left, right = _block(x, rows, i, M, WIDTH).to(tl.float64), _block(x, rows, j, M, WIDTH).to(tl.float64)
        total = tl.dot(tl.trans(left), right, total, input_precision="ieee", out_dtype=tl.float64)
    inside = (i[:, None] < WIDTH) & (j[None, :] < WIDTH)
    tl.store(gram + matrix * (WIDTH * WIDTH) + i[:, None] * WIDTH + j[None, :], total, inside)


@Launcher
@triton.jit
def _project(
    x: tl.tensor, grad: tl.tensor, vectors: tl.tensor, values: tl.tensor, lifted: tl.tensor, out: tl.tensor,
    M: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes a tile of (X K) K^H or, given `grad` and Z = `lifted`, of (G K + X Z) K^H + (X K) Z^H."""
    matrix, rows, columns = _tile_of(M, WIDTH)
    x += matrix * (M * WIDTH)
    vectors += matrix * (WIDTH * WIDTH // PARTS)
    scale = _scale_of(values + matrix * (WIDTH // PARTS))
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, KEPT, TILE):
        k = first + tl.arange(0, TILE)
        xk, turned = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, WIDTH, TILE):
            i = start + tl.arange(0, TILE)
            kept = _embedded(vectors, i[:, None], k[None, :], KEPT, WIDTH, PARTS)
            block = _block(x, rows, i, M, WIDTH) * scale
            xk = dot(block, kept, xk, "tf32x3")
            if grad is not None:
                turned = dot(_block(grad + matrix * (M * WIDTH), rows, i, M, WIDTH), kept, turned, "tf32x3")
                turned = dot(block, _block(lifted + matrix * (WIDTH * KEPT), i, k, WIDTH, KEPT), turned, "tf32x3")
        kept_t = _embedded(vectors, columns[None, :], k[:, None], KEPT, WIDTH, PARTS)
        if grad is not None:
            lifted_t = tl.trans(_block(lifted + matrix * (WIDTH * KEPT), columns, k, WIDTH, KEPT))
            total = dot(xk, lifted_t, dot(turned, kept_t, total, "tf32x3"), "tf32x3")
        else:
            total = dot(xk, kept_t, total, "tf32x3")
    if grad is None:
        total = total / scale
    inside = (rows[:, None] < M) & (columns[None, :] < WIDTH)
    store(out + matrix * (M * WIDTH) + rows[:, None] * WIDTH + columns[None, :], total, inside)


@Launcher
@triton.jit
def _rotate(
    x: tl.tensor, grad: tl.tensor, vectors: tl.tensor, values: tl.tensor, rotated: tl.tensor,
    M: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes a tile of X V and of G V, side by side in `rotated`, [batch, 2, M, WIDTH]."""
    matrix, rows, columns = _tile_of(M, WIDTH)
    scale = _scale_of(values + matrix * (WIDTH // PARTS))
    xv, gv = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, WIDTH, TILE):
        i = start + tl.arange(0, TILE)
        v = _embedded(vectors + matrix * (WIDTH * WIDTH // PARTS), i[:, None], columns[None, :], WIDTH, WIDTH, PARTS)
        xv = dot(_block(x + matrix * (M * WIDTH), rows, i, M, WIDTH) * scale, v, xv, "tf32x3")
        gv = dot(_block(grad + matrix * (M * WIDTH), rows, i, M, WIDTH), v, gv, "tf32x3")
    at = rotated + matrix * (2 * M * WIDTH) + rows[:, None] * WIDTH + columns[None, :]
    inside = (rows[:, None] < M) & (columns[None, :] < WIDTH)
    tl.store(at, xv, inside)
    tl.store(at + M * WIDTH, gv, inside)


@Launcher
@triton.jit
def _lift(
    rotated: tl.tensor, vectors: tl.tensor, values: tl.tensor, lifted: tl.tensor,
    M: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr, PARTS: tl.constexpr,
    TIE: tl.constexpr, NOISE: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes a tile of Z = D [((X D)^H (G K) + (G D)^H (X K)) / gaps]."""
    matrix, i, k = _tile_of(WIDTH, KEPT)
    xv, gv = rotated + matrix * (2 * M * WIDTH), rotated + (2 * matrix + 1) * (M * WIDTH)
    values += matrix * (WIDTH // PARTS)
    scale = _scale_of(values)
    top, kept = tl.load(values) * scale, (tl.load(values + k // PARTS, k < KEPT, 0.0) * scale)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(KEPT, WIDTH, TILE):
        d = first + tl.arange(0, TILE)
        turn = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, M, TILE):
            rows = start + tl.arange(0, TILE)
            turn = dot(tl.trans(_block(xv, rows, d, M, WIDTH)), _block(gv, rows, k, M, WIDTH), turn, "tf32x3")
            turn = dot(tl.trans(_block(gv, rows, d, M, WIDTH)), _block(xv, rows, k, M, WIDTH), turn, "tf32x3")
        if PARTS == 2:  # from the real product to the complex one's embedding: add each 2 x 2 block's opposite corner
            opposite = tl.reshape(tl.flip(tl.flip(tl.reshape(turn, (TILE // 2, 2, TILE // 2, 2)), 1), 3), (TILE, TILE))
            turn += tl.where(d[:, None] % 2 == k[None, :] % 2, opposite, -opposite)
        dropped = (tl.load(values + d // PARTS, d < WIDTH, 0.0) * scale)[:, None]
        gap = kept * kept - dropped * dropped
        damped = tl.where(gap > 0, tl.maximum(gap, kept * kept * TIE + top * top * NOISE), 1.0)
        turn *= (tl.maximum(gap, 0.0) / (damped * damped)).to(tl.float32)
        basis = _embedded(vectors + matrix * (WIDTH * WIDTH // PARTS), i[:, None], d[None, :], WIDTH, WIDTH, PARTS)
        total = dot(basis, turn, total, "tf32x3")
    inside = (i[:, None] < WIDTH) & (k[None, :] < KEPT)
    tl.store(lifted + matrix * (WIDTH * KEPT) + i[:, None] * KEPT + k[None, :], total, inside)


def declines(x: Tensor, rank: int) -> str | None:
    if x.shape[2] > _LARGEST_SIDE:
        return f"min(m, n) is {x.shape[2]}, and the limit is {_LARGEST_SIDE}"
    return "one matrix has 2^28 elements or more" if x.shape[1] * x.shape[2] >= 2**28 else None


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _grid(batch: int, rows: int, columns: int) -> tuple[int]:
    return (batch * cdiv(rows, _TILE) * cdiv(columns, _TILE),)


def forward(x: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    batch, m, n = x.shape
    parts = 1 + x.is_complex()
    width = parts * n
    out, vectors = torch.empty_like(x), x.new_empty(batch, n, n, dtype=wide_dtype(x))
    gram, values = x.new_empty(batch, width, width, dtype=torch.float64), x.new_empty(batch, n, dtype=torch.float64)
    real_x, real_vectors = _real(x), _real(vectors)
    with on_device_of(x):
        # Triton cannot compile a float64 product whose operands were loaded as 16 bits.
        _gram[_grid(batch, width, width)](real_x.float(), gram, m, width, num_stages=2)
        jacobi.solve(gram, real_vectors, values)
        _project[_grid(batch, m, width)](
            real_x, None, real_vectors, values, None, _real(out), m, width, parts * rank, parts, num_stages=2
        )
    return out, vectors, values


def backward(
    grad: Tensor, x: Tensor, vectors: Tensor, values: Tensor, rank: int, needs: Sequence[bool]
) -> tuple[Tensor]:
    batch, m, n = x.shape
    parts = 1 + x.is_complex()
    width, kept = parts * n, parts * rank
    x_grad = torch.empty_like(x)
    rotated = x.new_empty(batch, 2, m, width, dtype=torch.float32)
    lifted = rotated.new_empty(batch, width, kept)
    x, grad, vectors = _real(x), _real(grad), _real(vectors)
    with on_device_of(x):
        _rotate[_grid(batch, m, width)](x, grad, vectors, values, rotated, m, width, parts, num_stages=2)
        _lift[_grid(batch, width, kept)](
            rotated, vectors, values, lifted, m, width, kept, parts, TIE, NOISE, num_stages=2
        )
        _project[_grid(batch, m, width)](
            x, grad, vectors, values, lifted, _real(x_grad), m, width, kept, parts, num_stages=2
        )
    return (x_grad,)
