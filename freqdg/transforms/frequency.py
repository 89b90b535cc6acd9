"""Augmentations of the spectrum, for `[B, C, H, W]` or one `[C, H, W]`. Both come before normalisation."""

import math

import torch
from torch import Tensor, nn

from freqdg.ops.checks import REAL, check_matches, check_tensor
from freqdg.ops.frequency_split import low_band
from freqdg.ops.reference import working_dtype


def _spectrum(name: str, images: Tensor) -> Tensor:
    """[B, C, H, W // 2 + 1]"""
    check_tensor(name, images, REAL)
    if images.ndim not in (3, 4) or images.numel() == 0:
        raise ValueError(f"{name} has shape {list(images.shape)}; it must be [B, C, H, W] or [C, H, W], and not empty")
    return torch.fft.rfft2(images.reshape(-1, *images.shape[-3:]).to(working_dtype(images.dtype)))


def _amplitude(spectrum: Tensor) -> Tensor:
    return (spectrum.real.square() + spectrum.imag.square()).sqrt()  # several times faster than abs()


def _images(spectrum: Tensor, like: Tensor) -> Tensor:
    # One axis at a time: a 1-D real inverse ignores the imaginary parts at DC and Nyquist on every device.
    images = torch.fft.irfft(torch.fft.ifft(spectrum, dim=-2), n=like.shape[-1])
    return images.clamp(0, 1).to(like.dtype).view(like.shape)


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
        spectrum = _spectrum("images", images)
        amplitude, count = _amplitude(spectrum), len(spectrum)
        weight = self.alpha * torch.rand(count, 1, 1, 1, device=images.device, dtype=amplitude.dtype)
        if others is None:
            shift = torch.randint(1, max(count, 2), (count,), device=images.device)
            partner = amplitude[(torch.arange(count, device=images.device) + shift) % count]
        else:
            check_matches("others", others, images.shape, images.dtype, images.device)
            partner = _amplitude(_spectrum("others", others))
        mixed, present = torch.lerp(amplitude, partner, weight), amplitude > 0
        gain = mixed / torch.where(present, amplitude, 1)
        return _images(torch.complex(torch.where(present, spectrum.real * gain, mixed), spectrum.imag * gain), images)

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
        spectrum = _spectrum("images", images)
        count, _, height, half = spectrum.shape
        width, amplitude = images.shape[-1], _amplitude(spectrum)
        phase = torch.atan2(spectrum.imag.contiguous(), spectrum.real.contiguous())
        factor, shift = torch.rand(2, count, 1, height, half, device=images.device, dtype=amplitude.dtype) * 2 - 1
        # By Parseval, the mean squared amplitude over the whole spectrum is the image's energy.
        power = images.reshape(count, -1).to(amplitude.dtype).square().sum(1).view(-1, 1, 1, 1) / images.shape[-3]
        hiss = torch.randn_like(factor) * (power * 1e-3).sqrt()  # 30 dB down
        inside = low_band(height, width, self.radius, images.device)
        amplitude = torch.addcmul(hiss * inside, amplitude, 1 + 0.5 * factor * inside)
        phase = torch.addcmul(math.pi / 6 * shift * ~inside, phase, 1 + 0.2 * factor * ~inside)
        noisy = _images(torch.complex(amplitude * phase.cos(), amplitude * phase.sin()), images)
        chosen = torch.rand(*images.shape[:-3], 1, 1, 1, device=images.device) < self.p
        return torch.where(chosen, noisy, images)

    def extra_repr(self) -> str:
        return f"radius={self.radius}, p={self.p}"
