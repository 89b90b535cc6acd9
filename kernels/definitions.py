"""What every back end shares, the reference included. This needs no Triton."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# Across the projection's cut, 1 / gap becomes gap / floor^2 once the gap between two eigenvalues is below
# floor = TIE * (the larger of the two) + NOISE * (the largest of all). It is continuous, and zero at a tie.
TIE, NOISE = 1e-4, 1e-12


SLAB_ELEMENTS = 1 << 27  # about the most of the bilinear feature that a GPU holds at once

_HERE = nullcontext()


def on_device(index: int) -> AbstractContextManager[None]:
    """A launch goes to the current device, which need not be the tensors'. The CPU is -1."""
    return _HERE if index < 0 or index == torch._C._cuda_getDevice() else torch.cuda.device(index)


def precision_for(dtype: torch.dtype) -> str:
    """bfloat16 keeps its own products. float16 takes TF32's: the same digits, and float32's range."""
    if dtype == torch.bfloat16:
        return "bf16"
    return (
        "tf32"
        if dtype == torch.float16 or torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
        else "tf32x3"
    )


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.complex128 if x.is_complex() else torch.float64


def clip_range(images: Tensor) -> tuple[Tensor, Tensor]:
    """[0, 1], widened to hold each image: its ends, as [batch, 1, 1, 1]. A plane with a NaN plays no part."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(low < 0, low, 0).amin(1, keepdim=True), torch.where(high > 1, high, 1).amax(1, keepdim=True)
