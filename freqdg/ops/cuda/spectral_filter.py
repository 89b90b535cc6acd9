from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops.cuda.launch import SOME, refusal, run
from freqdg.ops.native.engine import DTYPE_CODES


def declines(x: Tensor, mask: Tensor) -> str | None:
    if x.shape[4] > 1:
        return "it has no kernel for a grid with trailing channels"
    return refusal("spectral_filter", x.device, 0, *x.shape[:4], *[SOME] * 5)


def forward(x: Tensor, mask: Tensor) -> Tensor:
    run("spectral_filter", x, DTYPE_CODES[x.dtype], *x.shape[:4], x, None, mask, out := torch.empty_like(x), None)
    return out


def backward(grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    grads = [torch.empty_like(like) if need else None for like, need in zip((x, mask), needs, strict=True)]
    run("spectral_filter", x, DTYPE_CODES[x.dtype], *x.shape[:4], x, grad, mask, *grads)
    return grads
