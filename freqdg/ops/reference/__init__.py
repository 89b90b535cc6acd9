"""The ops in plain PyTorch: the specification, and the back end for any device, dtype and size.

Each `backward` is differentiable in `grad` and in the op's inputs. Every back end's higher derivatives come from it.
"""

import torch
from torch import Tensor


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def normaliser(x: Tensor) -> Tensor:
    """For each `x[i]`, the power of two that brings its largest magnitude into [1, 2), kept a normal number."""
    tiny = torch.finfo(x.dtype).tiny
    largest = x.detach().abs().amax(tuple(range(1, x.ndim)), keepdim=True).clamp(tiny, 1 / tiny)
    return 2 * torch.frexp(largest).mantissa / largest
