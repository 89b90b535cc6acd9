"""Bilinear pooling and classification on tensor cores.

The classifier takes the feature a slab at a time: some channels of a, for all samples, so that each weight is read
once. Every step is then a plain product or a pass at the speed of memory, for any number of classes. No sum crosses
programs unordered, so results repeat exactly.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .bilinear_tile import STATS, feature_tiles, normalise, pack
from .common import cdiv, on_device_of, operand_dtype, power_of_two, split
from .definitions import SLAB_ELEMENTS, precision_for
from .product import Operand, product

# The largest tiles, and then warps and stages, for bfloat16 and for the rest.
_TILES = {
    "feature": ((64, 64, 64, 4, 3), (64, 64, 64, 4, 2)),
    "logits": ((64, 32, 128, 4, 3), (64, 32, 64, 4, 3)),
    "classes": ((64, 128, 32, 4, 3), (64, 64, 32, 4, 2)),
    "a": ((128, 64, 64, 4, 3), (64, 64, 32, 4, 3)),
    "b": ((64, 64, 64, 4, 3), (128, 64, 32, 4, 3)),
}


class _Feature:
    """The packed operands, and the launches that read them."""

    def __init__(
        self, a: Tensor, b: Tensor, eps: float, sign_root: bool, grad: Tensor | None = None, out: Tensor | None = None
    ) -> None:
        (self.batch, self.rows, self.positions), self.columns = a.shape, b.shape[1]
        self.eps, self.sign_root, self.precision = eps * self.positions, sign_root, precision_for(a.dtype)
        self.tile = tile = self.tile_for("feature", self.rows, self.columns, self.positions)
        rows, columns, self.depth = (
            cdiv(n, side) * side for n, side in zip((self.rows, self.columns, self.positions), tile, strict=False)
        )
        self.padded, self.unit, self.dtype = (rows, columns), math.gcd(self.columns, 16), operand_dtype(a.dtype)
        self.a, self.b = (a.new_empty(self.batch * n * self.depth, dtype=self.dtype) for n in self.padded)
        self.stats = a.new_empty(STATS, self.batch, dtype=torch.float32)
        pack[(3 * self.batch,)](
            a, b, grad, out, self.a, self.b, self.stats, self.batch, self.rows, self.columns, self.positions,
            0 if out is None else out.shape[1], *self.padded, self.depth, 8192, num_warps=16,
        )  # fmt: skip

    def tile_for(self, kernel: str, *sizes: float) -> tuple[int, ...]:
        """No larger than `sizes` need. The batch is given as infinite, so that it changes no code."""
        tile = _TILES[kernel][self.precision != "bf16"]
        return *[power_of_two(int(min(n, side)), 16) for n, side in zip(sizes, tile, strict=False)], *tile[len(sizes) :]

    def slabs(self, whole: bool = False) -> list[tuple[int, int]]:
        """Each one's first row, and its rows."""
        bands, each = cdiv(self.rows, self.tile[0]), self.batch * self.tile[0] * self.columns
        rows = self.tile[0] * cdiv(bands, 1 if whole else cdiv(bands, max(SLAB_ELEMENTS // each, 1)))
        return [(top, min(rows, self.rows - top)) for top in range(0, self.rows, rows)]

    def new_slab(self, rows: int) -> Tensor:
        return self.a.new_empty(self.batch * rows * self.columns)

    def runs(self, rows: int) -> tuple[int, int]:
        return split(self.padded[1] // self.tile[1], cdiv(self.batch * cdiv(rows, self.tile[0]), 4))

    def compute(
        self, top: int, rows: int, runs: tuple[int, int], inverse_norm: Tensor | None = None,
        z_grad: Tensor | None = None, y: Tensor | None = None, m: Tensor | None = None, squares: Tensor | None = None,
    ) -> None:  # fmt: skip
        feature_tiles[(self.batch * cdiv(rows, self.tile[0]) * runs[0],)](
            self.a, self.b, self.stats, inverse_norm, z_grad, y, m, squares, self.batch, top, rows, runs[1], self.eps,
            self.columns, *self.padded, self.depth, self.precision, self.sign_root, *self.tile[:3],
            num_warps=self.tile[3], num_stages=self.tile[4],
        )  # fmt: skip

    def by_sample(self, slab: Tensor, rows: int, step: int = 0) -> Operand:
        """[samples, the slab's features]"""
        return Operand(slab, 0, rows * self.columns, step, self.unit)

    def by_class(self, weight: Tensor, top: int, step: int = 0, transposed: bool = False) -> Operand:
        """[classes, the slab's features]"""
        return Operand(weight, top * self.columns, self.rows * self.columns, step, self.unit, transposed)

    def input_grad(self, m_grad: Tensor, top: int, rows: int, result: Tensor, is_b: bool, adds: bool) -> None:
        slab = Operand(m_grad, 0, self.columns, rows * self.columns, self.unit, is_b)
        other = Operand(
            self.a if is_b else self.b, is_b * top * self.depth, self.depth, self.padded[not is_b] * self.depth, 16
        )
        own, deep = (self.columns, self.rows) if is_b else (self.rows, self.columns)
        to = Operand(
            result,
            0 if is_b else top * self.positions,
            self.positions,
            own * self.positions,
            math.gcd(self.positions, 16),
        )
        sizes = (self.batch, own, self.positions, rows) if is_b else (self.batch, rows, self.positions, deep)
        tile = self.tile_for("b" if is_b else "a", own, self.positions, deep)
        product(slab, other, to, sizes, self.precision, tile, self.stats, adds, is_b * self.batch, small=True)


def declines(a: Tensor, b: Tensor, weight: Tensor | None, *_: Any) -> str | None:
    sides = a.shape[1] + 128, b.shape[1] + 128
    if max(sides[0] * sides[1], max(sides) * (a.shape[2] + 64)) >= 2**30:
        return "one sample's input or feature has 2^30 elements or more"
    return "the batch has 2^27 samples or more" if len(a) >= 2**27 else None


def _pool(feature: _Feature, inverse_norm: Tensor, out: Tensor) -> None:
    """Computing each tile again is cheaper than reading y back."""
    runs = feature.runs(feature.rows)
    squares = inverse_norm.new_empty(parts := cdiv(feature.rows, feature.tile[0]) * runs[0], feature.batch)
    feature.compute(0, feature.rows, runs, squares=squares)
    normalise[(feature.batch,)](squares, None, None, inverse_norm, feature.batch, parts, 0, 0)
    feature.compute(0, feature.rows, runs, inverse_norm, y=out)


def _classify(feature: _Feature, weight: Tensor, inverse_norm: Tensor, logits: Tensor) -> None:
    (batch, classes), slabs, columns = logits.shape, feature.slabs(), feature.columns
    slab, runs, tile = (
        feature.new_slab(slabs[0][1]),
        feature.runs(slabs[0][1]),
        feature.tile_for("logits", math.inf, classes),
    )
    programs = cdiv(batch, tile[0]) * cdiv(classes, tile[1])
    piece = tile[2] * max(split(cdiv(slabs[0][1] * columns, tile[2]), cdiv(programs, 2))[1], 4)
    counts = [cdiv(rows * columns, piece) for _, rows in slabs]
    squares = logits.new_empty(parts := cdiv(feature.rows, feature.tile[0]) * runs[0], batch)
    sums, done = logits.new_empty(sum(counts), batch, classes), 0
    for (top, rows), count in zip(slabs, counts, strict=True):
        feature.compute(top, rows, runs, y=slab, squares=squares)
        operands = feature.by_sample(slab, rows, piece), feature.by_class(weight, top, piece, transposed=True)
        to = Operand(sums, done * batch * classes, classes, batch * classes, 1)
        product(*operands, to, (count, batch, classes, rows * columns), feature.precision, tile, piece=piece)
        done += count
    normalise[(batch,)](squares, sums, logits, inverse_norm, batch, parts, done, classes)


def forward(a: Tensor, b: Tensor, weight: Tensor | None, eps: float, sign_root: bool) -> tuple[Tensor, Tensor]:
    batch = a.shape[0]
    inverse_norm = a.new_empty(batch, dtype=torch.float32)
    with on_device_of(a):
        feature = _Feature(a, b, eps, sign_root)
        if weight is None:
            _pool(feature, inverse_norm, out := a.new_empty(batch, a.shape[1] * b.shape[1]))
        else:
            _classify(feature, weight, inverse_norm, out := weight.new_empty(batch, weight.shape[0]))
    return out, inverse_norm


def _through_classes(
    feature: _Feature, top: int, rows: int, slab: Tensor, grad: Tensor, weight: Tensor, inverse_norm: Tensor,
    weight_grad: Tensor | None,
) -> None:  # fmt: skip
    """m's gradient into the slab, and the slab's part of the weight's."""
    (batch, classes), size, runs = grad.shape, rows * feature.columns, feature.runs(rows)
    g, z = Operand(grad, 0, classes, 0, 1), None if weight_grad is None else feature.new_slab(rows)
    operands = g, feature.by_class(weight, top), feature.by_sample(slab, rows)
    product(*operands, (1, batch, size, classes), feature.precision, feature.tile_for("classes"))
    feature.compute(top, rows, runs, inverse_norm, z_grad=slab, y=z, m=slab)
    if z is not None and weight_grad is not None:
        operands = g._replace(transposed=True), feature.by_sample(z, rows), feature.by_class(weight_grad, top)
        product(*operands, (1, classes, size, batch), feature.precision, feature.tile_for("classes", classes))


def backward(
    grad: Tensor, a: Tensor, b: Tensor, weight: Tensor | None, out: Tensor, inverse_norm: Tensor,
    eps: float, sign_root: bool, needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    with on_device_of(a):
        feature = _Feature(a, b, eps, sign_root, grad, out)
        slabs = feature.slabs(whole=weight is None)
        slab, a_grad = feature.new_slab(slabs[0][1]), torch.empty_like(a) if needs[0] else None
        b_grad = torch.empty_like(b, dtype=torch.float32 if len(slabs) > 1 else None) if needs[1] else None
        weight_grad = torch.empty_like(weight) if weight is not None and needs[2] else None
        for top, rows in slabs:
            if weight is None:
                feature.compute(top, rows, feature.runs(rows), inverse_norm, z_grad=grad, m=slab)
            else:
                _through_classes(feature, top, rows, slab, grad, weight, inverse_norm, weight_grad)
            if a_grad is not None:
                feature.input_grad(slab, top, rows, a_grad, False, adds=False)
            if b_grad is not None:
                feature.input_grad(slab, top, rows, b_grad, True, adds=top > 0)
    return a_grad, None if b_grad is None else b_grad.to(b.dtype), weight_grad
