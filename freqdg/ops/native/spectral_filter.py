from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops.native import engine


def is_slow(x: Tensor, mask: Tensor) -> bool:
    """Each lane holds a sequence, so a few long ones leave most of a vector idle."""
    return x.shape[2] == x.shape[4] == 1 and x.shape[3] > 4096 and x.shape[0] < 3 and x.shape[1] < 3


def _call(x: Tensor, *tensors: Tensor | None) -> str:
    sizes = x.shape if x.ndim == 6 else (*x.shape[:2], 1, *x.shape[2:])  # a plane has a depth of 1
    return engine.current().spectral_filter(
        torch.get_num_threads(), engine.DTYPE_CODES[x.dtype], *sizes, x.stride(0), *engine.addresses(x, *tensors)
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
