from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.kernels.definitions import NOISE, TIE, wide_dtype
from freqdg.ops.cuda.launch import SOME, refusal, run


def _sizes(x: Tensor, rank: int) -> tuple[int, ...]:
    return *x.shape, 1 + x.is_complex(), rank


def _single(x: Tensor) -> Tensor:
    return x.to(torch.complex64 if x.is_complex() else torch.float32)


def declines(x: Tensor, rank: int) -> str | None:
    return refusal("project", x.device, *_sizes(x, rank), SOME, 0, SOME, SOME, SOME, TIE, NOISE)


def forward(x: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    (batch, _, n), single = x.shape, _single(x)
    vectors, values = x.new_empty(batch, n, n, dtype=wide_dtype(x)), x.new_empty(batch, n, dtype=torch.float64)
    run("project", _sizes(x, rank), (single, None, out := torch.empty_like(single), vectors, values), TIE, NOISE)
    return out.to(x.dtype), vectors, values


def backward(grad: Tensor, x: Tensor, vectors: Tensor, values: Tensor, rank: int, _: Sequence[bool]) -> tuple[Tensor]:
    out = torch.empty_like(single := _single(x))
    run("project", _sizes(x, rank), (single, _single(grad), out, vectors, values), TIE, NOISE)
    return (out.to(x.dtype),)
