from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freqdg.kernels.definitions import SLAB_ELEMENTS, precision_for
from freqdg.ops.cuda.launch import SOME, refusal, run
from freqdg.ops.native.engine import DTYPE_CODES

STRIDED = 2  # so many leading inputs come with their own strides
_PRECISION_CODES = {"tf32x3": 0, "bf16": 1, "tf32": 2}


def _sizes(a: Tensor, b: Tensor, weight: Tensor | None, sign_root: bool) -> tuple[int, ...]:
    (batch, channels, positions), classes = a.shape, 0 if weight is None else weight.shape[0]
    codes = DTYPE_CODES[a.dtype], _PRECISION_CODES[precision_for(a.dtype)]
    return (
        *codes,
        batch,
        channels,
        b.shape[1],
        positions,
        classes,
        sign_root,
        not a.is_contiguous(),
        not b.is_contiguous(),
    )


def _readable(x: Tensor) -> Tensor:
    return x if x.mT.is_contiguous() else x.contiguous()


def _forward(
    sizes: tuple[int, ...], eps: float, a: Tensor, b: Tensor, weight: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    batch, rows, columns, _, classes = sizes[2:7]
    out = a.new_empty(batch, rows * columns) if weight is None else weight.new_empty(batch, classes)
    inverse_norm = a.new_empty(batch, dtype=torch.float32)
    run("bilinear", sizes, (a, b, None, weight, out, inverse_norm, None, None, None), eps, SLAB_ELEMENTS)
    return out, inverse_norm


def _backward(sizes: tuple[int, ...], eps: float, grad: Tensor, *saved: Tensor, needs: Sequence[bool]) -> list[Any]:
    """`saved` is a, b, any weight, out and inverse_norm."""
    inputs, absent = saved[:-2], [None] * (5 - len(saved))
    pairs = zip(inputs, needs, strict=False)
    grads = [torch.empty_like(x, memory_format=torch.contiguous_format) if need else None for x, need in pairs]
    run("bilinear", sizes, (*inputs[:2], grad, *absent, *saved[2:], *grads, *absent), eps, SLAB_ELEMENTS)
    return grads


def declines(a: Tensor, b: Tensor, weight: Tensor | None, eps: float, sign_root: bool) -> str | None:
    return refusal("bilinear", a.device, *_sizes(a, b, weight, sign_root), *[SOME] * 9, 1.0, SLAB_ELEMENTS)


def bind(a: Tensor, b: Tensor, weight: Tensor | None, eps: float, sign_root: bool) -> tuple[Any, Any] | None:
    sizes = _sizes(a, b, weight, sign_root)
    return None if any(sizes[-2:]) else (partial(_forward, sizes, eps), partial(_backward, sizes, eps))


def forward(a: Tensor, b: Tensor, weight: Tensor | None, eps: float, sign_root: bool) -> tuple[Tensor, Tensor]:
    a, b = _readable(a), _readable(b)
    return _forward(_sizes(a, b, weight, sign_root), eps, a, b, weight)


def backward(
    grad: Tensor, a: Tensor, b: Tensor, weight: Tensor | None, out: Tensor, inverse_norm: Tensor,
    eps: float, sign_root: bool, needs: Sequence[bool],
) -> list[Tensor | None]:  # fmt: skip
    a, b = _readable(a), _readable(b)
    saved = (x for x in (a, b, weight, out, inverse_norm) if x is not None)
    return _backward(_sizes(a, b, weight, sign_root), eps, grad, *saved, needs=needs)
