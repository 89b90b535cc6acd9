"""The truncated SVD of a batch of matrices."""

import math

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import COMPLEX, REAL, as_integer, check_tensor
from freqdg.ops.reference.low_rank_project import wide_dtype
from freqdg.ops.registration import Layouts, Signature, register


def _describe(x: Tensor, rank: int) -> Layouts:
    check_tensor("x", x, REAL + COMPLEX)
    if x.ndim != 3 or not 0 < rank < x.shape[2] <= x.shape[1]:
        raise ValueError(f"x is {list(x.shape)} and rank {rank}; they must be [batch, m, n] with 0 < rank < n <= m")
    batch, _, n = x.shape
    return [(x.shape, x.dtype), ((batch, n, n), wide_dtype(x)), ((batch, n), torch.float64)]


_op = register(
    Signature(
        "low_rank_project",
        "low_rank_project",
        ("x",),
        ("out", "vectors", "values"),
        _describe,
        ("int rank",),
        slice(1, 3),
        waits=True,
    )
)


def low_rank_project(x: Tensor, rank: int) -> Tensor:
    """The best rank-`rank` approximation of each matrix in `x`, `[..., m, n]`, real or complex.

    The gradient is finite for every finite input, and a NaN stays in its own matrix.
    """
    check_tensor("x", x, REAL + COMPLEX, least_dims=2)
    rank = as_integer("rank", rank)
    if rank < 0:
        raise ValueError(f"rank is {rank}; it must be 0 or more")
    m, n = x.shape[-2], x.shape[-1]
    if rank >= m or rank >= n:
        return x.clone()
    if rank == 0:
        return x * 0
    if m < n:
        return low_rank_project(x.mT, rank).mT.contiguous()
    if x.ndim == 3:
        return _op(x, rank, dispatch.requested())[0]
    return _op(x.reshape(math.prod(x.shape[:-2]), m, n), rank, dispatch.requested())[0].view(x.shape)
