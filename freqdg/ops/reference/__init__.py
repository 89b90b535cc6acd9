"""The ops in plain PyTorch: the specification, and the back end for any device, dtype and size.

Each `backward` is differentiable in `grad` and in the op's inputs. Every back end's higher derivatives come from it.
Large calls go in pieces, which bounds their memory, and on a CPU keeps their temporaries in the cache.
"""

import torch
from torch import Tensor


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def in_working_dtype(weight: Tensor, x: Tensor) -> Tensor:
    dtype = working_dtype(x.dtype)
    return weight if weight.dtype == dtype else weight.to(dtype)


def magnitude(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The largest along `axes`, such that it and its inverse are normal numbers. It has no derivative."""
    x, dtype = x.detach(), working_dtype(x.dtype)
    if x.is_cpu:  # where the norm is not vectorised
        largest = torch.maximum(x.amax(axes, keepdim=True), -x.amin(axes, keepdim=True)).to(dtype)
    else:
        largest = torch.linalg.vector_norm(x, torch.inf, axes, keepdim=True, dtype=dtype)
    return largest.clamp(torch.finfo(dtype).tiny, 1 / torch.finfo(dtype).tiny)


def normaliser(x: Tensor) -> Tensor:
    """For each `x[i]`, the power of two that brings its largest magnitude into [1, 2), kept a normal number."""
    largest = magnitude(x, tuple(range(1, x.ndim)))
    return 2 * torch.frexp(largest).mantissa / largest
