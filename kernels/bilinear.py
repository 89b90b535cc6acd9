"""Bilinear pooling and classification on tensor cores.

Every kernel works on tiles [samples, channels of a, channels of b] of the feature, which exist only in registers.
The sample axis inside a tile is what lets one weight tile serve many samples through a tensor-core product, for any
number of classes. The backward recomputes tiles in three launches, one per gradient, each looping over the axis that
its gradient sums over: no sum crosses programs, so results repeat exactly.

The operands come from L2, so tiles are as large as lets two programs share a multiprocessor. Where a program's own
channels fit its registers (HOLDS), it loads them once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .bilinear_tile import (
    STATS,
    exact_outer_product,
    outer_product,
    pack,
    positions_of,
    rows_of,
    scaled_eps,
    signed_root,
    times,
)
from .common import cdiv, dot, on_device_of, operand_dtype, power_of_two, precision_for, split, store

_CHUNK, _CHANNELS = 8, 32  # what samples and channels are padded to: the largest tile sides
_FEW_CLASSES = 8  # one block of them, which leaves registers for larger tiles


@triton.jit(do_not_specialize=["padded_batch", "steps"])
def _accumulate(
    a: tl.tensor, b: tl.tensor, stats: tl.tensor, weight: tl.tensor, sums: tl.tensor,
    padded_batch: tl.tensor, steps: tl.tensor, eps: tl.tensor,
    CA: tl.constexpr, CB: tl.constexpr, P: tl.constexpr, PADDED_A: tl.constexpr, PADDED_B: tl.constexpr,
    PADDED_P: tl.constexpr, BLOCK_P: tl.constexpr, PRECISION: tl.constexpr, SIGN: tl.constexpr,
    K: tl.constexpr, S: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, BLOCK_K: tl.constexpr,
    HOLDS: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums |y|^2 and BLOCK_K unnormalised logits of S samples, over ROWS channels of a and `steps`
    tiles of b. The classifier's product is batched over a's channels, which gives every warp its own share.
    `sums` is [parts, samples, K + 1]. Neighbouring programs share their weights."""
    CLASS_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K if K > 0 else 1
    program, chunks = tl.program_id(0), padded_batch // S
    samples = (program % chunks * S + tl.arange(0, S)).to(tl.int64)
    class_block, part = program // chunks % CLASS_BLOCKS, program // chunks // CLASS_BLOCKS
    i, first = part % (PADDED_A // ROWS) * ROWS + tl.arange(0, ROWS), part // (PADDED_A // ROWS) * steps * COLS
    k = class_block * BLOCK_K + tl.arange(0, BLOCK_K)
    left, epsilon = rows_of(a, samples, i, PADDED_A, PADDED_P), scaled_eps(stats, samples, eps, P)
    if HOLDS:
        left = positions_of(left, 0, PADDED_P)
    squares, logits = tl.zeros((S, ROWS), tl.float32), tl.zeros((ROWS, S, BLOCK_K), tl.float32)
    for start in range(first, tl.minimum(first + steps * COLS, PADDED_B), COLS):
        j = start + tl.arange(0, COLS)
        right = rows_of(b, samples, j, PADDED_B, PADDED_P)
        if HOLDS:
            m = times(left, positions_of(right, 0, PADDED_P), None, PRECISION)
        else:
            m = outer_product(left, right, PADDED_P, BLOCK_P, PRECISION)
        y = signed_root(m, epsilon, SIGN)[0]
        squares += tl.sum(y * y, 2)
        if weight is not None:
            at = k[None, None, :].to(tl.int64) * (CA * CB) + i[:, None, None] * CB + j[None, :, None]
            inside = (k[None, None, :] < K) & (i[:, None, None] < CA) & (j[None, :, None] < CB)
            logits = dot(tl.permute(y, 1, 0, 2), tl.load(weight + at, inside, 0.0), logits, PRECISION)
    sums += (part.to(tl.int64) * padded_batch + samples) * (K + 1)
    tl.store(sums + K, tl.sum(squares, 1), class_block == 0)
    if weight is not None:
        tl.store(sums[:, None] + k[None, :], tl.sum(logits, 0), k[None, :] < K)


@triton.jit
def _sum_parts(at: tl.tensor, inside: tl.tensor, parts: tl.tensor, stride: tl.tensor) -> tl.tensor:
    total = tl.zeros((64, at.shape[0]), tl.float32)
    for start in range(0, parts, 64):
        part = (start + tl.arange(0, 64))[:, None].to(tl.int64)
        total += tl.load(at[None, :] + part * stride, (part < parts) & inside[None, :], 0.0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["padded_batch", "parts"])
def _normalise(
    sums: tl.tensor,
    logits: tl.tensor,
    inverse_norm: tl.tensor,
    padded_batch: tl.tensor,
    parts: tl.tensor,
    K: tl.constexpr,
) -> None:
    """One program finishes one sample."""
    sample, span = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    sums += sample * (K + 1)
    squares = tl.sum(_sum_parts(sums + K + span, span == 0, parts, padded_batch * (K + 1)))
    scale = tl.where(squares == 0, 0.0, 1 / tl.sqrt_rn(tl.where(squares == 0, 1.0, squares)))
    tl.store(inverse_norm + sample, scale)
    if logits is not None:
        for start in range(0, K, 16):
            k = start + span
            tl.store(logits + sample * K + k, _sum_parts(sums + k, k < K, parts, padded_batch * (K + 1)) * scale, k < K)


@triton.jit
def _write_feature(
    a: tl.tensor, b: tl.tensor, stats: tl.tensor, inverse_norm: tl.tensor, out: tl.tensor, eps: tl.tensor,
    CA: tl.constexpr, CB: tl.constexpr, P: tl.constexpr, PADDED_A: tl.constexpr, PADDED_B: tl.constexpr,
    PADDED_P: tl.constexpr, BLOCK_P: tl.constexpr, PRECISION: tl.constexpr, SIGN: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes a SIDE x SIDE tile of one sample's z. Recomputing it is cheaper than reading y back."""
    DOWN: tl.constexpr = (CA + SIDE - 1) // SIDE
    ACROSS: tl.constexpr = (CB + SIDE - 1) // SIDE
    program = tl.program_id(0)
    sample = (program // (DOWN * ACROSS)).to(tl.int64)
    i, j = program // ACROSS % DOWN * SIDE + tl.arange(0, SIDE), program % ACROSS * SIDE + tl.arange(0, SIDE)
    m = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, PADDED_P, BLOCK_P):
        p = start + tl.arange(0, BLOCK_P)
        left = tl.load(a + (sample * PADDED_A + i[:, None]) * PADDED_P + p[None, :], i[:, None] < CA, 0.0)
        right = tl.load(b + (sample * PADDED_B + j[None, :]) * PADDED_P + p[:, None], j[None, :] < CB, 0.0)
        m = dot(left, right, m, PRECISION)
    epsilon = tl.reshape(scaled_eps(stats, sample + tl.arange(0, 1), eps, P), (1, 1))
    z = signed_root(m, epsilon, SIGN)[0] * tl.load(inverse_norm + sample)
    store(out + sample * (CA * CB) + i[:, None] * CB + j[None, :], z, (i[:, None] < CA) & (j[None, :] < CB))


@triton.jit
def _feature_grad(
    grad: tl.tensor, weight: tl.tensor, samples: tl.tensor, present: tl.tensor, at: tl.tensor, inside: tl.tensor,
    FEATURES: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """z's gradient, [samples, ROWS, COLS], at the feature offsets `at`, [ROWS, COLS]."""
    S: tl.constexpr = samples.shape[0]
    SIZE: tl.constexpr = at.shape[0] * at.shape[1]
    if weight is None:
        where = grad + samples[:, None, None] * FEATURES + at[None, :, :]
        result = tl.load(where, present[:, None, None] & inside[None, :, :], 0.0).to(tl.float32)
    else:
        total = tl.zeros((SIZE, S), tl.float32)  # transposed, since a product's narrow side is its last
        for start in range(0, K, 16):
            k = start + tl.arange(0, 16)
            g = tl.load(grad + samples[None, :] * K + k[:, None], present[None, :] & (k[:, None] < K), 0.0)
            where = weight + k[:, None, None].to(tl.int64) * FEATURES + at[None, :, :]
            tile = tl.load(where, (k[:, None, None] < K) & inside[None, :, :], 0.0)
            total = dot(tl.trans(tl.reshape(tile, (16, SIZE))), g, total, PRECISION)
        result = tl.reshape(tl.trans(total), (S, at.shape[0], at.shape[1]))
    return result


@triton.jit(do_not_specialize=["batch"])
def _input_grad(
    own: tl.tensor, other: tl.tensor, stats: tl.tensor, weight: tl.tensor, grad: tl.tensor, inverse_norm: tl.tensor,
    result: tl.tensor, batch: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, OTHER_C: tl.constexpr, P: tl.constexpr, PADDED_C: tl.constexpr, PADDED_OTHER: tl.constexpr,
    PADDED_P: tl.constexpr, BLOCK_P: tl.constexpr, PRECISION: tl.constexpr, SIGN: tl.constexpr,
    K: tl.constexpr, IS_B: tl.constexpr, S: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, HELD_P: tl.constexpr,
    HOLDS: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes the gradient of ROWS channels of a (or b) for S samples, looping over the other's channels.
    Up to HELD_P positions are summed in registers. More are added into a zeroed float32 `result`; each address
    belongs to one thread, so that order is fixed too."""
    chunks = tl.cdiv(batch, S)
    samples = (tl.program_id(0) % chunks * S + tl.arange(0, S)).to(tl.int64)
    i, held = tl.program_id(0) // chunks * ROWS + tl.arange(0, ROWS), tl.arange(0, HELD_P)[None, None, :]
    present = samples < batch
    left, epsilon = rows_of(own, samples, i, PADDED_C, PADDED_P), scaled_eps(stats, samples, eps, P)
    stats += samples * STATS
    norm = tl.load(inverse_norm + samples, present, 0.0)[:, None, None]
    along, scale = tl.load(stats + 4)[:, None, None] * norm, tl.load(stats + IS_B)[:, None, None]
    cancels = tl.max(tl.load(stats + 2) + tl.load(stats + 3)) > 0
    result += samples[:, None, None] * (C * P) + i[None, :, None] * P + held
    writes = present[:, None, None] & (i[None, :, None] < C)
    total = tl.zeros((S, ROWS, HELD_P), tl.float32)
    if HOLDS:
        resident = positions_of(left, 0, PADDED_P)
    for start in range(0, PADDED_OTHER, COLS):
        j = start + tl.arange(0, COLS)
        right = rows_of(other, samples, j, PADDED_OTHER, PADDED_P)
        if PADDED_P <= HELD_P:
            others = tl.load(right[:, :, None] + held, held < PADDED_P, 0.0)
        if cancels:
            m = exact_outer_product(left, right, PADDED_P, PRECISION)
        elif HOLDS:
            m = times(resident, others, None, PRECISION)
        else:
            m = outer_product(left, right, PADDED_P, BLOCK_P, PRECISION)
        at = i[:, None] + j[None, :] * C if IS_B else i[:, None] * OTHER_C + j[None, :]
        inside = (i[:, None] < C) & (j[None, :] < OTHER_C)
        z_grad = _feature_grad(grad, weight, samples, present, at, inside, C * OTHER_C, K, PRECISION)
        y, slope = signed_root(m, epsilon, SIGN)
        m_grad = (z_grad - y * along) * norm * slope
        if PADDED_P <= HELD_P:
            total = dot(m_grad, others, total, PRECISION)
        else:
            for p in range(0, PADDED_P, HELD_P):
                part = dot(m_grad, tl.load(right[:, :, None] + p + held, p + held < PADDED_P, 0.0), None, PRECISION)
                tl.atomic_add(result + p, part * scale, writes & (p + held < P), sem="relaxed")
    if PADDED_P <= HELD_P:
        store(result, total * scale, writes & (held < P))


@triton.jit(do_not_specialize=["batch"])
def _weight_grad(
    a: tl.tensor, b: tl.tensor, stats: tl.tensor, grad: tl.tensor, inverse_norm: tl.tensor, result: tl.tensor,
    batch: tl.tensor, eps: tl.tensor,
    CA: tl.constexpr, CB: tl.constexpr, P: tl.constexpr, PADDED_A: tl.constexpr, PADDED_B: tl.constexpr,
    PADDED_P: tl.constexpr, BLOCK_P: tl.constexpr, PRECISION: tl.constexpr, SIGN: tl.constexpr,
    K: tl.constexpr, S: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program computes a ROWS x COLS tile of BLOCK_K classes' weight gradient, looping over the batch.
    A product is at least 16 deep, so the tile is cut in FOLD pieces that stand in for more samples."""
    FOLD: tl.constexpr = 16 // S
    program = tl.program_id(0)
    j, rest = program % (PADDED_B // COLS) * COLS + tl.arange(0, COLS), program // (PADDED_B // COLS)
    i, k = (
        rest % (PADDED_A // ROWS) * ROWS + tl.arange(0, ROWS),
        rest // (PADDED_A // ROWS) * BLOCK_K + tl.arange(0, BLOCK_K),
    )
    deep, wide = tl.arange(0, 16)[:, None], tl.arange(0, BLOCK_K * FOLD)[None, :]
    column = rest // (PADDED_A // ROWS) * BLOCK_K + wide // FOLD
    total = tl.zeros((ROWS * COLS // FOLD, BLOCK_K * FOLD), tl.float32)
    for start in range(0, batch, S):
        samples, row = (start + tl.arange(0, S)).to(tl.int64), (start + deep // FOLD).to(tl.int64)
        left, right = rows_of(a, samples, i, PADDED_A, PADDED_P), rows_of(b, samples, j, PADDED_B, PADDED_P)
        m = outer_product(left, right, PADDED_P, BLOCK_P, PRECISION)
        y = signed_root(m, scaled_eps(stats, samples, eps, P), SIGN)[0]
        g = tl.load(grad + row * K + column, (row < batch) & (column < K) & (deep % FOLD == wide % FOLD), 0.0)
        g *= tl.load(inverse_norm + row, row < batch, 0.0)
        total = dot(tl.trans(tl.reshape(y, (16, ROWS * COLS // FOLD))), g, total, PRECISION)
    at = k[:, None, None].to(tl.int64) * (CA * CB) + i[None, :, None] * CB + j[None, None, :]
    inside = (k[:, None, None] < K) & (i[None, :, None] < CA) & (j[None, None, :] < CB)
    tl.store(result + at, tl.reshape(tl.trans(total), (BLOCK_K, ROWS, COLS)), inside)


@dataclass(frozen=True)
class _Packed:
    """The packed operands, with the constants that every kernel takes after its run-time arguments."""

    a: Tensor
    b: Tensor
    stats: Tensor
    channels: tuple[int, int]
    positions: int
    block_p: int
    precision: str
    sign_root: bool

    @property
    def holds(self) -> bool:
        return self.precision == "bf16" and self.a.shape[2] <= 64

    def operand(self, weight: Tensor | None) -> Tensor | None:
        """Rounded once, as its products would round it, since every chunk of samples reads it."""
        return None if weight is None else weight.to(self.a.dtype)

    def constants(self, swapped: bool = False) -> tuple[Any, ...]:
        order = -1 if swapped else 1
        padded = (self.a.shape[1], self.b.shape[1])[::order]
        return (
            *self.channels[::order],
            self.positions,
            *padded,
            self.a.shape[2],
            self.block_p,
            self.precision,
            self.sign_root,
        )


def _pack(a: Tensor, b: Tensor, sign_root: bool, grad: Tensor | None = None, out: Tensor | None = None) -> _Packed:
    (batch, channels_a, positions), channels_b = a.shape, b.shape[1]
    block_p = 32 if a.dtype == torch.bfloat16 and positions > 16 else 16
    samples, padded_p = _CHUNK * cdiv(batch, _CHUNK), block_p * cdiv(positions, block_p)
    padded = [_CHANNELS * cdiv(c, _CHANNELS) for c in (channels_a, channels_b)]
    packed_a, packed_b = (a.new_empty(samples, c, padded_p, dtype=operand_dtype(a.dtype)) for c in padded)
    stats = a.new_empty(samples, STATS.value, dtype=torch.float32)
    pack[(3 * samples,)](
        a, b, grad, out, packed_a, packed_b, stats, batch, channels_a, channels_b, positions,
        0 if out is None else out.shape[1], *padded, padded_p, num_warps=8,
    )  # fmt: skip
    return _Packed(
        packed_a, packed_b, stats, (channels_a, channels_b), positions, block_p, precision_for(a.dtype), sign_root
    )


def _class_block(classes: int) -> int:
    return min(power_of_two(classes, least=8), 32)


def declines(a: Tensor, b: Tensor, *_: Any) -> str | None:
    sides = a.shape[1] + _CHANNELS, b.shape[1] + _CHANNELS
    if max(sides[0] * sides[1], max(sides) * (a.shape[2] + 32)) >= 2**30:
        return "one sample's input or feature has 2^30 elements or more"
    return None


def forward(a: Tensor, b: Tensor, weight: Tensor | None, eps: float, sign_root: bool) -> tuple[Tensor, Tensor]:
    batch, classes = a.shape[0], 0 if weight is None else weight.shape[0]
    inverse_norm = a.new_empty(batch, dtype=torch.float32)
    logits = None if weight is None else weight.new_empty(batch, classes)
    with on_device_of(a):
        packed = _pack(a, b, sign_root)
        samples, block_k = packed.a.shape[0], _class_block(classes)
        s, i, j = 8, 32 if classes <= _FEW_CLASSES else 16, 16
        tiles_a = packed.a.shape[1] // i
        programs = samples // s * max(cdiv(classes, block_k), 1) * tiles_a
        pieces, steps = split(packed.b.shape[1] // j, 2 * programs)  # one wave: each piece loads a again
        sums = inverse_norm.new_empty(pieces * tiles_a, samples, classes + 1)
        _accumulate[(programs * pieces,)](
            packed.a, packed.b, packed.stats, packed.operand(weight), sums, samples, steps, eps, *packed.constants(),
            classes, s, i, j, block_k, packed.holds,
            num_warps=4 if packed.holds or classes <= _FEW_CLASSES else 8, num_stages=1,
        )  # fmt: skip
        _normalise[(batch,)](sums, logits, inverse_norm, samples, len(sums), classes)
        if logits is not None:
            return logits, inverse_norm
        out = a.new_empty(batch, a.shape[1] * b.shape[1])
        _write_feature[(batch * cdiv(a.shape[1], 64) * cdiv(b.shape[1], 64),)](
            packed.a, packed.b, packed.stats, inverse_norm, out, eps, *packed.constants(), 64, num_stages=2
        )
        return out, inverse_norm


def backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    weight: Tensor | None,
    out: Tensor,
    inverse_norm: Tensor,
    eps: float,
    sign_root: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    batch, classes = a.shape[0], 0 if weight is None else weight.shape[0]

    def input_grad(x: Tensor, is_b: bool) -> Tensor:
        own, other = (packed.b, packed.a) if is_b else (packed.a, packed.b)
        held = min(power_of_two(own.shape[2]), 64)
        result = torch.empty_like(x) if own.shape[2] <= held else torch.zeros_like(x, dtype=torch.float32)
        # Many classes make the weights most of the traffic, and only more samples share those.
        s, i, j = (4, 32 if packed.holds else 16, 16) if classes <= _FEW_CLASSES else (8, 16, 16)
        _input_grad[(cdiv(batch, s) * (own.shape[1] // i),)](
            own, other, packed.stats, weights, grad, inverse_norm, result, batch, eps, *packed.constants(is_b),
            classes, int(is_b), s, i, j, held, packed.holds,
            num_warps=4 if packed.holds else s, num_stages=1, maxnreg=255,
        )  # fmt: skip
        return result.to(x.dtype)

    def weight_grad(weight: Tensor) -> Tensor:
        result, block_k = torch.empty_like(weight), _class_block(classes)
        s, i, j = (4, 32, 32) if classes <= _FEW_CLASSES else (8, 16, 16)
        _weight_grad[(cdiv(classes, block_k) * (packed.a.shape[1] // i) * (packed.b.shape[1] // j),)](
            packed.a, packed.b, packed.stats, grad, inverse_norm, result, batch, eps, *packed.constants(),
            classes, s, i, j, block_k, num_stages=1,
        )  # fmt: skip
        return result

    with on_device_of(a):
        packed = _pack(a, b, sign_root, grad, out)
        weights = packed.operand(weight) if needs[0] or needs[1] else None
        grads = input_grad(a, False) if needs[0] else None, input_grad(b, True) if needs[1] else None
        return *grads, weight_grad(weight) if weight is not None and needs[2] else None
