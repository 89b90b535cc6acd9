"""`x` is [batch, groups, height, width, channels]; `mask` is [groups, height, width // 2 + 1, channels, 2].
A volume has a depth before its height, in both.

Spectra have the channels before the plane, which is how torch's transforms lay them out. A plane or a mask whose
magnitude is beyond 2^30 either way is divided by its excess over that bound, so that no product leaves the range.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freqdg.ops.reference import magnitude
from freqdg.ops.reference.pieces import added, is_differentiated, pieces, placed
from freqdg.ops.reference.spectrum import hermitian_, own_mirrors

_BOUND = 2.0**30


def _bounded(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Any]:
    """`x` within the bounds, and its excess. Usually that is 1, and a CPU, which can look, returns the number."""
    largest = magnitude(x, axes)
    allowed = largest.clamp(1 / _BOUND, _BOUND)
    if x.is_cpu and not is_differentiated(x) and torch.equal(largest, allowed):
        return x.to(largest.dtype), 1
    excess = largest / allowed
    return x / excess, excess


def _axes(x: Tensor) -> tuple[int, ...]:
    """The transformed ones, in a spectrum."""
    return tuple(range(3 - x.ndim, 0))


def _spectrum(x: Tensor) -> tuple[Tensor, Any]:
    x, excess = _bounded(x, tuple(range(2, x.ndim - 1)))
    spectrum = torch.fft.rfftn(x.movedim(-1, 2), dim=_axes(x))
    return spectrum, excess.movedim(-1, 2) if isinstance(excess, Tensor) else excess


def _gain(mask: Tensor, x: Tensor) -> tuple[Tensor, Any]:
    """The mask's part that acts on a real signal, with the inverse transform's weight."""
    parts, excess = _bounded(mask.movedim(-2, 1).contiguous().flatten(-2), _axes(x))
    gain = torch.view_as_complex((parts * (1 / math.prod(x.shape[2:-1]))).unflatten(-1, (-1, 2)))
    return hermitian_(gain, x.shape[-2], x.ndim - 3), excess


def _signal(spectrum: Tensor, excess: Any, like: Tensor) -> Tensor:
    planes = torch.fft.irfftn(spectrum, like.shape[2:-1], _axes(like), norm="forward")
    return (planes.mul_(excess) if isinstance(excess, Tensor) else planes).movedim(2, -1)


def _runs(x: Tensor, whole: bool = False) -> list[slice]:
    return pieces(x, len(x), x.numel() // len(x) // 2 + 1, whole)  # a half spectrum's elements


def forward(x: Tensor, mask: Tensor) -> Any:
    (gain, gain_excess), out = _gain(mask, x), None
    for at in _runs(x):
        spectrum, excess = _spectrum(x[at])
        out = placed(out, at, _signal(spectrum.mul_(gain), excess * gain_excess, x), x.shape, x.dtype)
    return out


def backward(grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
    positions, width = math.prod(x.shape[2:-1]), x.shape[-2]
    x_grad = total = None
    if needs[0]:
        gain, gain_excess = _gain(mask, x)
        gain = gain.conj().resolve_conj()
    for at in _runs(x, is_differentiated(grad, x, mask)):
        grad_spectrum, grad_excess = _spectrum(grad[at])
        if needs[0]:
            x_grad = placed(x_grad, at, _signal(grad_spectrum * gain, grad_excess * gain_excess, x), x.shape, x.dtype)
        if needs[1]:
            spectrum, excess = _spectrum(x[at])
            product = torch.view_as_real(grad_spectrum * spectrum.conj()).flatten(-2)
            total = added(total, product.mul_(excess * grad_excess * (2 / positions)).sum(0))
    if total is None:
        return x_grad, None
    total = total.unflatten(-1, (-1, 2))
    total[..., own_mirrors(width), :].mul_(0.5)  # every other column stands for its mirror image too
    return x_grad, total.movedim(1, -2)
