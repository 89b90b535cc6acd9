import math

import torch
from torch import Tensor, nn

from freqdg.nn.noise import AmplitudeNoise
from freqdg.nn.resample import resample_grid, resample_tokens
from freqdg.ops import adaptive_filter, low_rank_enhance, spectral_filter
from freqdg.ops.masks import Axes, as_integers, as_pairs, checked_modes, half_spectrum, negative_axes
from freqdg.symbolic import fx_leaf


def _identity_(mask: Tensor) -> None:
    with torch.no_grad():
        mask[..., 0], mask[..., 1] = 1, 0


class SpectralFilter(nn.Module):
    """A learnable mask on the spectrum of one to three axes. It starts as 1, which is the identity but for `modes`.

    Args:
        size: the lengths of the transformed axes. Other lengths get a resampled mask.
        channels: None filters `[..., *size]` with one mask. A number filters `[..., *size, channels]` with one each.
        channels_first: with `channels`, filter `[..., channels, *size]` instead.
        dim: the transformed axes, where they are not those. The channels are still the last axis, or with
            `channels_first` the one before these.
        gain, modes: as in `freqdg.ops.spectral_filter`. A mask on the lowest modes is never resampled.
        noise: the strength of an `AmplitudeNoise` before the mask, in training. It needs two axes and a batch.
    """

    def __init__(
        self,
        size: Axes,
        channels: int | None = None,
        channels_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dim: Axes | None = None,
        gain: bool = False,
        modes: Axes | None = None,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        self.size, self.channels, self.gain = as_integers("size", size), channels, gain
        if min(self.size) < 1 or (channels is not None and channels < 1):
            raise ValueError(f"size is {size!r} and channels {channels!r}; lengths must be positive")
        self.modes = None if modes is None else checked_modes(modes, self.size)
        self.leads, trails = channels is not None and channels_first, channels is not None and not channels_first
        usual = tuple(range(-len(self.size) - trails, -trails))
        self.dim = usual if dim is None else as_integers("dim", dim)
        if len(self.dim) != len(self.size):
            raise ValueError(f"dim is {dim!r} and size {size!r}; each axis must have one length")
        self.is_laid_out = self.dim == usual  # the weight broadcasts as it is
        self.noise = AmplitudeNoise(noise, dim=self.dim) if noise else None
        own = [] if channels is None else [channels]
        shape = [*own * self.leads, *(self.modes or half_spectrum(self.size)), *own * trails, *[2] * (not gain)]
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight) if self.gain else _identity_(self.weight)

    def _laid_out(self, mask: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        places = [*axes] if self.channels is None else [min(axes) - 1, *axes] if self.leads else [*axes, -1]
        if len(set(places)) < len(places) or min(places) < -x.ndim:
            raise ValueError(f"x has shape {list(x.shape)}; dim {self.dim} leaves no axis for the channels")
        padded = mask.reshape(*mask.shape[:-1], *[1] * (x.ndim - len(places)), 2)
        return padded.movedim(list(range(len(places))), [place - 1 for place in places])

    @fx_leaf
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < -self.dim[0]:
            raise ValueError(f"x has shape {list(x.shape)}; it must have at least {-self.dim[0]} dimensions")
        axes, mask = negative_axes(x, self.dim), as_pairs(self.weight, self.gain)
        if self.modes is None:
            mask = resample_grid(mask, int(self.leads), self.size, [x.shape[axis] for axis in axes])
        x = x if self.noise is None else self.noise(x)
        return spectral_filter(x, mask if self.is_laid_out else self._laid_out(mask, x, axes), axes, modes=self.modes)

    def extra_repr(self) -> str:
        return f"size={self.size}, dim={self.dim}, weight={list(self.weight.shape)}"


class LowRankEnhancement(nn.Module):
    """`irfft2(SVD_rank(rfft2(x) @ down) @ up)` for `x` of `[..., tokens, channels]`, with orthonormal transforms.

    Truncation commutes with the token transform and the channel transform folds into the weights, so activations
    are never transformed. It starts at zero. With `spectral=False` it is the real `SVD_rank(x @ down) @ up`.
    """

    def __init__(
        self,
        channels: int,
        width: int = 32,
        rank: int = 8,
        spectral: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.rank, self.spectral = channels, rank, spectral
        features = channels // 2 + 1 if spectral else channels
        self.down = nn.Parameter(torch.empty(features, width, device=device, dtype=dtype))
        self.up = nn.Parameter(torch.empty(width, features, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(len(self.down))
        nn.init.uniform_(self.down, -bound, bound)
        nn.init.zeros_(self.up)

    def forward(self, x: Tensor, prefix: int = 0) -> Tensor:
        return low_rank_enhance(x, self.down, self.up, self.rank, self.spectral, prefix)

    def beside(self, mask: Tensor, x: Tensor, prefix: int = 0) -> Tensor:
        """The sum of this branch and a filter, as one op."""
        return adaptive_filter(x, self.down, self.up, mask, self.rank, self.spectral, prefix)

    def extra_repr(self) -> str:
        return f"channels={self.channels}, width={len(self.up)}, rank={self.rank}, spectral={self.spectral}"


class AdaptiveFourierFilter(nn.Module):
    """FAMLP's layer for `[..., tokens, channels]`: a learnable filter (LFF) plus low-rank enhancement (LRE).

    It starts as the identity. Another number of tokens gets a resampled filter.

    Args:
        width, rank: of the enhancement, which keeps `rank` of `width` directions.
        lff, lre: switch either part off; without the filter, `x` itself takes its place.
    """

    def __init__(
        self,
        tokens: int,
        channels: int,
        width: int = 32,
        rank: int = 8,
        lff: bool = True,
        lre: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.tokens, self.channels = tokens, channels
        shape = (tokens, channels // 2 + 1, 2)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if lff else None
        self.enhancement = LowRankEnhancement(channels, width, rank, device=device, dtype=dtype) if lre else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            _identity_(self.weight)
        if self.enhancement is not None:
            self.enhancement.reset_parameters()

    def filter(self, x: Tensor) -> Tensor:
        """The LFF alone."""
        return x if self.weight is None else spectral_filter(x, resample_tokens(self.weight, x.shape[-2]))

    @fx_leaf
    def forward(self, x: Tensor, prefix: int = 0) -> Tensor:
        """The first `prefix` tokens, such as a class token, pass unchanged."""
        if x.ndim < 2 or x.shape[-1] != self.channels:
            raise ValueError(f"x has shape {list(x.shape)}; it must be [..., tokens, {self.channels}]")
        if not 0 <= prefix < x.shape[-2]:
            raise ValueError(f"x is {list(x.shape)} and prefix {prefix}; there must be tokens past the prefix")
        if self.enhancement is None:
            return torch.cat([x[..., :prefix, :], self.filter(x[..., prefix:, :])], -2) if prefix else self.filter(x)
        x = x.contiguous()  # once, for the backward too
        if self.weight is None:
            return x + self.enhancement(x, prefix)
        return self.enhancement.beside(resample_tokens(self.weight, x.shape[-2] - prefix), x, prefix)

    def extra_repr(self) -> str:
        return f"tokens={self.tokens}, channels={self.channels}, lff={self.weight is not None}"
