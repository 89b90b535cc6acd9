from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.kernels.definitions import NOISE, TIE, wide_dtype
from freqdg.ops.native import engine

# The CPU solver is unblocked, so large ones are left to LAPACK.
LARGEST_QUICK_SIDE = 512


def is_slow(x: Tensor, rank: int) -> bool:
    return x.shape[2] > LARGEST_QUICK_SIDE


def _call(x: Tensor, rank: int, *tensors: Tensor | None) -> None:
    sizes = (*x.shape, 1 + x.is_complex(), rank)
    engine.current().low_rank_project(
        torch.get_num_threads(), engine.DTYPE_CODES[x.dtype], *sizes, *engine.addresses(x, *tensors), TIE, NOISE
    )


def forward(x: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, n = x.shape
    out = torch.empty_like(x)
    vectors, values = x.new_empty(batch, n, n, dtype=wide_dtype(x)), x.new_empty(batch, n, dtype=torch.float64)
    _call(x, rank, None, out, vectors, values)
    return out, vectors, values


def backward(
    grad: Tensor, x: Tensor, vectors: Tensor, values: Tensor, rank: int, needs: Sequence[bool]
) -> tuple[Tensor]:
    x_grad = torch.empty_like(x)
    _call(x, rank, grad, x_grad, vectors, values)
    return (x_grad,)
