"""An image's low and high frequencies."""

import torch
from torch import Tensor

from freqdg.ops.checks import REAL, check_tensor
from freqdg.ops.reference import in_working_dtype
from freqdg.ops.spectral_filter import spectral_filter


def frequency_split(images: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """`(low, high)` of `images`, `[..., height, width]`.

    `low` keeps the frequencies with `|u| <= radius` and `|v| <= radius`, and `high = images - low`.
    """
    check_tensor("images", images, REAL, least_dims=2)
    if not isinstance(radius, (int, float)) or not radius >= 0:
        raise ValueError(f"radius is {radius!r}; it must be a number, 0 or more")
    # `high` is a small difference, so `low` must not be rounded to half precision first.
    wide, (height, width) = in_working_dtype(images, images), images.shape[-2:]
    mask, reach = (
        torch.zeros(height, width // 2 + 1, 2, dtype=wide.dtype, device=wide.device),
        int(min(radius, max(height, width))),
    )
    band = mask[:, : reach + 1, 0]
    band[: reach + 1], band[max(height - reach, 0) :] = 1, 1
    low = spectral_filter(wide, mask)
    return (low, wide - low) if wide is images else (low.to(images.dtype), (wide - low).to(images.dtype))
