"""Augmentations of the spectrum, for `[B, C, H, W]` or one `[C, H, W]`. Both come before normalisation."""

import math

import torch
from torch import Tensor, nn

from freqdg.ops.augment import amplitude_mix, frequency_noise
from freqdg.ops.checks import REAL, check_matches, check_tensor
from freqdg.ops.reference import working_dtype


def as_batch(images: Tensor) -> Tensor:
    check_tensor("images", images, REAL)
    if images.ndim not in (3, 4) or images.numel() == 0:
        raise ValueError(f"images has shape {list(images.shape)}; it must be [B, C, H, W] or [C, H, W], and not empty")
    return images.reshape(-1, *images.shape[-3:])


def draw_partners(images: Tensor) -> Tensor:
    """For each image, the index of another."""
    count = len(images)
    shift = torch.randint(1, count, (count,), device=images.device)
    return (torch.arange(count, device=images.device) + shift) % count


def _uniform(shape: tuple[int, ...], centre: float, reach: float, device: torch.device) -> Tensor:
    """16 random bits each. A CPU draws on one thread, and whole floats would cost as much as the kernel."""
    count = math.prod(shape)
    bits = torch.randint(-(2**63), 2**63 - 1, ((count + 3) // 4,), device=device).view(torch.int16)
    return bits[:count].view(shape).float().mul_(reach / 2**15).add_(centre + reach / 2**16)


def draw_noise(images: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """`frequency_noise`'s factors and shifts. They are drawn in float32, so a seed means the same for every dtype."""
    count, channels, height, width = images.shape
    dtype, shape = working_dtype(images.dtype), (count, height, width // 2 + 1)
    factor, shift = _uniform(shape, 1, 0.2, images.device), _uniform(shape, 0, math.pi / 6, images.device).to(dtype)
    # By Parseval, the mean squared amplitude over the whole spectrum is a channel's energy. The hiss is 30 dB down.
    hiss = torch.linalg.vector_norm(images, dim=3, dtype=dtype).square().sum((1, 2)).mul(1e-3 / channels)
    for rows in (slice(radius + 1), slice(max(height - radius, radius + 1), height)):
        band = factor[:, rows, : radius + 1].uniform_(0.5, 1.5)
        shift[:, rows, : radius + 1] = torch.randn_like(band) * hiss.detach().sqrt().view(-1, 1, 1)
    return factor.to(dtype), shift


class AmplitudeMix(nn.Module):
    """Blends each image's amplitude spectrum with a partner's by a weight from U(0, alpha), and keeps its phase.

    Partners are `others`, one per image, or else other images of the batch.
    """

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha is {alpha!r}; it must be between 0 and 1")
        self.alpha = alpha

    def forward(self, images: Tensor, others: Tensor | None = None) -> Tensor:
        batch = as_batch(images)
        if others is None and len(batch) == 1:
            raise ValueError(
                f"images has shape {list(images.shape)}: one image has no partner, so pass one as `others`"
            )
        weight = self.alpha * torch.rand(len(batch), device=images.device, dtype=torch.float32)
        if others is None:
            others, partners = batch, draw_partners(batch)
        else:
            check_tensor("others", others, REAL)
            check_matches("others", others, images.shape, images.dtype, images.device)
            others, partners = others.reshape(batch.shape), torch.arange(len(batch), device=images.device)
        return amplitude_mix(batch, others, partners, weight.to(working_dtype(images.dtype))).view(images.shape)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"


class FrequencyNoise(nn.Module):
    """FFDI's augmentation: noise on the amplitude inside `radius` and on the phase outside it, shared by the channels.

    Args:
        radius: as in `freqdg.ops.frequency_split`; 25 suits 224 pixels.
        p: the chance that an image is changed.
    """

    def __init__(self, radius: float = 25, p: float = 0.5) -> None:
        super().__init__()
        if not radius >= 0 or not 0 <= p <= 1:
            raise ValueError(f"radius is {radius!r} and p {p!r}; radius must be 0 or more, and p between 0 and 1")
        self.radius, self.p = radius, p

    def forward(self, images: Tensor) -> Tensor:
        batch = as_batch(images)
        radius = int(min(self.radius, max(batch.shape[2:])))
        noisy = frequency_noise(batch, *draw_noise(batch, radius), radius)
        if self.p < 1:
            noisy = torch.where(torch.rand(len(batch), 1, 1, 1, device=images.device) < self.p, noisy, batch)
        return noisy.view(images.shape)

    def extra_repr(self) -> str:
        return f"radius={self.radius}, p={self.p}"
