"""The arithmetic of `freqdg.transforms`, which draws the random numbers.

Each result is clipped to [0, 1], widened to hold the image that it came from.
"""

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import REAL, check_matches, check_tensor
from freqdg.ops.reference import working_dtype
from freqdg.ops.registration import Layouts, Signature, register_without_backward


def _layouts(images: Tensor) -> Layouts:
    check_tensor("images", images, REAL)
    if images.ndim != 4:
        raise ValueError(f"images has shape {list(images.shape)}; it must be [batch, channels, height, width]")
    return [(images.shape, images.dtype)]


def _describe_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor) -> Layouts:
    layouts = _layouts(images)
    check_matches("others", others, images.shape, images.dtype, images.device)
    check_matches("partners", partners, images.shape[:1], torch.int64, images.device)
    check_matches("weight", weight, images.shape[:1], working_dtype(images.dtype), images.device)
    return layouts


def _describe_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Layouts:
    layouts = _layouts(images)
    batch, _, height, width = images.shape
    for name, field in (("factor", factor), ("shift", shift)):
        check_matches(name, field, (batch, height, width // 2 + 1), working_dtype(images.dtype), images.device)
    if not 0 <= radius <= max(height, width):
        raise ValueError(f"radius is {radius}; it must be between 0 and the longer side, {max(height, width)}")
    return layouts


_mix = register_without_backward(
    Signature("amplitude_mix", "augment", ("images", "others", "partners", "weight"), ("out",), _describe_mix)
)
_noise = register_without_backward(
    Signature("frequency_noise", "augment", ("images", "factor", "shift"), ("out",), _describe_noise, ("int radius",))
)


def amplitude_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor) -> Tensor:
    """Moves each image's amplitudes `weight` of the way to those of `others[partners % batch]`. A zero has phase 0."""
    return _mix(images, others, partners, weight, dispatch.requested())


def frequency_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Tensor:
    """`factor * value + shift` on the half spectrum: the amplitude inside `radius`, and the phase outside it.

    The result must be real. So the DC and Nyquist columns mirror their first halves of `factor` and `shift`, and the
    frequencies that are their own mirror images keep their phase.
    """
    return _noise(images, factor, shift, radius, dispatch.requested())
