"""Normalised bilinear pooling, alone or fused with a linear classifier."""

import math

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import REAL, check_matches, check_same_device, check_tensor
from freqdg.ops.reference import working_dtype
from freqdg.ops.registration import Layouts, Signature, register


def _describe_pool(a: Tensor, b: Tensor, eps: float) -> Layouts:
    check_tensor("a", a, REAL)
    if a.ndim != 3 or b.ndim != 3:
        raise ValueError(f"a is {list(a.shape)} and b {list(b.shape)}; each must be [batch, channels, positions]")
    check_matches("b", b, (a.shape[0], b.shape[1], a.shape[2]), a.dtype, a.device)
    return [((a.shape[0], a.shape[1] * b.shape[1]), a.dtype), ((a.shape[0],), working_dtype(a.dtype))]


def _describe_classify(a: Tensor, b: Tensor, weight: Tensor, eps: float) -> Layouts:
    ((batch, features), _), (norm_shape, dtype) = _describe_pool(a, b, eps)
    check_tensor("weight", weight, REAL, least_dims=2)
    check_matches("weight", weight, (weight.shape[0], features), dtype, a.device)
    return [((batch, weight.shape[0]), dtype), (norm_shape, dtype)]


_OUTPUTS, _EPS = ("out", "inverse_norm"), ("float eps",)
_pool = register(Signature("bilinear_pool", "bilinear", ("a", "b"), _OUTPUTS, _describe_pool, _EPS, slice(2)))
_classify = register(
    Signature(
        "bilinear_classify", "bilinear", ("a", "b", "weight"), _OUTPUTS, _describe_classify, _EPS, slice(2), "weight"
    )
)


def _flattened(a: Tensor, b: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    check_tensor("a", a, REAL, least_dims=2)
    check_tensor("b", b, REAL, least_dims=2)
    check_same_device("b", b, "a", a)
    if a.shape[0] != b.shape[0] or a.shape[2:] != b.shape[2:]:
        raise ValueError(f"b has shape {list(b.shape)}; its batch and spatial sizes must be a's, {list(a.shape)}")
    positions = math.prod(a.shape[2:])
    if positions == 0:
        raise ValueError(f"a has shape {list(a.shape)}; it must have at least one spatial position")
    if not isinstance(eps, (int, float)) or not 0 < eps < math.inf:
        raise ValueError(f"eps is {eps!r}; it must be a positive, finite number")
    if a.dtype != b.dtype:
        if not torch.is_autocast_enabled(a.device.type):  # under autocast, branches end in either dtype
            raise TypeError(f"b has dtype {b.dtype}; it must have a's dtype, {a.dtype}")
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)
    return a.reshape(a.shape[0], a.shape[1], positions), b.reshape(b.shape[0], b.shape[1], positions)


def bilinear_pool(a: Tensor, b: Tensor, eps: float = 1e-6) -> Tensor:
    """The normalised bilinear feature `z`, `[B, Ca * Cb]`, of `a`, `[B, Ca, *spatial]`, and `b`, `[B, Cb, *spatial]`.

    With P positions: `m = flatten(a b^T / P)`, `y = m / sqrt(|m| + eps)` and `z = y / |y|`.
    Where `m` is all zero, `z` is zero and passes no gradient.
    """
    return _pool(*_flattened(a, b, eps), eps, dispatch.requested())[0]


def bilinear_classify(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`linear(bilinear_pool(a, b, eps), weight, bias)`, without ever storing the feature, in `a`'s dtype."""
    a, b = _flattened(a, b, eps)
    check_tensor("weight", weight, REAL)
    check_same_device("weight", weight, "a", a)
    if weight.ndim != 2 or weight.shape[1] != a.shape[1] * b.shape[1]:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; it must be [classes, {a.shape[1] * b.shape[1]}], "
            f"for a's {a.shape[1]} channels times b's {b.shape[1]}"
        )
    if bias is not None:
        check_tensor("bias", bias, REAL)
        check_same_device("bias", bias, "a", a)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {list(bias.shape)}; it must be [{weight.shape[0]}], one per class")
    logits = _classify(a, b, weight.to(working_dtype(a.dtype)), eps, dispatch.requested())[0]
    # The backward reads the op's own logits, so callers get a copy that they may change in place.
    return logits.to(a.dtype, copy=True) if bias is None else (logits + bias).to(a.dtype)
