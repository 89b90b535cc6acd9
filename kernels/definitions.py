"""The parts of the ops' definitions that every back end shares, the reference included. This needs no Triton."""

import torch
from torch import Tensor

# Across the projection's cut, 1 / gap becomes gap / floor^2 once the gap between two eigenvalues is below
# floor = TIE * (the larger of the two) + NOISE * (the largest of all). It is continuous, and zero at a tie.
TIE, NOISE = 1e-4, 1e-12


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.complex128 if x.is_complex() else torch.float64


def clip_range(images: Tensor) -> tuple[Tensor, Tensor]:
    """[0, 1], widened to hold each image: its ends, as [batch, 1, 1, 1]. A plane with a NaN plays no part."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(low < 0, low, 0).amin(1, keepdim=True), torch.where(high > 1, high, 1).amax(1, keepdim=True)
