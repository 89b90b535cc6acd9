"""The CUDA solver between Triton's products, which spread even one tall matrix over the whole GPU."""

from typing import Any

from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.cuda.launch import SOME, refusal, run


def _products() -> Any:
    return dispatch.implementation("triton", "low_rank_project")


def declines(x: Tensor, rank: int) -> str | None:
    reason = refusal("solve", x.device, len(x), x.shape[2], 1 + x.is_complex(), SOME, SOME, SOME)
    return reason or dispatch.triton_declines(x.device) or _products().declines(x, rank)


def solve(gram: Tensor, vectors: Tensor, values: Tensor) -> None:
    run("solve", gram, *values.shape, gram.shape[1] // values.shape[1], gram, vectors, values)


def forward(x: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    return _products().forward(x, rank, solve=solve)


def backward(*arguments: Any) -> tuple[Tensor]:
    return _products().backward(*arguments)
