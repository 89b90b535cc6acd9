from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops.native import engine

STRIDED = 2  # so many leading inputs come with their own strides


def _call(a: Tensor, b: Tensor, weight: Tensor | None, eps: float, sign_root: bool, *tensors: Tensor | None) -> None:
    transposed = not a.is_contiguous() and a.mT.is_contiguous() and b.mT.is_contiguous()  # as from channels_last
    a, b = (a, b) if transposed else (a.contiguous(), b.contiguous())
    sizes = (a.shape[0], a.shape[1], b.shape[1], a.shape[2], 0 if weight is None else weight.shape[0])
    engine.current().bilinear(
        torch.get_num_threads(),
        engine.DTYPE_CODES[a.dtype],
        *sizes,
        eps,
        sign_root,
        transposed,
        *engine.addresses(a, b, weight, *tensors),
    )


def forward(a: Tensor, b: Tensor, weight: Tensor | None, eps: float, sign_root: bool) -> tuple[Tensor, Tensor]:
    batch = a.shape[0]
    out = a.new_empty(batch, a.shape[1] * b.shape[1]) if weight is None else weight.new_empty(batch, weight.shape[0])
    inverse_norm = a.new_empty(batch, dtype=torch.float32)
    _call(a, b, weight, eps, sign_root, None, out, inverse_norm, None, None, None)
    return out, inverse_norm


def backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    weight: Tensor | None,
    out: Tensor,
    inverse_norm: Tensor,
    eps: float,
    sign_root: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    a_grad = a.new_empty(a.shape, dtype=torch.float32) if needs[0] else None
    b_grad = b.new_empty(b.shape, dtype=torch.float32) if needs[1] else None
    weight_grad = torch.empty_like(weight) if weight is not None and needs[2] else None
    _call(a, b, weight, eps, sign_root, grad, out, inverse_norm, a_grad, b_grad, weight_grad)
    input_grads = [g if g is None or g.dtype == a.dtype else g.to(a.dtype) for g in (a_grad, b_grad)]
    return *input_grads, weight_grad
