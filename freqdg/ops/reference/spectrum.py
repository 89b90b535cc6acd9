"""The half spectrum of a real plane, `[..., height, width // 2 + 1]`."""

import torch
from torch import Tensor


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
