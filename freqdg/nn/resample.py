"""Carrying a learned mask to another signal size. A response keeps its place in cycles per element."""

import math

import torch
from torch import Tensor


def _interpolate(mask: Tensor, axis: int, count: int, step: float, periodic: bool) -> Tensor:
    """Linear samples at 0, step, 2 step, ..."""
    length = mask.shape[axis]
    position = torch.arange(count, device=mask.device) * step
    below = position.long().clamp(max=length - 1)
    above = (below + 1) % length if periodic else (below + 1).clamp(max=length - 1)
    weight = (position - below).to(mask.dtype).reshape(count, *[1] * (mask.ndim - axis - 1))
    return torch.lerp(mask.index_select(axis, below), mask.index_select(axis, above), weight)


def resample_grid(mask: Tensor, axis: int, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
    """`mask` has the half spectrum of a signal of size `old` on `axis` and the next."""
    mask = _interpolate(mask, axis, new[0], old[0] / new[0], periodic=True)
    return _interpolate(mask, axis + 1, new[1] // 2 + 1, old[1] / new[1], periodic=False)


def resample_tokens(mask: Tensor, tokens: int) -> Tensor:
    """`mask` has token frequencies on axis 0. Tokens of a square grid interleave its two axes' frequencies."""
    old, new = math.isqrt(len(mask)), math.isqrt(tokens)
    if old * old != len(mask) or new * new != tokens:
        return _interpolate(mask, 0, tokens, len(mask) / tokens, periodic=True)
    mask = mask.unflatten(0, (old, old))
    for axis in (0, 1):
        mask = _interpolate(mask, axis, new, old / new, periodic=True)
    return mask.flatten(0, 1)
