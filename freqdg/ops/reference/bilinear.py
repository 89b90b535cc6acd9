"""`a` and `b` are [batch, channels, positions]. With a `weight` these classify; without, they pool.

Each sample's `a` and `b` are scaled to about 1, and eps with them, which leaves z as it is and keeps everything in
range. The `inverse_norm` that a forward returns is that of the scaled y, in every back end.

A tile of the feature is some samples by some channels of `a`. Only one exists at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freqdg.ops.reference import normaliser, working_dtype
from freqdg.ops.reference.pieces import added, is_differentiated, pieces, placed

_LEAST_ROWS = 64  # a tile reads all of its samples' b, which fewer channels of a would not repay


def _scaled(a: Tensor, b: Tensor, eps: float) -> tuple[Tensor, ...]:
    """`a`, `b` and eps, then the scales of `a` and `b`."""
    scale_a, scale_b, limits = normaliser(a), normaliser(b), torch.finfo(working_dtype(a.dtype))
    # Above the upper bound y is linear in m to rounding error, so z no longer depends on eps.
    scaled_eps = (eps * a.shape[2] * scale_a.double() * scale_b.double()).clamp(4 * limits.tiny, limits.eps**-2)
    return a * scale_a, b * scale_b, scaled_eps.to(scale_a.dtype), scale_a, scale_b


def _tiles(a: Tensor, b: Tensor, weight: Tensor | None, whole: bool) -> list[tuple[slice, list[slice]]]:
    """Runs of samples, each with its runs of channels. Samples share a tile's weights, so those come many at once."""
    (batch, rows, _), columns = a.shape, b.shape[1]
    if weight is None:
        return [(samples, [slice(None)]) for samples in pieces(a, batch, rows * columns, whole)]
    runs = pieces(a, batch, min(rows, _LEAST_ROWS) * columns, whole, least=min(len(weight), 64))
    channels = pieces(a, rows, len(a[runs[0]]) * columns, whole, least=_LEAST_ROWS)
    return [(samples, channels) for samples in runs]


def _weights(weight: Tensor, rows: slice, b: Tensor) -> Tensor:
    return weight.unflatten(1, (-1, b.shape[1]))[:, rows].flatten(1)


def forward(a: Tensor, b: Tensor, weight: Tensor | None, eps: float, sign_root: bool) -> tuple[Any, Any]:
    shape = (len(a), a.shape[1] * b.shape[1] if weight is None else len(weight))
    out = inverse_norm = None
    scaled = _scaled(a, b, eps)[:3]
    for samples, channels in _tiles(a, b, weight, is_differentiated(a, b, weight)):
        left, right, epsilon = (x[samples] for x in scaled)
        squares: Any = None
        unnormalised: Any = None
        for rows in channels:
            if sign_root:  # it jumps at zero, so a cancelled sum needs its sign right
                m = (left[:, rows].double() @ right.double().mT).to(left.dtype)
                y = (m.sign() * m.abs().add_(epsilon).sqrt_()).flatten(1)
            else:
                m = left[:, rows] @ right.mT
                y = (m * m.abs().add_(epsilon).rsqrt_()).flatten(1)
            squares = added(squares, y.square().sum(1, keepdim=True))
            unnormalised = y if weight is None else added(unnormalised, y @ _weights(weight, rows, b).T)
        inverse = torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).rsqrt())
        out = placed(out, samples, unnormalised * inverse, shape, (a if weight is None else weight).dtype)
        inverse_norm = placed(inverse_norm, samples, inverse[:, 0], shape[:1], inverse.dtype)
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
    dtype, whole = working_dtype(a.dtype), is_differentiated(grad, a, b, weight)
    if whole:  # these two depend on the inputs
        out, inverse_norm = forward(a.to(dtype), b.to(dtype), weight, eps, sign_root)
    a_grad = b_grad = None
    weight_grad = weight.new_zeros(weight.shape) if weight is not None and needs[2] else None
    scaled = _scaled(a, b, eps)
    for samples, channels in _tiles(a, b, weight, whole):
        left, right, epsilon, scale_a, scale_b = (x[samples] for x in scaled)
        g, inverse = grad[samples].to(dtype), inverse_norm[samples, None, None]
        along = (g * out[samples]).sum(1)[:, None, None] * inverse
        # The gradient is dominated by entries near zero, where a float32 sum of signed terms has no digits left.
        exact_left, exact_right, right_grad = left.double(), right.double().mT, None
        for rows in channels:
            m = (exact_left[:, rows] @ exact_right).to(dtype)
            shifted = m.abs().add_(epsilon)
            root = shifted.rsqrt()
            y = (m.sign() * shifted if sign_root else m) * root
            if weight_grad is not None and whole:
                weight_grad = (g * inverse[:, 0]).T @ y.flatten(1)
            elif weight_grad is not None:
                _weights(weight_grad, rows, b).addmm_((g * inverse[:, 0]).T, y.flatten(1))
            if not (needs[0] or needs[1]):
                continue
            z_grad = (g if weight is None else g @ _weights(weight, rows, b)).reshape(y.shape)
            # m's gradient is this times inverse / 2, which waits for the smaller results.
            m_grad = (
                torch.addcmul(z_grad, y, -along).mul_(root).mul_(m != 0 if sign_root else (epsilon / shifted).add_(1))
            )
            if needs[0]:
                part = (m_grad @ right).mul_(inverse / 2).mul_(scale_a)
                a_grad = placed(a_grad, (samples, rows), part, a.shape, a.dtype)
            if needs[1]:
                right_grad = added(right_grad, m_grad.mT @ left[:, rows])
        if right_grad is not None:
            b_grad = placed(b_grad, samples, right_grad.mul_(inverse / 2).mul_(scale_b), b.shape, b.dtype)
    return a_grad, b_grad, weight_grad
