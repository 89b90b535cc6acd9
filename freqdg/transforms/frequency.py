"""Augmentations of the spectrum. Both come before normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freqdg.ops.augment import amplitude_mix, frequency_noise
from freqdg.ops.checks import check_matches
from freqdg.ops.reference import working_dtype
from freqdg.transforms.images import Transform, as_batch, is_image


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


class AmplitudeMix(Transform):
    """Blends each image's amplitude spectrum with a partner's, and keeps its phase.

    Partners are `others`, one for each image. Otherwise they are drawn from `partners`, or else from the batch itself.
    Without `partners`, a second argument that is an image is `others`.

    Args:
        alpha: the partner's weight is drawn from U(0, alpha), or from U(low, high) for a pair.
        window: mix only the frequencies up to this fraction of the shorter side. With `alpha=(1, 1)` it is the beta of
            Fourier domain adaptation (Yang and Soatto, CVPR 2020).
        partners: a data set of images, or of (image, label). They are resized to fit.
    """

    def __init__(self, alpha: float | Sequence[float] = 1.0, window: float | None = None, partners: Any = None) -> None:
        super().__init__()
        self.alpha, self.window, self.partners = alpha, window, partners
        if len(self.bounds) != 2 or not 0 <= self.bounds[0] <= self.bounds[1] <= 1:
            raise ValueError(f"alpha is {alpha!r}; it must be between 0 and 1, or a rising pair of such numbers")
        if window is not None and not 0 <= window <= 0.5:
            raise ValueError(f"window is {window!r}; it must be between 0 and 0.5")
        if partners is not None and not len(partners):
            raise ValueError("partners is empty; it must hold images")

    @property
    def bounds(self) -> Sequence[float]:
        return self.alpha if isinstance(self.alpha, Sequence) else (0, self.alpha)

    def _drawn(self, batch: Tensor) -> Tensor:
        def fitted(item: Any) -> Tensor:
            image = as_batch(item[0] if isinstance(item, (tuple, list)) else item, "a partner")[0].to(batch.device)
            if len(image) > 1 or image.shape[1] not in (1, batch.shape[1]):
                raise ValueError(f"a partner is {list(image.shape)}; it must be one image of {batch.shape[1]} channels")
            if image.shape[2:] != batch.shape[2:]:
                image = F.interpolate(image.float(), batch.shape[2:], mode="bilinear", antialias=True)
            return image.expand(1, *batch.shape[1:]).to(batch.dtype)

        return torch.cat([fitted(self.partners[i]) for i in torch.randint(len(self.partners), (len(batch),)).tolist()])

    def apply_to(self, batch: Tensor, others: Tensor | None = None) -> Tensor:
        others = self._drawn(batch) if others is None and self.partners is not None else others
        if others is None and len(batch) == 1:
            raise ValueError(
                f"images has shape {list(batch.shape[1:])}: one image has no partner, so pass one as `others`, or give "
                "the transform `partners`"
            )
        low, high = self.bounds
        weight = torch.rand(len(batch), device=batch.device, dtype=torch.float32).mul_(high - low).add_(low)
        partners = draw_partners(batch) if others is None else torch.arange(len(batch), device=batch.device)
        radius = None if self.window is None else int(min(batch.shape[2:]) * self.window)
        return amplitude_mix(
            batch, batch if others is None else others, partners, weight.to(working_dtype(batch.dtype)), radius
        )

    def forward(self, images: Any, *labels: Any, others: Any = None) -> Any:
        if others is None and self.partners is None and len(labels) == 1 and (labels[0] is None or is_image(labels[0])):
            others, labels = labels[0], ()
        if others is None:
            return super().forward(images, *labels)
        (batch, restore), theirs = as_batch(images), as_batch(others, "others")[0]
        check_matches("others", theirs, batch.shape, batch.dtype, batch.device)
        mixed = restore(self.apply_to(batch, theirs))
        return (mixed, *labels) if labels else mixed

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, window={self.window}"


class FrequencyNoise(Transform):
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

    def apply_to(self, batch: Tensor) -> Tensor:
        radius = int(min(self.radius, max(batch.shape[2:])))
        noisy = frequency_noise(batch, *draw_noise(batch, radius), radius)
        if self.p < 1:
            noisy = torch.where(torch.rand(len(batch), 1, 1, 1, device=batch.device) < self.p, noisy, batch)
        return noisy

    def extra_repr(self) -> str:
        return f"radius={self.radius}, p={self.p}"
