"""The truncated SVD of a batch of matrices."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from freqdg.kernels.definitions import wide_dtype
from freqdg.ops import dispatch
from freqdg.ops.checks import COMPLEX, REAL, as_integer, check_tensor
from freqdg.ops.plan import keeps_plans
from freqdg.ops.record import Case, Layouts, Op
from freqdg.ops.registration import register
from freqdg.symbolic import fx_leaf


def _describe(x: Tensor, rank: int) -> Layouts:
    check_tensor("x", x, REAL + COMPLEX)
    if x.ndim != 3 or not 0 < rank < x.shape[2] <= x.shape[1]:
        raise ValueError(f"x is {list(x.shape)} and rank {rank}; they must be [batch, m, n] with 0 < rank < n <= m")
    batch, _, n = x.shape
    return [(x.shape, x.dtype), ((batch, n, n), wide_dtype(x)), ((batch, n), torch.float64)]


@fx_leaf
@keeps_plans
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
        return low_rank_project(x.mT.contiguous(), rank).mT.contiguous()
    if x.ndim == 3:
        return _op(x, rank, dispatch.requested())
    return _op(x.reshape(math.prod(x.shape[:-2]), m, n), rank, dispatch.requested()).view(x.shape)


def plain(x: Tensor, rank: int, eigh: Callable[[Tensor], Tensor] = lambda gram: torch.linalg.eigh(gram)[1]) -> Tensor:
    """The Gram matrix's eigenvectors, which are quicker than `torch.linalg.svd`."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.shape[-2] < x.shape[-1]:
        kept = eigh(wide @ wide.mH)[..., -rank:]
        return (kept @ (kept.mH @ wide)).to(x.dtype)
    kept = eigh(wide.mH @ wide)[..., -rank:]
    return ((wide @ kept) @ kept.mH).to(x.dtype)


def projection_flops(batch: int, m: int, n: int, rank: int, is_complex: bool) -> tuple[float, float]:
    each, thin = batch * (4 if is_complex else 1), 2 * m * n * rank
    return each * (m * n * n + 9 * n**3 + 2 * thin), each * 6 * thin


def _condition(case: Case, tensors: list[Tensor], _: torch.Generator) -> list[Tensor]:
    """Accuracy is promised where the cut has a gap."""
    return [tensors[0].lerp(plain(tensors[0], case.options["rank"]), 0.1)]


_op = register(
    Op(
        name="low_rank_project",
        module="low_rank_project",
        inputs=("x",),
        options={"rank": int},
        outputs=("out", "vectors", "values"),
        kept=("vectors", "values"),
        describe=_describe,
        flops=lambda x, rank: projection_flops(x.shape[0], x.shape[1], x.shape[2], rank, x.is_complex()),
        waits=True,
        function=low_rank_project,
        plain=plain,
        examples=((((16, 196, 32),), {"rank": 8}),),
        call_on=lambda shape, rank=8: ((shape,), {"rank": rank}),
        takes_complex=True,
        condition=_condition,
        tolerances=(1e-4, 1e-3),
        deciding=("rank",),
    )
)
