"""FAMLP's layer: a filter plus a low-rank enhancement. The enhancement is also an op of its own."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import REAL, as_integer, check_matches, check_same_device, check_tensor
from freqdg.ops.low_rank_project import plain as plain_projection
from freqdg.ops.low_rank_project import projection_flops
from freqdg.ops.plan import keeps_plans
from freqdg.ops.record import Case, Layouts, Op, Shapes
from freqdg.ops.reference import in_working_dtype, working_dtype
from freqdg.ops.registration import register
from freqdg.ops.spectral_filter import filter_flops
from freqdg.ops.spectral_filter import plain as plain_filter
from freqdg.symbolic import fx_leaf


def _describe_enhance(x: Tensor, down: Tensor, up: Tensor, rank: int, spectral: bool, prefix: int) -> Layouts:
    check_tensor("x", x, REAL)
    if x.ndim != 3 or not 0 <= prefix < x.shape[1] or x.shape[2] == 0:
        raise ValueError(f"x is {list(x.shape)} and prefix {prefix}; x needs channels, and tokens past the prefix")
    if down.ndim != 2 or down.shape[1] == 0 or rank < 0:
        raise ValueError(f"down is {list(down.shape)} and rank {rank}; they must be [features, width] and 0 or more")
    (batch, tokens, channels), width, dtype = x.shape, down.shape[1], working_dtype(x.dtype)
    features = channels // 2 + 1 if spectral else channels
    check_matches("down", down, (features, width), dtype, x.device)
    check_matches("up", up, (width, features), dtype, x.device)
    thin = (batch, tokens - prefix, width, 2 if spectral else 1), dtype
    vectors = (batch, width, width), torch.complex128 if spectral else torch.float64
    return [(x.shape, x.dtype), thin, thin, vectors, ((batch, width), torch.float64)]


def _describe(x: Tensor, down: Tensor, up: Tensor, mask: Tensor, rank: int, spectral: bool, prefix: int) -> Layouts:
    layouts = _describe_enhance(x, down, up, rank, spectral, prefix)
    tokens, channels = x.shape[1] - prefix, x.shape[2]
    shape: tuple[int, ...] = (tokens, channels // 2 + 1, 2)
    if mask.ndim == 4:
        if mask.shape[0] == 0 or tokens % mask.shape[0]:
            raise ValueError(f"mask has shape {list(mask.shape)}; a grid's height must divide the {tokens} tokens")
        shape = (mask.shape[0], tokens // mask.shape[0] // 2 + 1, channels, 2)
    check_matches("mask", mask, shape, down.dtype, x.device)
    return layouts


def _prepared(x: Tensor, weights: dict[str, Tensor], rank: int, spectral: bool, prefix: int) -> list[object]:
    check_tensor("x", x, REAL, least_dims=2)
    for name, weight in weights.items():
        check_tensor(name, weight, REAL)
        check_same_device(name, weight, "x", x)
    return [
        x if x.ndim == 3 else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]),
        *(in_working_dtype(weight, x) for weight in weights.values()),
        *(as_integer("rank", rank), bool(spectral), as_integer("prefix", prefix), dispatch.requested()),
    ]


@fx_leaf
@keeps_plans
def low_rank_enhance(x: Tensor, down: Tensor, up: Tensor, rank: int, spectral: bool = True, prefix: int = 0) -> Tensor:
    """`irfft2(SVD_rank(rfft2(x) @ down) @ up)` with orthonormal transforms, for `x` of `[..., tokens, channels]`.

    Args:
        down, up: real, `[channels // 2 + 1, width]` and `[width, channels // 2 + 1]`.
        spectral: without it there is no transform, and the weights have `channels` in place of the half spectrum.
        prefix: this many leading tokens take no part, and their result is zero.
    """
    out = _enhance(*_prepared(x, {"down": down, "up": up}, rank, spectral, prefix))
    return out if x.ndim == 3 else out.view(x.shape)


@fx_leaf
@keeps_plans
def adaptive_filter(
    x: Tensor, down: Tensor, up: Tensor, mask: Tensor, rank: int, spectral: bool = True, prefix: int = 0
) -> Tensor:
    """`spectral_filter(x, mask) + low_rank_enhance(x, down, up, rank, spectral)`, fused.

    Args:
        mask: `[tokens, channels // 2 + 1, 2]`. Or `[height, width // 2 + 1, channels, 2]`, to filter the tokens as a
            grid with a mask for each channel.
        prefix: this many leading tokens, such as a class token, pass unchanged.
    """
    out = _layer(*_prepared(x, {"down": down, "up": up, "mask": mask}, rank, spectral, prefix))
    return out if x.ndim == 3 else out.view(x.shape)


def _plain(
    x: Tensor,
    down: Tensor,
    up: Tensor,
    mask: Tensor | None = None,
    *,
    rank: int,
    spectral: bool = True,
    prefix: int = 0,
) -> Tensor:
    """The paper's formula. A token mask shares the enhancement's transforms."""
    if prefix:
        head, tokens = x.split([prefix, x.shape[-2] - prefix], -2)
        return torch.cat([head * (mask is not None), _plain(tokens, down, up, mask, rank=rank, spectral=spectral)], -2)
    if spectral:
        spectrum = torch.fft.rfft2(x.to(down.dtype), norm="ortho")
        total = plain_projection(spectrum @ down.to(spectrum.dtype), rank) @ up.to(spectrum.dtype)
        if mask is not None and mask.ndim == 3:
            total, mask = total + spectrum * torch.view_as_complex(mask), None
        out = torch.fft.irfft2(total, x.shape[-2:], norm="ortho").to(x.dtype)
    else:
        out = plain_projection(x @ down.to(x.dtype), rank) @ up.to(x.dtype)
    if mask is None:
        return out
    if mask.ndim == 3:
        return out + plain_filter(x, mask)
    return out + plain_filter(x.unflatten(-2, (len(mask), -1)), mask, (-3, -2)).reshape(x.shape)


def _enhance_flops(x: Tensor, down: Tensor, up: Tensor, rank: int, spectral: bool, prefix: int) -> tuple[float, float]:
    batch, tokens = x.shape[0], x.shape[1] - prefix
    products = 4 * batch * tokens * down.numel() * (2 if spectral else 1)
    forward, backward = projection_flops(batch, tokens, down.shape[1], rank, spectral)
    return products + forward, 2 * products + backward


def _flops(
    x: Tensor, down: Tensor, up: Tensor, mask: Tensor, rank: int, spectral: bool, prefix: int
) -> tuple[float, float]:
    tokens = x.shape[1] - prefix
    filtering = filter_flops(x.shape[0] * tokens * x.shape[2], tokens * (x.shape[2] if mask.ndim == 3 else 1))
    forward, backward = _enhance_flops(x, down, up, rank, spectral, prefix)
    return forward + filtering[0], backward + filtering[1]


def _condition(case: Case, tensors: list[Tensor], _: torch.Generator) -> list[Tensor]:
    """Weak columns leave a gap at the cut, and both branches are about as large as x."""
    x, down, up, *mask = tensors
    down[:, case.options["rank"] :] *= 0.3 / math.sqrt(len(up))
    return [x, down / math.sqrt(len(down)), up / math.sqrt(max(case.options["rank"], 1)), *mask]


def _call_on(
    shape: tuple[int, ...], width: int = 32, rank: int = 8, spectral: bool = True, prefix: int = 0, *, masked: bool
) -> tuple[Shapes, dict[str, Any]]:
    half = shape[-1] // 2 + 1
    features, mask = half if spectral else shape[-1], (shape[-2] - prefix, half, 2)
    shapes = shape, (features, width), (width, features), *[mask] * masked
    return shapes, {"rank": rank, "spectral": spectral, "prefix": prefix}


_ENHANCE = Op(
    name="low_rank_enhance",
    module="adaptive_filter",
    inputs=("x", "down", "up"),
    shared=("down", "up"),
    options={"rank": int, "spectral": bool, "prefix": int},
    outputs=("out", "thin", "projected", "vectors", "values"),
    kept=("thin", "projected", "vectors", "values"),
    describe=_describe_enhance,
    flops=_enhance_flops,
    lacks_last=True,
    waits=True,
    function=low_rank_enhance,
    plain=_plain,
    examples=((((16, 196, 384), (384, 32), (32, 384)), {"rank": 8, "spectral": False}),),
    call_on=partial(_call_on, masked=False),
    condition=_condition,
    tolerances=(1e-4, 1e-3),
    follows_tf32=True,
    deciding=("rank", "spectral", "prefix"),
)
_enhance = register(_ENHANCE)
_layer = register(
    replace(
        _ENHANCE,
        name="adaptive_filter",
        inputs=("x", "down", "up", "mask"),
        shared=("down", "up", "mask"),
        describe=_describe,
        flops=_flops,
        lacks_last=False,
        function=adaptive_filter,
        examples=((((16, 197, 384), (193, 32), (32, 193), (196, 193, 2)), {"rank": 8, "prefix": 1}),),
        call_on=partial(_call_on, masked=True),
        note=lambda case: ", grid" * (len(case.shapes[3]) == 4),
    )
)
