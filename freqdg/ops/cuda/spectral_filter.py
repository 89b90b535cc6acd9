from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freqdg.ops.cuda.launch import SOME, refusal, run
from freqdg.ops.native.engine import DTYPE_CODES


def _sizes(x: Tensor) -> tuple[int, ...]:
    sizes = (DTYPE_CODES[x.dtype], *x.shape)
    return sizes if len(sizes) == 7 else (*sizes[:4], 1, *sizes[4:])  # a plane has a middle axis of 1


def declines(x: Tensor, mask: Tensor) -> str | None:
    reasons = (refusal("spectral_filter", x.device, *_sizes(x), SOME, grad, SOME, SOME, grad) for grad in (SOME, 0))
    return next(filter(None, reasons), None)


def _forward(sizes: tuple[int, ...], x: Tensor, mask: Tensor) -> Tensor:
    run("spectral_filter", sizes, (x, None, mask, out := torch.empty_like(x), None))
    return out


def _backward(sizes: tuple[int, ...], grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool]) -> tuple[Any, Any]:
    grads = torch.empty_like(x) if needs[0] else None, torch.empty_like(mask) if needs[1] else None
    run("spectral_filter", sizes, (x, grad, mask, *grads))
    return grads


def bind(x: Tensor, mask: Tensor) -> tuple[Any, Any]:
    return partial(_forward, _sizes(x)), partial(_backward, _sizes(x))


def forward(x: Tensor, mask: Tensor) -> Tensor:
    return _forward(_sizes(x), x, mask)


def backward(grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
    return _backward(_sizes(x), grad, x, mask, needs)
