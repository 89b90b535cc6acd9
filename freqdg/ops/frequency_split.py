"""An image's low and high frequencies."""

import torch
from torch import Tensor

from freqdg.ops.checks import REAL, check_tensor
from freqdg.ops.reference import working_dtype
from freqdg.ops.reference.spectrum import low_band
from freqdg.ops.spectral_filter import spectral_filter


def frequency_split(images: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """`(low, high)` of `images`, `[..., height, width]`.

    `low` keeps the frequencies with `|u| <= radius` and `|v| <= radius`, and `high = images - low`.
    """
    check_tensor("images", images, REAL, least_dims=2)
    if not isinstance(radius, (int, float)) or not radius >= 0:
        raise ValueError(f"radius is {radius!r}; it must be a number, 0 or more")
    # `high` is a small difference, so `low` must not be rounded to half precision first.
    wide = images.to(working_dtype(images.dtype))
    band = low_band(images.shape[-2], images.shape[-1], radius, images.device).to(wide.dtype)
    low = spectral_filter(wide, torch.stack([band, torch.zeros_like(band)], -1))
    return low.to(images.dtype), (wide - low).to(images.dtype)
