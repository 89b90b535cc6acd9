from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from freqdg.kernels.definitions import NOISE, TIE, wide_dtype
from freqdg.ops.native import engine

# The CPU solver is unblocked and gives a matrix one thread, so large ones are left to LAPACK.
LARGEST_QUICK_SIDE = 512


@cache
def _cuda_declines(device: torch.device, n: int, parts: int) -> str | None:
    module = engine.load("_cuda")
    if isinstance(module, str):
        return module
    with torch.cuda.device(device):
        if module.fits(device.index, n, parts):
            return None
    return f"min(m, n) is {n}, which is over 128 or over this GPU's shared memory, or the driver cannot load the module"


def declines(x: Tensor, rank: int) -> str | None:
    return _cuda_declines(x.device, x.shape[2], 1 + x.is_complex()) if x.is_cuda else None


def is_slow(x: Tensor, rank: int) -> bool:
    return x.shape[2] > LARGEST_QUICK_SIDE


def _solve_on_cuda(gram: Tensor, vectors: Tensor, values: Tensor) -> None:
    module: Any = engine.load("_cuda")
    stream = torch.cuda.current_stream(gram.device).cuda_stream
    batch, n = values.shape
    module.solve(gram.device.index, stream, batch, n, gram.shape[1] // n, *engine.addresses(gram, vectors, values))


def _call(x: Tensor, rank: int, *tensors: Tensor | None) -> None:
    sizes = (*x.shape, 1 + x.is_complex(), rank)
    engine.current().low_rank_project(
        torch.get_num_threads(), engine.DTYPE_CODES[x.dtype], *sizes, *engine.addresses(x, *tensors), TIE, NOISE
    )


def forward(x: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    if x.is_cuda:
        from freqdg.kernels import low_rank_project as kernels

        return kernels.forward(x, rank, solve=_solve_on_cuda)
    batch, _, n = x.shape
    out = torch.empty_like(x)
    vectors, values = x.new_empty(batch, n, n, dtype=wide_dtype(x)), x.new_empty(batch, n, dtype=torch.float64)
    _call(x, rank, None, out, vectors, values)
    return out, vectors, values


def backward(
    grad: Tensor, x: Tensor, vectors: Tensor, values: Tensor, rank: int, needs: Sequence[bool]
) -> tuple[Tensor]:
    if x.is_cuda:
        from freqdg.kernels import low_rank_project as kernels

        return kernels.backward(grad, x, vectors, values, rank, needs)
    x_grad = torch.empty_like(x)
    _call(x, rank, grad, x_grad, vectors, values)
    return (x_grad,)
