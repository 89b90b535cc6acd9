from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from freqdg.ops.native import engine

# A prime factor above 7 costs its square. At about this one, the reference draws level.
_LARGEST_QUICK_PRIME = 512


@lru_cache(maxsize=256)
def _is_quick(length: int) -> bool:
    for factor in range(2, _LARGEST_QUICK_PRIME):
        while length % factor == 0:
            length //= factor
    return length == 1


def is_slow(x: Tensor, *_: Any) -> bool:
    return not (_is_quick(x.shape[2]) and _is_quick(x.shape[3]))


def _call(x: Tensor, *tensors: Tensor | None) -> None:
    engine.current().spectral_filter(
        torch.get_num_threads(), engine.DTYPE_CODES[x.dtype], *x.shape, x.stride(0), *engine.addresses(x, *tensors)
    )


def forward(x: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    """With `out`, samples may lie any distance apart, the same in every tensor. So too in the backward."""
    out = torch.empty_like(x) if out is None else out
    _call(x, None, mask, out, None)
    return out


def backward(
    grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool], out: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    x_grad = torch.empty_like(x) if needs[0] and out is None else out
    mask_grad = torch.empty_like(mask) if needs[1] else None
    _call(x, grad, mask, x_grad, mask_grad)
    return x_grad, mask_grad
