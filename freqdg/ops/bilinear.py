"""Normalised bilinear pooling, alone or fused with a linear classifier."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import REAL, check_matches, check_same_device, check_tensor
from freqdg.ops.plan import keeps_plans
from freqdg.ops.record import Case, Layouts, Op
from freqdg.ops.reference import in_working_dtype, working_dtype
from freqdg.ops.registration import register
from freqdg.symbolic import fx_leaf


def _describe_pool(a: Tensor, b: Tensor, eps: float, sign_root: bool) -> Layouts:
    check_tensor("a", a, REAL)
    if a.ndim != 3 or b.ndim != 3:
        raise ValueError(f"a is {list(a.shape)} and b {list(b.shape)}; each must be [batch, channels, positions]")
    check_matches("b", b, (a.shape[0], b.shape[1], a.shape[2]), a.dtype, a.device)
    return [((a.shape[0], a.shape[1] * b.shape[1]), a.dtype), ((a.shape[0],), working_dtype(a.dtype))]


def _describe_classify(a: Tensor, b: Tensor, weight: Tensor, eps: float, sign_root: bool) -> Layouts:
    ((batch, features), _), (norm_shape, dtype) = _describe_pool(a, b, eps, sign_root)
    check_tensor("weight", weight, REAL, least_dims=2)
    check_matches("weight", weight, (weight.shape[0], features), dtype, a.device)
    return [((batch, weight.shape[0]), dtype), (norm_shape, dtype)]


def _checked(a: Tensor, b: Tensor, eps: float) -> tuple[Tensor, Tensor, list[tuple[int, ...]]]:
    """`a` and `b` in one dtype, and their shapes with the positions on one axis."""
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
    # Positions that no view can put on one axis are copied once, for the backward too.
    a, b = (x if x.ndim < 4 or x.is_contiguous() or x.movedim(1, -1).is_contiguous() else x.flatten(2) for x in (a, b))
    return a, b, [(x.shape[0], x.shape[1], positions) for x in (a, b)]


@fx_leaf
@keeps_plans
def bilinear_pool(a: Tensor, b: Tensor, eps: float = 1e-6, sign_root: bool = False) -> Tensor:
    """The normalised bilinear feature `z`, `[B, Ca * Cb]`, of `a`, `[B, Ca, *spatial]`, and `b`, `[B, Cb, *spatial]`.

    With P positions: `m = flatten(a b^T / P)`, `y = m / sqrt(|m| + eps)` and `z = y / |y|`.
    With `sign_root`, `y = sign(m) sqrt(|m| + eps)`. Where `m` is all zero, `z` is zero and passes no gradient.
    """
    a, b, shapes = _checked(a, b, eps)
    return _pool(a, b, eps, bool(sign_root), dispatch.requested(), shapes=shapes)


def _has_small_feature(a: Tensor, b: Tensor) -> bool:
    """At most twice the inputs. Keeping it then saves the backward a product, and BLAS suits the classes better."""
    if not a.is_cpu or a.dtype != torch.float32:
        return False
    return a.shape[1] * b.shape[1] <= 2 * (a.shape[1] + b.shape[1]) * math.prod(a.shape[2:])


@keeps_plans
def _logits(a: Tensor, b: Tensor, weight: Tensor, eps: float, sign_root: bool, cpu_autocast: bool) -> Tensor:
    a, b, shapes = _checked(a, b, eps)
    check_tensor("weight", weight, REAL)
    check_same_device("weight", weight, "a", a)
    if weight.ndim != 2 or weight.shape[1] != a.shape[1] * b.shape[1]:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; it must be [classes, {a.shape[1] * b.shape[1]}], "
            f"for a's {a.shape[1]} channels times b's {b.shape[1]}"
        )
    backend, weight = dispatch.requested(), in_working_dtype(weight, a)
    if backend == "auto" and not cpu_autocast and _has_small_feature(a, b):
        return F.linear(_pool(a, b, eps, bool(sign_root), backend, shapes=shapes), weight)
    return _classify(a, b, weight, eps, bool(sign_root), backend, shapes=[*shapes, weight.shape])


@fx_leaf
def bilinear_classify(
    a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6, sign_root: bool = False
) -> Tensor:
    """`linear(bilinear_pool(a, b, ...), weight, bias)`, in `a`'s dtype, without keeping a large feature."""
    logits = _logits(a, b, weight, eps, sign_root, torch.is_autocast_enabled("cpu"))
    dtype = a.dtype if a.dtype == b.dtype else torch.promote_types(a.dtype, b.dtype)
    if bias is None:  # the backward reads the op's own logits, so callers get a copy that they may change in place
        return logits.to(dtype, copy=True)
    check_tensor("bias", bias, REAL)
    check_same_device("bias", bias, "a", a)
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {list(bias.shape)}; it must be [{weight.shape[0]}], one per class")
    return (logits + bias).to(dtype)


def _plain_pool(a: Tensor, b: Tensor, eps: float = 1e-6, sign_root: bool = False) -> Tensor:
    m = (a.flatten(2) / a[0, 0].numel() @ b.flatten(2).mT).flatten(1)
    return F.normalize(m.sign() * (m.abs() + eps).sqrt() if sign_root else m * (m.abs() + eps).rsqrt())


def _flops(a: Tensor, b: Tensor, classes: int) -> tuple[float, float]:
    forward = 2 * a.shape[0] * a.shape[1] * b.shape[1] * (a.shape[2] + classes)
    return forward, 2 * forward


def _condition(case: Case, tensors: list[Tensor], _: torch.Generator) -> list[Tensor]:
    """Zero or clear of it: the gradient of a tiny feature is beyond float16."""
    return [(x + 0.1 * x.sign()).clamp_min(-math.inf if case.signed else 0) for x in tensors[:2]] + tensors[2:]


_POOL = Op(
    name="bilinear_pool",
    module="bilinear",
    inputs=("a", "b"),
    options={"eps": float, "sign_root": bool},
    outputs=("out", "inverse_norm"),
    kept=("out", "inverse_norm"),
    describe=_describe_pool,
    flops=lambda a, b, *_: _flops(a, b, 0),
    lacks_last=True,
    function=bilinear_pool,
    plain=_plain_pool,
    examples=((((16, 256, 7, 7),) * 2, {}),),
    call_on=lambda shape, eps=1e-6, sign_root=False: ((shape, shape), {"eps": eps, "sign_root": sign_root}),
    deciding=("sign_root",),
    condition=_condition,
    follows_tf32=True,
    # The normalisation can cancel a lone channel, and its gradient is then nothing but rounding error.
    least_norm=lambda shapes: math.sqrt(shapes[0][0]) if 1 in (shapes[0][1], shapes[1][1]) else 1e-300,
    has_signed_path=lambda shapes: shapes[0][1] * shapes[1][1] > 1,  # one number has no gradient to get wrong
)
_pool = register(_POOL)
_classify = register(
    replace(
        _POOL,
        name="bilinear_classify",
        inputs=("a", "b", "weight"),
        shared=("weight",),
        describe=_describe_classify,
        flops=lambda a, b, weight, *_: _flops(a, b, weight.shape[0]),
        lacks_last=False,
        function=bilinear_classify,
        plain=lambda a, b, weight, **options: F.linear(_plain_pool(a, b, **options), weight.to(a.dtype)),
        examples=((((16, 256, 7, 7), (16, 256, 7, 7), (7, 256 * 256)), {}),),
        call_on=lambda shape, classes=7, eps=1e-6, sign_root=False: (
            (shape, shape, (classes, shape[1] ** 2)),
            {"eps": eps, "sign_root": sign_root},
        ),
        note=lambda case: f", {case.shapes[2][0]} classes",
    )
)
