"""An image's low and high frequencies."""

import torch
from torch import Tensor

from freqdg.ops.checks import REAL, check_tensor
from freqdg.ops.reference import in_working_dtype
from freqdg.ops.spectral_filter import spectral_filter
from freqdg.symbolic import fx_leaf


@fx_leaf
def frequency_split(images: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """`(low, high)` of `images`, `[..., height, width]`.

    `low` keeps the frequencies with `|u| <= radius` and `|v| <= radius`, and `high = images - low`.
    """
    check_tensor("images", images, REAL, least_dims=2)
    if not isinstance(radius, (int, float)) or not radius >= 0:
        raise ValueError(f"radius is {radius!r}; it must be a number, 0 or more")
    # `high` is a small difference, so `low` must not be rounded to half precision first.
    wide, (height, width) = in_working_dtype(images, images), images.shape[-2:]
    reach = int(min(radius, max(height, width)))
    rows, columns = min(2 * reach + 1, height), min(reach, width // 2) + 1
    band = torch.ones(rows, columns, 1, dtype=wide.dtype, device=wide.device)
    mask = torch.constant_pad_nd(band, (0, 1, 0, width // 2 + 1 - columns, 0, height - rows)).roll(-reach, 0)
    low = spectral_filter(wide, mask)
    return (low, wide - low) if wide is images else (low.to(images.dtype), (wide - low).to(images.dtype))
