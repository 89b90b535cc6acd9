"""`a` and `b` are [batch, channels, positions]. With a `weight` these classify; without, they pool.

Each sample's `a` and `b` are scaled to about 1, and eps with them, which leaves z as it is and keeps everything in
range. The `inverse_norm` that a forward returns is that of the scaled y, in every back end.
"""

from typing import Any

import torch
from torch import Tensor

from freqdg.ops.reference import normaliser, working_dtype


def with_weight(rest: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """The `count` arguments after `a` and `b`, with None for the weight that pooling lacks."""
    return rest if len(rest) == count else (None, *rest)


def _feature(a: Tensor, b: Tensor, eps: float) -> tuple[Tensor, ...]:
    dtype = working_dtype(a.dtype)
    scale_a, scale_b = normaliser(a.to(dtype)), normaliser(b.to(dtype))
    a, b = a * scale_a, b * scale_b
    # Above the upper bound y is linear in m to rounding error, so z no longer depends on eps.
    limits = torch.finfo(dtype)
    scaled_eps = (eps * a.shape[2] * scale_a.double() * scale_b.double()).clamp(4 * limits.tiny, limits.eps**-2)
    # The gradient is dominated by entries near zero, where a float32 sum of signed terms has no digits left.
    m = (a.double() @ b.double().mT).to(dtype)
    root = (m.abs() + scaled_eps.to(dtype)).rsqrt()
    y = m * root
    squares = y.square().sum((1, 2), keepdim=True)
    inverse_norm = torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).rsqrt())
    return a, b, scale_a, scale_b, root, y, inverse_norm


def forward(a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    weight, eps = with_weight(rest, 2)
    *_, y, inverse_norm = _feature(a, b, eps)
    z = (y * inverse_norm).flatten(1)
    return z.to(a.dtype) if weight is None else z @ weight.T, inverse_norm.flatten()


def backward(grad: Tensor, a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    weight, _out, _inverse_norm, eps, needs = with_weight(rest, 5)
    scaled_a, scaled_b, scale_a, scale_b, root, y, inverse_norm = _feature(a, b, eps)
    z = y * inverse_norm
    a_grad = b_grad = None
    if needs[0] or needs[1]:
        z_grad = (grad.to(z.dtype) if weight is None else grad @ weight).reshape(z.shape)
        y_grad = (z_grad - z * (z_grad * z).sum((1, 2), keepdim=True)) * inverse_norm
        m_grad = y_grad * root * (1 - y.abs() * root / 2)
        a_grad = (m_grad @ scaled_b * scale_a).to(a.dtype) if needs[0] else None
        b_grad = (m_grad.mT @ scaled_a * scale_b).to(b.dtype) if needs[1] else None
    if weight is None:
        return a_grad, b_grad
    return a_grad, b_grad, grad.T @ z.flatten(1) if needs[2] else None
