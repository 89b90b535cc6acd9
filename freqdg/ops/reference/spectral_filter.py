"""`x` is [batch, groups, height, width, channels]; `mask` is [groups, height, width // 2 + 1, channels, 2]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops.reference import normaliser

_AXES = (-3, -2)


def _real_columns(width: int, device: torch.device) -> Tensor:
    """The DC and Nyquist columns, which are their own mirror images."""
    return (2 * torch.arange(width // 2 + 1, device=device) % width == 0)[:, None]


def _hermitian(mask: Tensor, width: int) -> Tensor:
    """Only the Hermitian part of those columns acts on a real signal. FFT libraries differ on the rest."""
    mask = torch.complex(mask[..., 0], mask[..., 1])
    mirrored = mask.flip(-3).roll(1, -3).conj()
    return torch.where(_real_columns(width, mask.device), mask / 2 + mirrored / 2, mask)


def _spectrum(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The spectrum of `scale * x`, and the scale that keeps it in range."""
    x = x.to(dtype)
    scale = normaliser(x)
    return torch.fft.rfft2(x * scale, dim=_AXES), scale


def _signal(spectrum: Tensor, scale: Tensor, like: Tensor) -> Tensor:
    return (torch.fft.irfft2(spectrum, s=like.shape[2:4], dim=_AXES) / scale).to(like.dtype)


def forward(x: Tensor, mask: Tensor) -> Tensor:
    spectrum, scale = _spectrum(x, mask.dtype)
    return _signal(spectrum * _hermitian(mask, x.shape[3]), scale, x)


def backward(grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
    height, width = x.shape[2:4]
    grad_spectrum, grad_scale = _spectrum(grad, mask.dtype)
    x_grad = mask_grad = None
    if needs[0]:
        x_grad = _signal(grad_spectrum * _hermitian(mask, width).conj(), grad_scale, x)
    if needs[1]:
        spectrum, scale = _spectrum(x, mask.dtype)
        product = torch.view_as_real(grad_spectrum * spectrum.conj())
        total = (product * (1 / (height * width) / scale / grad_scale)[..., None]).sum(0)
        mask_grad = torch.where(_real_columns(width, x.device)[..., None], total, 2 * total)
    return x_grad, mask_grad
