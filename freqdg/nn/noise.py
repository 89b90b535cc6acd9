"""ALOFT's noise (Guo, Wang, Qi and Shi, CVPR 2023) on the low-frequency amplitudes of a grid of features."""

import math

import torch
from torch import Tensor, nn

from freqdg.ops.checks import REAL, check_tensor
from freqdg.ops.masks import Axes, as_integers, negative_axes
from freqdg.ops.reference import working_dtype
from freqdg.ops.reference.spectrum import multiplicity, polar_parts, turns
from freqdg.symbolic import fx_leaf

_NARROW = 24  # columns


def _band_matrices(height: int, width: int, window: float, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The orthonormal transform's conjugate, cut to the band, on real and imaginary parts.

    Across the width it is `[2 * columns, width]`, and down the height `[2 * rows, 2 * height]`. Their transposes go
    back, once the third has doubled the columns that also stand for their mirror images.
    """
    radius = int(window * min(height, width))
    across = torch.stack(turns(radius + 1, width, width, like)) / math.sqrt(height * width)
    doubled = across * multiplicity(width, like)[: radius + 1, None]
    cos, sin = turns(2 * radius + 1, height, height, like, first_row=-radius)
    down = torch.cat([torch.stack([cos, -sin], 2), torch.stack([sin, cos], 2)])
    return across.flatten(0, 1), down.flatten(1), doubled.flatten(0, 1)


class AmplitudeNoise(nn.Module):
    """In training, adds Gaussian noise to each low frequency's amplitude, as wide as its spread over the batch.

    The phases and the other frequencies are kept. It belongs inside a residual branch: on the stream itself it
    destroys a pretrained model.

    Args:
        strength: the noise's deviation, as a multiple of that spread.
        window: the band is `|u|, |v| <= window * the shorter side`. The default is ALOFT's half of the spectrum.
        p: the chance that a call adds noise.
        dim: the grid's two axes. The first axis of all is the batch.
    """

    def __init__(self, strength: float = 1.0, window: float = 0.35, p: float = 0.5, dim: Axes = (-3, -2)) -> None:
        super().__init__()
        if not 0 <= strength < math.inf:
            raise ValueError(f"the noise's strength is {strength!r}; it must be finite, and 0 or more")
        if not 0 <= window < 0.5 or not 0 <= p <= 1:
            raise ValueError(f"window is {window!r} and p {p!r}; window must be from 0 to below 0.5, and p from 0 to 1")
        self.strength, self.window, self.p, self.dim = strength, window, p, as_integers("dim", dim)
        if len(self.dim) != 2:
            raise ValueError(f"dim is {dim!r}; the noise takes a grid of two axes")

    def _noise(self, grids: Tensor, strength: Tensor | float) -> Tensor:
        """`grids` is `[batch, height, width, channels]`. Up to a side of about 250, products beat `torch.fft`."""
        batch, height, width, _ = grids.shape
        across, down, doubled = _band_matrices(height, width, self.window, grids)
        lines = _times(across, grids.flatten(0, 1)).view(batch, 2 * height, -1)
        real, imaginary, length, absent = polar_parts(*_times(down, lines).view(batch, 2, -1).unbind(1))
        amplitude = length - absent
        variance = (amplitude - amplitude.mean(0)).square().sum(0) / (batch - 1)
        spread = (variance + torch.finfo(grids.dtype).tiny).sqrt()  # the root of zero has no slope
        draws = torch.randn(length.shape, dtype=torch.float32, device=grids.device)  # the same for every dtype
        gain = draws * (strength * spread) / length
        lines = _times(down.T, torch.stack([real * gain, imaginary * gain], 1).view(batch, len(down), -1))
        return _times(doubled.T, lines.view(batch * height, len(across), -1)).view(grids.shape)

    @fx_leaf
    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, REAL, least_dims=3)
        axes = negative_axes(x, self.dim)
        if -x.ndim in axes:
            raise ValueError(f"x has shape {list(x.shape)}; dim {self.dim} leaves no first axis for the batch")
        if not self.training or len(x) < 2 or not x.numel():
            return x
        if torch.compiler.is_compiling():  # a graph cannot branch on a draw
            strength: Tensor | float = self.strength * (torch.rand((), device=x.device) < self.p)
        elif torch.rand((), device="cpu") < self.p:
            strength = self.strength
        else:
            return x
        with torch.autocast(x.device.type, enabled=False):
            moved = x.movedim(axes, (1, 2)).to(working_dtype(x.dtype))
            noise = self._noise(moved.reshape(*moved.shape[:3], -1), strength)
            return (x + noise.view(moved.shape).movedim((1, 2), axes)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"strength={self.strength}, window={self.window}, p={self.p}, dim={self.dim}"


def _times(matrix: Tensor, stack: Tensor) -> Tensor:
    """A product for each matrix of the stack. Narrow ones are worth copying, to make one product of them all."""
    if stack.shape[2] < _NARROW:
        return (stack.mT.contiguous() @ matrix.T).mT.contiguous()
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)
