from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.kernels.definitions import NOISE, TIE
from freqdg.ops.cuda.launch import SOME, refusal, run
from freqdg.ops.native.engine import DTYPE_CODES


def _sizes(x: Tensor, down: Tensor, mask: Tensor | None, rank: int, spectral: bool, prefix: int) -> tuple[int, ...]:
    (batch, tokens, channels), height = x.shape, mask.shape[0] if mask is not None and mask.ndim == 4 else 0
    return DTYPE_CODES[x.dtype], batch, prefix, tokens - prefix, channels, down.shape[1], 1 + spectral, rank, height


def declines(
    x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, rank: int, spectral: bool, prefix: int
) -> str | None:
    sizes, masked = _sizes(x, down, mask, rank, spectral, prefix), 0 if mask is None else SOME
    reasons = (
        refusal("layer", x.device, *sizes, SOME, grad, SOME, SOME, masked, *[SOME] * 7, grad and masked, TIE, NOISE)
        for grad in (0, SOME)
    )
    return next(filter(None, reasons), None)


def forward(
    x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, rank: int, spectral: bool, prefix: int
) -> list[Tensor]:
    _, batch, _, tokens, _, width, parts, _, _ = sizes = _sizes(x, down, mask, rank, spectral, prefix)
    outputs = [torch.empty_like(x), *(down.new_empty(batch, tokens, width, parts) for _ in range(2))]
    outputs.append(x.new_empty(batch, width, width, dtype=torch.complex128 if spectral else torch.float64))
    outputs.append(x.new_empty(batch, width, dtype=torch.float64))
    run("layer", sizes, (x, None, down, up, mask, *outputs, None, None, None), TIE, NOISE)
    return outputs


def backward(
    grad: Tensor, x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, thin: Tensor, projected: Tensor,
    vectors: Tensor, values: Tensor, rank: int, spectral: bool, prefix: int, needs: Sequence[bool],
) -> list[Tensor | None]:  # fmt: skip
    inputs = zip((x, down, up, mask), needs, strict=True)
    grads = [torch.empty_like(like) if need and like is not None else None for like, need in inputs]
    sizes, kept = _sizes(x, down, mask, rank, spectral, prefix), (thin, projected, vectors, values)
    run("layer", sizes, (x, grad, down, up, mask, grads[0], *kept, *grads[1:]), TIE, NOISE)
    return grads
