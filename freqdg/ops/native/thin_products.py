"""As kernels/thin_products.py, on the CPU."""

import torch
from torch import Tensor

from freqdg.ops.native import engine


def _call(like: Tensor, weight: Tensor, spectral: bool, is_up: bool, accumulate: bool, *tensors: Tensor | None) -> None:
    sizes = (*like.shape, like.stride(0), weight.shape[0 if is_up else 1], spectral, is_up, accumulate)
    engine.current().thin_products(
        torch.get_num_threads(), engine.DTYPE_CODES[like.dtype], *sizes, *engine.addresses(weight, *tensors)
    )


def narrow(
    wide: Tensor, weight: Tensor, spectral: bool, is_up: bool, thin: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    out = weight.new_empty(*wide.shape[:2], weight.shape[0 if is_up else 1], 1 + spectral)
    weight_grad = None if thin is None else torch.empty_like(weight)
    _call(wide, weight, spectral, is_up, False, wide, thin, None, out, weight_grad)
    return out, weight_grad


def widen(
    thin: Tensor, weight: Tensor, spectral: bool, is_up: bool, out: Tensor | None, accumulate: bool,
    wide: Tensor | None = None,
) -> Tensor | None:  # fmt: skip
    like, weight_grad = wide if out is None else out, None if wide is None else torch.empty_like(weight)
    assert like is not None
    _call(like, weight, spectral, is_up, accumulate, wide, thin, out, None, weight_grad)
    return weight_grad
