"""`images` is [batch, channels, height, width]. Autograd differentiates these as they stand."""

from typing import Any

import torch
from torch import Tensor

from freqdg.kernels.definitions import clip_range
from freqdg.ops.reference import working_dtype
from freqdg.ops.reference.pieces import is_differentiated, pieces, placed
from freqdg.ops.reference.spectrum import hermitian_, low_band, own_mirrors, polar_parts


def _parts(images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    spectrum = torch.fft.rfft2(images.to(working_dtype(images.dtype)))
    return polar_parts(spectrum.real.contiguous(), spectrum.imag.contiguous())


def clipped_(result: Tensor, images: Tensor) -> Tensor:
    low, high = (end.to(result.dtype) for end in clip_range(images))
    return result.clamp(low, high) if is_differentiated(result) else result.clamp_min_(low).clamp_max_(high)


def _images(spectrum: Tensor, images: Tensor) -> Tensor:
    return clipped_(torch.fft.irfft2(hermitian_(spectrum, images.shape[-1]), images.shape[-2:]), images)


def _runs(images: Tensor, *others: Tensor) -> list[slice]:
    if is_differentiated(images, *others):
        return [slice(None)]
    return pieces(images, len(images), images[0].numel())


def amplitude_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor, radius: int) -> Any:
    runs, out = _runs(images, others, weight), None
    theirs: Any = None
    own = [_parts(images[at]) for at in runs]
    for at, parts in zip(runs, own, strict=True):
        *_, length, absent = parts if others is images else _parts(others[at])
        theirs = placed(theirs, at, length - absent, (len(images), *length.shape[1:]), length.dtype)
    partners, inside = partners % len(images), low_band(images.shape[2], images.shape[3], radius, images.device)
    for at, (real, imaginary, length, absent) in zip(runs, own, strict=True):
        share = weight[at, None, None, None] * inside
        gain = torch.lerp(length - absent, theirs.index_select(0, partners[at]), share).div_(length)
        out = placed(
            out, at, _images(torch.complex(real * gain, imaginary * gain), images[at]), images.shape, images.dtype
        )
    return out


def frequency_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Any:
    (height, width), out = images.shape[-2:], None
    inside = low_band(height, width, radius, images.device).to(factor.dtype)
    turns = 1 - inside
    turns[own_mirrors(height), own_mirrors(width)].zero_()
    for at in _runs(images, factor, shift):
        real, imaginary, length, absent = _parts(images[at])
        times, plus = factor[at, None], shift[at, None]
        amplitude = torch.addcmul(plus * inside, length - absent, torch.addcmul(1 - inside, times, inside))
        phase = torch.addcmul(plus * turns, torch.atan2(imaginary, real), torch.addcmul(1 - turns, times, turns))
        spectrum = torch.complex(amplitude * phase.cos(), amplitude * phase.sin())
        columns = spectrum[..., own_mirrors(width)]
        columns[..., height // 2 + 1 :, :] = columns[..., 1 : (height + 1) // 2, :].flip(-2).conj()
        out = placed(out, at, _images(spectrum, images[at]), images.shape, images.dtype)
    return out
