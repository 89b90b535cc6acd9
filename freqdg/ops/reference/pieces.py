"""Working through a large call a piece at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Elements in one temporary: a few fit a processor's cache, and one keeps a GPU busy for longer than its launch takes.
CPU_ELEMENTS, GPU_ELEMENTS = 1 << 19, 1 << 23


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_differentiated(*tensors: Tensor | None) -> bool:
    """Then a formula must run whole, and must not branch on values."""
    return (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)) or is_transformed()


def pieces(like: Tensor, count: int, each: int, whole: bool = False, least: int = 1) -> list[slice]:
    """Nearly equal runs of `count` items that have `each` elements apiece, sized for `like`'s device."""
    most = count if whole else max((CPU_ELEMENTS if like.is_cpu else GPU_ELEMENTS) // each, least)
    if most >= count:
        return [slice(None)]
    size = -(count // (-count // most))
    return [slice(start, start + size) for start in range(0, count, size)]


def placed(
    whole: Tensor | None, at: slice | tuple[slice, ...], piece: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """`whole` with `whole[at] = piece`. The first piece brings None, and costs no copy if it is the only one."""
    if piece.shape == tuple(shape):
        return piece.to(dtype, memory_format=torch.contiguous_format)
    whole = piece.new_empty(shape, dtype=dtype) if whole is None else whole
    whole[at] = piece
    return whole


def added(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)
