"""`images` is [batch, channels, height, width]. Autograd differentiates these as they stand."""

import torch
from torch import Tensor

from freqdg.ops.reference import working_dtype
from freqdg.ops.reference.band import low_band


def _spectrum(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Real parts, imaginary parts and amplitudes. A zero gets a real part of 1, which gives it a phase and a slope."""
    spectrum = torch.fft.rfft2(images.to(working_dtype(images.dtype)))
    square = spectrum.real.square() + spectrum.imag.square()  # several times faster than abs()
    absent = square < torch.finfo(square.dtype).tiny
    return spectrum.real + absent, spectrum.imag.contiguous(), (square + absent).sqrt() * ~absent


def _images(real: Tensor, imaginary: Tensor, like: Tensor) -> Tensor:
    # One axis at a time: a 1-D real inverse ignores the imaginary parts at DC and Nyquist on every device.
    images = torch.fft.irfft(torch.fft.ifft(torch.complex(real, imaginary), dim=-2), n=like.shape[-1])
    return images.clamp(0, 1).to(like.dtype)


def amplitude_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor) -> Tensor:
    real, imaginary, amplitude = _spectrum(images)
    theirs = (amplitude if others is images else _spectrum(others)[2])[partners % len(images)]
    gain = torch.lerp(amplitude, theirs, weight.view(-1, 1, 1, 1)) / (amplitude + (amplitude == 0))
    return _images(real * gain, imaginary * gain, images)


def frequency_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Tensor:
    height, width = images.shape[-2:]
    inside = low_band(height, width, radius, images.device)
    rows, columns = torch.arange(height, device=images.device), torch.arange(width // 2 + 1, device=images.device)
    own_mirror = 2 * columns % width == 0
    copied, fixed = (2 * rows > height)[:, None] & own_mirror, (2 * rows % height == 0)[:, None] & own_mirror
    factor = torch.where(copied, factor[:, -rows], factor)[:, None]
    shift = torch.where(copied, shift[:, -rows] * (2 * inside - 1), shift)[:, None]
    real, imaginary, amplitude = _spectrum(images)
    phase, turns = torch.atan2(imaginary, real), ~(inside | fixed)
    amplitude = torch.addcmul(shift * inside, amplitude, torch.where(inside, factor, 1))
    phase = torch.addcmul(shift * turns, phase, torch.where(turns, factor, 1))
    return _images(amplitude * phase.cos(), amplitude * phase.sin(), images)
