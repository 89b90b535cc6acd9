"""The half spectrum of a real plane, `[..., height, width // 2 + 1]`."""

import math

import torch
from torch import Tensor


def turns(rows: int, columns: int, length: int, like: Tensor, first_row: int = 0) -> tuple[Tensor, Tensor]:
    """The cosines and sines of a transform of `length`, each `[rows, columns]`."""
    first, second = (torch.arange(count, device=like.device) for count in (rows, columns))
    angle = ((first + first_row)[:, None] * second % length).to(like.dtype) * (2 * math.pi / length)
    return angle.cos(), angle.sin()


def multiplicity(length: int, like: Tensor) -> Tensor:
    """How many frequencies each one of a half spectrum stands for."""
    return (2 * torch.arange(length // 2 + 1, device=like.device) % length != 0).to(like.dtype) + 1


def polar_parts(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Real parts, imaginary parts and lengths: several times faster than abs(), angle() and polar().

    A zero stands as the number 1, which gives it a phase and a slope. The last result is 1 there, and 0 elsewhere.
    """
    square = torch.addcmul(real * real, imaginary, imaginary)
    absent = (square < torch.finfo(square.dtype).tiny).to(square.dtype)
    return real + absent, imaginary, square.add_(absent).sqrt_(), absent


def low_band(height: int, width: int, radius: float, device: torch.device) -> Tensor:
    """Which entries have `|u| <= radius` and `|v| <= radius`."""
    rows, columns = torch.arange(height, device=device), torch.arange(width // 2 + 1, device=device)
    return (torch.minimum(rows, height - rows) <= radius)[:, None] & (columns <= radius)


def own_mirrors(length: int) -> slice:
    """The frequencies that are their own mirror images: DC, and Nyquist if there is one."""
    return slice(0, None, length if length % 2 else length // 2)


def hermitian_(spectrum: Tensor, width: int, axes: int = 2) -> Tensor:
    """Keeps the Hermitian part of the DC and Nyquist columns, in place. The last `axes` are transformed.

    Whatever goes into a real inverse transform needs this. On a CPU the rest is ignored, but cuFFT leaves the result
    undefined, and at some lengths does use it (pytorch/pytorch#154496).
    """
    columns = spectrum[..., own_mirrors(width)].mul_(0.5)
    others = tuple(range(-axes, -1))
    columns.add_((columns.flip(others).roll((1,) * len(others), others) if others else columns.clone()).conj())
    return spectrum
